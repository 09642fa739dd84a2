import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from arobust.cli import main
from arobust.runtime import tuning
from tests.helpers import ROOT, snapshot, tiny_flags

TINY = tiny_flags()


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "<b>&run"
    assert main([*TINY, f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_the_quickstart_is_accurate_and_more_robust_than_its_vanilla_variation(tmp_path):
    accuracy = {}
    for name, config in (("quickstart", "quickstart.py"), ("quickstart-vanilla", "quickstart.py:vanilla")):
        command = [sys.executable, ROOT / "launch.py", f"--config={ROOT / 'configs' / config}"]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
        )
        assert done.returncode == 0, done.stderr
        accuracy[name] = json.loads((tmp_path / "runs" / name / "results.json").read_text())["accuracy"]
        assert re.search(rf"Worst case +{accuracy[name]['worst_case']:.1%}", done.stdout)
    assert accuracy["quickstart"]["clean"] > 0.85
    assert accuracy["quickstart"]["worst_case"] > accuracy["quickstart-vanilla"]["worst_case"] + 0.2


def test_results_derive_from_the_stored_verdicts(finished_run):
    results = json.loads((finished_run / "results.json").read_text())
    assert (results["format_version"], results["examples"]) == (2, 16)
    verdicts = np.load(finished_run / "evaluations" / results["evaluation"] / "verdicts.npz")
    robust = verdicts["pgd_linf"].mean()
    assert results["accuracy"] == {
        "clean": verdicts["clean"].mean(),
        "pgd_linf": robust,
        "worst_case": robust,
    }
    assert json.loads((finished_run / "config.json").read_text())["attack"]["mode"] == "eval"


def test_the_report_is_self_contained_and_escapes_names(finished_run):
    page = (finished_run / "report.html").read_text()
    assert "<h1>&lt;b&gt;&amp;run</h1>" in page
    assert {link[:11] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:image/"}


def test_a_finished_run_says_so_and_stays_as_it_is(run, capsys):
    before = snapshot(run)
    assert main([*TINY, f"--workdir={run}"]) == 0
    assert "already finished" in capsys.readouterr().err
    assert [path.name for path, content in snapshot(run).items() if before[path] != content] == [
        "report.html"
    ]  # whose title is the folder's name


def test_another_evaluation_is_kept_beside_the_runs_own(run):
    own = (run / "results.json").read_text()
    assert main(["eval", "--config.eval.eps.linf", "8/255", f"--workdir={run}"]) == 0
    radii = {json.loads(path.read_text())["eps"]["linf"] for path in run.glob("evaluations/*/results.json")}
    assert radii == {0.2, 8 / 255}
    assert (run / "results.json").read_text() == own
    assert "<td>8/255</td>" in (run / "report.html").read_text()


def test_train_then_eval_gives_the_main_commands_results(finished_run, tmp_path):
    assert main(["train", *TINY, f"--workdir={tmp_path}"]) == 0
    assert not (tmp_path / "results.json").exists()
    assert main(["eval", f"--workdir={tmp_path}"]) == 0
    assert (tmp_path / "results.json").read_text() == (finished_run / "results.json").read_text()


def test_a_piped_log_gets_a_line_for_each_epoch_and_attack(tmp_path, capsys):
    assert main([*TINY, f"--workdir={tmp_path}"]) == 0
    log = capsys.readouterr().err
    assert re.findall(r"^Epoch (\d) of 2: .*loss \d", log, re.MULTILINE) == ["1", "2"]
    assert re.search(r"^pgd_linf\b.*%", log, re.MULTILINE) and "\r" not in log


def assert_refused(arguments, message, capsys):
    assert main(arguments) == 2
    error = capsys.readouterr().err
    assert re.search(message, error), error
    assert len(error.splitlines()) <= 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.attack.epz=0.1", "Did you mean 'attack.eps'"),
        ("--config.model.name=smal_cnn", "Did you mean 'small_cnn'"),
        ("--config.model.name=nowhere:net", "Cannot import"),
        ("--config.eval.suite=pdg", "suite 'pdg'"),
        ("--config.eval.norms=linf,l3", "'l3'"),
        ("--config.attack.eps=8", "8/255"),
        ("--config.eval.eps.linf=8", "eval.eps.linf is 8"),
        ("--config.train.batch_size=0", "train.batch_size must be above 0"),
        ("--config.train.batch_size=30", "4 device"),
        ("--config.train.epochs=1.5", "whole number"),
        ("--config.optimizer.learning_rate=nan", "must be a number"),
        ("--config.data.name=cifar10 --config.data.dir=missing", "missing"),
        ("--config=quickstrat", "Did you mean 'quickstart'"),
        ("--config=quickstart:trade", "Did you mean 'trades'"),
        ("--config=quickstart:trades+vanilla", "disagree"),
        ("--wrokdir=x", "--wrokdir"),
        ("--num_processes=2", "Give all of --coordinator_address"),
        ("--coordinator_address=127.0.0.1 --num_processes=2 --process_id=0", "a free port"),
        ("--coordinator_address=127.0.0.1:1 --num_processes=2 --process_id=2", "counts from 0"),
        ("--cluster=slrum", "Did you mean 'slurm'"),
        ("trian", "Did you mean 'train'"),
        ("eval", "needs --workdir"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert_refused(["--config=quickstart", *flags.split()], message, capsys)
    assert list(tmp_path.iterdir()) == []


def test_a_truncated_data_file_is_named(tmp_path, capsys):
    (tmp_path / "test_batch.bin").write_bytes(bytes(5000))
    flags = ["--config=cifar10_pvtv2", f"--config.data.dir={tmp_path}", f"--workdir={tmp_path / 'run'}"]
    assert_refused(flags, r"test_batch\.bin", capsys)
    assert not (tmp_path / "run").exists()


def test_another_configs_workdir_is_left_alone(run, capsys):
    before = snapshot(run)
    assert_refused([*TINY, "--config.attack.eps=0.1", f"--workdir={run}"], "attack.eps is 0.2 there", capsys)
    assert_refused(["eval", "--config.attack.eps=0.1", f"--workdir={run}"], "attack.eps is fixed", capsys)
    assert snapshot(run) == before


@pytest.mark.parametrize("name", ["config.json", "results.json"])
def test_other_peoples_files_are_left_alone(tmp_path, name, capsys):
    (tmp_path / name).write_text("{}")
    assert_refused([*TINY, f"--workdir={tmp_path}"], name, capsys)
    assert snapshot(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.exhaustive
def test_list(capsys):
    assert main(["list"]) == 0
    listed = capsys.readouterr().out
    assert re.search(r"cifar10_pvtv2 +cifar10 +pvtv2_b1_cifar", listed)
    assert re.search(r"pvtv2_b1_cifar +pvtv2 +32 px +10 +12,406,474", listed)


@pytest.mark.slow
@pytest.mark.skipif(tuning.usable_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("batch_size", "chosen", "expected"), [(16, {}, 2), (15, {}, 1), (16, {"JAX_NUM_CPU_DEVICES": "1"}, 1)]
)
def test_the_command_splits_the_cpu_unless_the_batch_or_the_user_says_no(tmp_path, batch_size, chosen, expected):
    flags = [*TINY, f"--config.train.batch_size={batch_size}", f"--workdir={tmp_path}"]
    flags += ["--config.model.name=two_block", "--config.data.image_size=16"]
    environment = os.environ | chosen | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "launch.py", "train", *flags], cwd=ROOT, env=environment, check=True)
    assert json.loads((tmp_path / "run.json").read_text())["devices"] == f"{expected} x cpu"
    assert any(tmp_path.glob("cache/arobust/xla/jit_step*"))
