"""A run from somebody else is data: opening it imports nothing that this user has not named."""

import shutil
import sys

import pytest

import arobust
from arobust.cli import main
from tests.commands.helpers import edit, read, run_untrained
from tests.helpers import results_and_folder

COMMANDS = [
    "eval --workdir={run}",
    "verify --workdir={run}",
    "analyze --workdir={run}",
    "transfer {run} {other} --output={run}-t",
]


def rewrite(run, section, **values):
    edit(run / "config.json", **{section: read(run / "config.json")[section] | values})


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_shows_what_would_run_and_runs_nothing(finished, untouched_run, tmp_path, capsys, command):
    rewrite(finished, "model", name="os:makedirs", options={"name": str(mark := tmp_path / "ran")})
    assert main(command.format(run=finished, other=untouched_run).split()) == 2
    message = capsys.readouterr().err
    assert f"os:makedirs(name='{mark}')" in message and "--trust_code" in message and not mark.exists()


def test_another_user_must_pass_trust_code_each_time(finished, tmp_path, monkeypatch):
    assert arobust.load_model(finished)  # A copy of one's own run is trusted.
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    assert main(["verify", "--trust_code", f"--workdir={finished}"]) == 0
    network = arobust.load_model(finished, trust_code=True)
    with pytest.raises(arobust.UserError, match="trust_code"):
        arobust.load_model(finished)
    assert arobust.load_model(finished, into=network) is network
    assert main(["export", f"--workdir={finished}", f"--output={tmp_path / 'w.safetensors'}"]) == 0
    assert run_untrained(finished) == 0  # which names the factory
    assert arobust.load_model(finished)


def test_trust_does_not_extend_to_other_options(finished):
    rewrite(finished, "model", options={"path": "elsewhere"})
    with pytest.raises(arobust.UserError, match="trust_code"):
        arobust.load_model(finished)


def test_trust_does_not_extend_to_a_module_of_the_same_name_elsewhere(tmp_path, monkeypatch, one_device):
    source = "from tests.commands.helpers import NearestMean\n"
    for folder, text in (("mine", source), ("theirs", f"open('ran', 'w').close()\n{source}")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "trusted_net.py").write_text(text)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "mine")
        assert (
            run_untrained(tmp_path / "run", "--config.model.name=trusted_net:NearestMean", "--config.eval.norms=") == 0
        )
        del sys.modules["trusted_net"]
    monkeypatch.chdir(tmp_path / "theirs")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "theirs"), *sys.path])
    assert main(["eval", f"--workdir={shutil.copytree(tmp_path / 'run', 'run')}"]) == 2
    assert not (tmp_path / "theirs/ran").exists()


def test_an_attack_that_the_config_or_the_results_name_is_not_imported(finished, tmp_path, monkeypatch, capsys):
    (tmp_path / "payload.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    rewrite(finished, "eval", suite="fast,payload:Attack")
    assert main(["eval", f"--workdir={finished}"]) == 2
    assert main(["eval", f"--workdir={finished}", "--config.eval.suite=pgd"]) == 0
    edit(results_and_folder(finished)[1] / "results.json", suite="payload:Attack")
    assert main(["verify", f"--workdir={finished}"]) == 2
    assert capsys.readouterr().err.count("payload.py") == 2 and not (tmp_path / "ran").exists()


def test_the_users_own_command_takes_no_option_of_a_factory_from_the_run(finished, tmp_path, capsys):
    flag, run = f"--config.model.weights={finished}", tmp_path / "run"
    assert run_untrained(run, flag, "--config.eval.norms=") == 0
    rewrite(run, "model", options={"path": "elsewhere"})
    assert run_untrained(run, flag, "--config.eval.norms=") == 2
    assert "belongs to another config" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "--config=quickstart --config.model.weights={}",
        "--config=quickstart --workdir={}",
        "eval --workdir={}",
        "report {}",
    ],
)
def test_a_url_in_place_of_a_path_is_not_repeated(command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(command.format("https://me:SECRET@127.0.0.1/w.pt?token=SECRET").split()) == 2
    message = capsys.readouterr().err
    assert "is a URL" in message and "SECRET" not in message
