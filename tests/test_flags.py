"""The launcher's own behaviour: absl's flags, help, dry runs, pipes and errors."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

import arobust
from arobust.cli import main
from arobust.commands import listing, usage
from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resolved(capsys, *words):
    assert main([*words, "--dry_run"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("command", [[], ["train"]])
def test_a_dry_run_prints_the_config_and_writes_nothing(command, capsys, tmp_path):
    config = resolved(capsys, "--config.attack.eps", "4/255", *command, "--config=cifar10_pvtv2:trades")
    expected = arobust.get_config("cifar10_pvtv2:trades")
    expected.attack.eps = 4 / 255
    assert config == json.loads(expected.to_json())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flagfile_nests_and_later_flags_win(capsys, tmp_path, encoding):
    (tmp_path / "inner").write_text("--config.eval.norms=linf,l2\r\n--config.eval.curves\r\n--config.seed=1\r\n")
    (tmp_path / "outer").write_text(
        "# Short.\n--config=quickstart\n\n--flagfile=inner\n--config.attack.eps=8/255\n", encoding
    )
    config = resolved(capsys, "--flagfile", "outer", "--config.seed=2", "--noconfig.eval.curves")
    assert (config["eval"]["norms"], config["attack"]["eps"]) == (["linf", "l2"], 8 / 255)
    assert (config["seed"], config["eval"]["curves"]) == (2, False)


@pytest.mark.parametrize(("content", "message"), [(b"--flagfile=flags", "includes itself"), (b"# \xe9", "is not text")])
def test_a_bad_flagfile_is_named(content, message, capsys, tmp_path):
    (tmp_path / "flags").write_bytes(content)
    assert main(["--flagfile=flags"]) == 2
    assert f"flags {message}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--flagfile=nowhere", "nowhere"),
        ("--flagfile", "--flagfile with no argument"),
        ("--config=quickstart --workdir", "--workdir"),
        ("--workdir --config=quickstart", "--workdir needs a value"),
        ("--config=quickstart --num_processes=two", "two"),
        ("--config=quickstart --dry_run --config.eval.suite=pdg", "Did you mean 'pgd'"),
        ("export --workdir=a --output=b --dry_run", "does not take --dry_run"),
        ("export --workdir=a --output=b --config.seed=1", "does not take --config.*"),
        ("trian --help", "Did you mean 'train'"),
    ],
)
def test_a_mistake_in_the_flags_is_explained(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", usage.COMMANDS)
def test_each_commands_help_shows_its_own_flags(name, capsys):
    assert main([*name.split(), "--help"]) == 0
    shown = {line.split()[0].removeprefix("--") for line in capsys.readouterr().out.splitlines() if line[:4] == "  --"}
    own = {*usage.COMMANDS[name].needs, *usage.COMMANDS[name].takes} - {usage.SUBJECTS, usage.OVERRIDES}
    assert shown & set(usage.COMMAND_FLAGS) == own


def test_helpfull_shows_every_flag(capsys):
    assert main(["--helpfull"]) == 0
    text = capsys.readouterr().out
    assert all(flag in text for flag in ("--flagfile", "--verbosity", "--study", "--cluster", "--config.KEY"))


def test_verbosity_chooses_what_is_logged(capsys):
    flags = ["--config=quickstart", "--config.train.trades_beta=1", "--dry-run"]
    for verbosity, is_warned in (("--verbosity=-1", True), ("-v=-2", False)):
        assert main([*flags, verbosity]) == 0
        assert ("no effect" in capsys.readouterr().err) == is_warned
    for verbosity in (0, 1):
        assert main(["--config=nowhere", f"--verbosity={verbosity}"]) == 2
        assert ("Traceback" in capsys.readouterr().err) == bool(verbosity)


def test_an_unforeseen_error_keeps_its_traceback(monkeypatch):
    def fail(subjects):
        raise RuntimeError("gloo is not NCCL")

    monkeypatch.setattr(listing, "main", fail)
    with pytest.raises(RuntimeError, match="gloo is not NCCL"):
        main(["list"])


def test_python_m_is_the_same_program():
    done = subprocess.run([sys.executable, "-m", "arobust", "--version"], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == f"arobust {arobust.__version__}\n" == f"arobust {metadata.version('arobust')}\n"


def test_a_closed_pipe_gives_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "launch.py", "--helpfull"], cwd=ROOT, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_calling_from_python_tunes_nothing(tmp_path):
    program = """
import os, signal
from arobust.cli import main
def state():
    tuned = [item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_", "GLIBC_", "AROBUST"))]
    return tuned, signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)
before = state()
assert main(["train", "--config=quickstart", "--config.train.epochs=0"]) == 0
assert state() == before, state()
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
