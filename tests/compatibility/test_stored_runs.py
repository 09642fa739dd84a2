"""What each release stored must open whole. Never regenerate a fixture: a new format gets a folder beside them.

`format1` is a run of arobust 0.1. The others were made by `make_fixture.py`, and `format1_v0.2.0` by that release.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import arobust
from arobust.adapters import modules
from arobust.cli import main
from arobust.config import config_files, keys, parsing
from arobust.evaluation import suites, transfer
from arobust.evaluation.engine.progress import Progress
from arobust.evaluation.suites import fast
from arobust.runs import resuming
from arobust.runs.directory import RunDirectory
from arobust.runtime import files
from tests.compatibility import make_fixture
from tests.helpers import final_state, relative_error, results_and_folder, snapshot, verdicts

HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("one_device")


# Today's format is what every other test writes and reads.
@pytest.fixture(params=["format1_v0.2.0", pytest.param("format2", marks=pytest.mark.exhaustive)])
def stored(request, tmp_path):
    return shutil.copytree(HERE / request.param, tmp_path / "stored")


@pytest.fixture
def oldest(tmp_path):
    return shutil.copytree(HERE / "format1", tmp_path / "run")


@pytest.fixture
def stored_revision(stored, monkeypatch):
    """A later revision of `fast` runs anew. This one passes for the fixture's, so that its files are gone on from."""
    [path] = stored.glob("interrupted/evaluations/*/settings.json")
    monkeypatch.setattr(fast, "REVISION", revision := files.read_json(path)["suite_revision"])
    monkeypatch.setitem(suites.SUITES, "fast", suites.SUITES["fast"]._replace(revision=revision))


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def assert_reports_and_verifies(folder, runs, output, capsys):
    """Returns the lines of the joint report."""
    before = snapshot(folder)
    assert main(["report", str(folder), f"--output={output}"]) == 0
    for run in runs:
        assert main(["verify", "--trust_code", f"--workdir={run}"]) == 0
        assert capsys.readouterr().out.count(": verified") == 1 + len(list(run.glob("evaluations/*/results.json")))
    assert snapshot(folder) == before
    return read_csv(output / "report.csv")


def test_the_oldest_run_opens_whole_and_is_reused(oldest, tmp_path, capsys):
    results = results_and_folder(oldest)[0]
    assert modules.fingerprint(arobust.load_model(oldest, trust_code=True)) == results["weights_sha256"]
    lines = assert_reports_and_verifies(oldest, [oldest], tmp_path / "report", capsys)
    assert {line["column"]: float(line["accuracy"]) for line in lines} == results["accuracy"]
    assert main(["eval", "--trust_code", f"--workdir={oldest}"]) == 0
    log = capsys.readouterr().err
    assert "already finished" in log and "has no record of what the network computed" in log
    assert results_and_folder(oldest)[0] == results
    assert "against Linf attacks of radius" in (oldest / "report.html").read_text()


def test_the_oldest_runs_training_resumes_to_the_same_weights(oldest):
    shutil.rmtree(oldest / "checkpoints" / str(final_state(oldest)["step"]))
    arobust.train(files.read_json(oldest / "config.json"), oldest)
    assert relative_error(final_state(oldest)["weights"], final_state(HERE / "format1")["weights"]) < 1e-4


def test_everything_reports_and_verifies_without_a_changed_byte(stored, tmp_path, capsys):
    lines = assert_reports_and_verifies(stored, [stored / "run", *stored.glob("sweep/quick*")], tmp_path, capsys)
    found = {line["run"]: (line["seeds"], float(line["accuracy"])) for line in lines if line["column"] == "pgd_linf"}

    def accuracy(pattern):
        return pytest.approx(np.mean([files.read_json(path)["accuracy"]["pgd_linf"] for path in stored.glob(pattern)]))

    assert found.keys() == {"run (last)", "run (best)", "quickstart-pgd", "evaluate"}
    assert found["run (last)"] == ("1", accuracy("run/results.json"))
    assert found["quickstart-pgd"] == ("2", accuracy("sweep/*/results.json"))
    assert found["evaluate"] == ("1", accuracy("evaluate/results.json"))
    page = (tmp_path / "report.html").read_text()
    assert all(part in page for part in ("Accuracy against radius", "Common corruptions", "PGD-20, Linf"))


@pytest.mark.slow
def test_a_run_resumes_from_its_best_checkpoint_and_reuses_its_figures(stored, stored_revision, capsys):
    run = stored / "run"
    results, weights = results_and_folder(run)[0], final_state(run)["weights"]
    assert main(["--config=quickstart", *make_fixture.flags(make_fixture.RUN), f"--workdir={run}"]) == 0
    assert "broke" not in capsys.readouterr().err and results_and_folder(run)[0] == results
    shutil.rmtree(run / "checkpoints" / str(results["step"]))
    arobust.train(files.read_json(run / "config.json"), run)
    assert relative_error(final_state(run)["weights"], weights) < 1e-3


@pytest.mark.slow
def test_an_interrupted_evaluation_goes_on_where_it_stopped(stored, stored_revision, tmp_path, monkeypatch):
    run, record, stages = stored / "interrupted", Progress.record, set()
    shutil.rmtree((afresh := shutil.copytree(run, tmp_path / "afresh")) / "evaluations")
    assert main(["eval", "--trust_code", f"--workdir={afresh}"]) == 0
    monkeypatch.setattr(Progress, "record", lambda self, *trial: stages.add(trial[0]) or record(self, *trial))
    assert main(["eval", "--trust_code", f"--workdir={run}"]) == 0
    assert stages and "first try" not in stages and len(list(run.glob("evaluations/*"))) == 1
    np.testing.assert_equal(verdicts(run), verdicts(afresh))
    assert main(["verify", "--trust_code", f"--workdir={run}"]) == 0


def test_an_export_and_a_folder_of_evaluations_are_used_again(stored, monkeypatch):
    monkeypatch.setattr(Progress, "record", None)
    found = make_fixture.evaluate_a_function(stored, workdir=stored / "evaluate")
    assert found.accuracy == files.read_json(stored / "evaluate/results.json")["accuracy"]
    assert "evaluated without training" in (stored / "evaluate/report.html").read_text()
    assert main(["export", f"--workdir={stored / 'run'}", f"--output={stored / 'export.safetensors'}"]) == 0


@pytest.mark.slow
def test_a_sweep_and_a_transfer_repeat_nothing(stored, monkeypatch):
    before = {path: path.read_bytes() for path in stored.glob("sweep/*/evaluations/*/results.json")}
    assert main(make_fixture.sweep_arguments(stored)) == 0
    assert {path: path.read_bytes() for path in stored.glob("sweep/*/evaluations/*/results.json")} == before
    table = read_csv(stored / "transfer/transfer.csv")
    monkeypatch.setattr(transfer, "_attacked", None)
    assert main(make_fixture.transfer_arguments(stored)) == 0
    assert [line["accuracy"] for line in read_csv(stored / "transfer/transfer.csv")] == [
        each["accuracy"] for each in table
    ]


def test_a_sweep_finds_a_run_that_was_named_otherwise(stored, capsys):
    (stored / "sweep/quickstart-pgd-seed1").rename(stored / "sweep/quickstart-earlier-name")
    assert main([*make_fixture.sweep_arguments(stored), "--dry_run"]) == 0
    assert [Path(line).name for line in capsys.readouterr().out.split()[1::2]] == [
        "quickstart-pgd-seed0",
        "quickstart-earlier-name",
    ]
    assert main([*make_fixture.sweep_arguments(stored), "--config.data.dir=/", "--dry_run"]) == 0
    assert "earlier-name" not in capsys.readouterr().out


def test_an_evaluation_keeps_its_precision_when_the_config_is_written_again(tmp_path, capsys):
    run = shutil.copytree(HERE / "format1_v0.2.0/sweep/quickstart-pgd-seed0", tmp_path / "run")
    (run / "config.json").write_text((run / "config.json").read_text().replace('"default"', '"highest"'))
    flags = make_fixture.flags(make_fixture.SWEEP | {"eval.search_precision": "highest", "train.log_every_steps": 7})
    assert main(["--config=quickstart", *flags, f"--workdir={run}"]) == main(["verify", f"--workdir={run}"]) == 0
    assert "already finished: pgd" in capsys.readouterr().err
    assert results_and_folder(run)[0]["search_precision"] == "highest"


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "run.json",
        "results.json",
        "analysis.json",
        "metrics.jsonl",
        "evaluations/*/results.json",
        "checkpoints/6/progress/metadata",
    ],
)
def test_a_newer_format_is_refused_and_left_alone(oldest, name, capsys):
    [path] = oldest.glob(name)
    content = path.read_text().splitlines()[0] if name.endswith("jsonl") else path.read_text()
    path.write_text(newer := json.dumps(json.loads(content) | {"format_version": files.FORMAT_VERSION + 1}))
    assert main(["eval", "--trust_code", f"--workdir={oldest}"]) == 2
    assert "Upgrade arobust" in capsys.readouterr().err
    assert path.read_text() == newer


@pytest.mark.parametrize(
    ("config", "former"),
    [
        ("quickstart", {"eval.suite": "pgd"}),
        ("cifar10_vit:max", {"eval.suite": "paper", "eval.eps.l2": 1.5, "eval.eps.l1": 40}),
        ("laptop_mixers", {"eval.suite": "paper_pgd"}),
        ("wong2020", {"model.name": "preactresnet18_cifar", "model.options": {}}),
        ("rice2020", {"data.augmentation": "pad_crop,flip"}),
    ],
)
def test_a_run_keeps_the_default_that_it_was_begun_with(oldest, config, former):
    today = config_files.load_settings(config)
    begun = parsing.override(today, former)
    (oldest / "config.json").write_text(json.dumps({"format_version": 1, **keys.nested(begun)}))
    run = RunDirectory(oldest)
    assert resuming.as_begun(run, today) == begun != today
    assert resuming.as_begun(run, parsing.choose(today, {"eval.suite": "fast"})).eval.suite == "fast"


def test_a_figure_that_was_not_valid_is_not_ranked_or_verified(tmp_path, capsys):
    stored = shutil.copytree(HERE / "format1_v0.2.0", tmp_path / "stored")
    run = stored / "sweep/quickstart-pgd-seed0"
    for path in (results_and_folder(run)[1] / "results.json", run / "results.json"):
        warning = "An image's logits depend on its batch mates, so these figures are not valid."
        path.write_text(json.dumps(json.loads(path.read_text()) | {"warnings": [warning]}))
    assert main(["report", str(stored / "sweep")]) == 0
    assert {line["seeds"] for line in read_csv(stored / "sweep/report.csv")} == {"1"}
    assert "batch mates" in (stored / "sweep/report.html").read_text()
    assert main(["verify", f"--workdir={run}"]) == 2 and "not valid" in capsys.readouterr().err
