"""`format1` is a run as format version 1 stored it. Never regenerate it: a new format gets a folder beside it."""

import json
import shutil
from pathlib import Path

import pytest

import arobust
from arobust.adapters import modules
from arobust.cli import main
from arobust.runtime import files
from tests.helpers import final_state, relative_error, results_and_folder

STORED = Path(__file__).with_name("format1")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def test_its_weights_and_results_open_whole(run, tmp_path, capsys):
    results = results_and_folder(run)[0]
    assert modules.fingerprint(arobust.load_model(run)) == results["weights_sha256"]
    assert main(["verify", f"--workdir={run}"]) == 0
    assert main(["eval", f"--workdir={run}"]) == 0
    assert "already finished" in capsys.readouterr().err
    assert results_and_folder(run)[0] == results
    assert main(["report", str(run), f"--output={tmp_path / 'report'}"]) == 0
    for page in (run / "report.html", tmp_path / "report/report.html"):
        assert f"{100 * results['accuracy']['worst_case']:.1f}" in page.read_text()


def test_its_training_resumes_to_the_same_weights(run):
    shutil.rmtree(run / "checkpoints" / str(final_state(run)["step"]))
    arobust.train(files.read_json(run / "config.json"), run)
    assert relative_error(final_state(run)["weights"], final_state(STORED)["weights"]) < 1e-4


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
def test_a_newer_format_is_refused_and_left_alone(run, name, capsys):
    [path] = run.glob(name)
    content = path.read_text().splitlines()[0] if name.endswith("jsonl") else path.read_text()
    path.write_text(newer := json.dumps(json.loads(content) | {"format_version": files.FORMAT_VERSION + 1}))
    assert main(["eval", f"--workdir={run}"]) == 2
    assert "Upgrade arobust" in capsys.readouterr().err
    assert path.read_text() == newer
