"""Evaluations in a run directory: what is stored, and resuming."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import arobust
from arobust import data
from arobust.cli import main
from arobust.evaluation import corruptions, evaluator
from arobust.evaluation.engine.progress import Progress
from arobust.runtime import files
from tests.helpers import ROOT, results_and_folder, tiny_config, verdicts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    training = {"train__method": "vanilla", "train__epochs": 20, "optimizer__learning_rate": 0.03}
    arobust.train(tiny_config(eval__suite="fast", eval__examples=40, eval__eps__linf=0.05, **training), workdir)
    return workdir


@pytest.fixture(scope="module")
def evaluated(trained, tmp_path_factory):
    workdir = shutil.copytree(trained, tmp_path_factory.mktemp("evaluated") / "run")
    assert main(["eval", f"--workdir={workdir}"]) == 0
    return workdir


def test_a_fresh_process_verifies_the_stored_images(evaluated):
    results, _ = results_and_folder(evaluated)
    broken = round(40 * (results["accuracy"]["clean"] - results["accuracy"]["fast_linf"]))
    done = subprocess.run(
        [sys.executable, "launch.py", "verify", f"--workdir={evaluated}"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert broken > 2 and f"{broken} of {broken} adversarial images" in done.stdout


def test_a_killed_evaluation_resumes_with_the_same_verdicts(trained, evaluated, tmp_path, monkeypatch):
    run, record, recorded = shutil.copytree(trained, tmp_path / "run"), Progress.record, []

    def die_now_and_then(self, *arguments):
        record(self, *arguments)
        recorded.append(arguments[0])
        if len(recorded) in (3, 90):  # with the last trial's image written, and not yet in a saved progress
            raise KeyboardInterrupt

    monkeypatch.setattr(evaluator, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(Progress, "record", die_now_and_then)
    assert [main(["eval", f"--workdir={run}"]) for _ in range(3)] == [130, 130, 0]
    assert recorded[89] == "glance" and "survey" not in recorded[89:]
    np.testing.assert_equal(verdicts(run), verdicts(evaluated))
    assert main(["verify", f"--workdir={run}"]) == 0
    assert not (results_and_folder(run)[1] / "progress").exists()


def test_no_more_images_are_stored_than_allowed(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    assert main(["eval", f"--workdir={run}", "--config.eval.store_megabytes=0.002"]) == 0
    assert np.load(results_and_folder(run)[1] / "adversarial/fast_linf.npy").shape == (2, 8, 8, 3)
    assert main(["verify", f"--workdir={run}"]) == 0
    assert "others were found again" in capsys.readouterr().out


def test_curves_are_added_to_a_finished_evaluation(evaluated, tmp_path):
    run = shutil.copytree(evaluated, tmp_path / "run")
    assert main(["eval", f"--workdir={run}", "--config.eval.curves"]) == 0
    results = results_and_folder(run)[0]
    curve = results.pop("curves")["linf"]
    assert results["stored"].pop("distance_linf")["images"] == round(results["accuracy"]["clean"] * results["examples"])
    assert results == results_and_folder(evaluated)[0]
    assert (curve["accuracy"][0], curve["eps"][4]) == (results["accuracy"]["clean"], 0.05)
    assert 0 <= results["accuracy"]["fast_linf"] - curve["accuracy"][4] <= 0.03
    assert curve["accuracy"] == sorted(curve["accuracy"], reverse=True)
    assert "Accuracy against radius" in (run / "report.html").read_text()


def test_other_class_names_are_refused(evaluated, tmp_path, capsys):
    run = shutil.copytree(evaluated, tmp_path / "run")
    files.write_json(run / "run.json", files.read_json(run / "run.json") | {"class_names": list("abcdefghij")})
    assert main(["eval", f"--workdir={run}"]) == 2
    assert "class names" in capsys.readouterr().err


def test_corruptions_are_added_to_an_evaluation_and_resume(evaluated, tmp_path, monkeypatch, capsys):
    run, judged, judge = shutil.copytree(evaluated, tmp_path / "run"), [], corruptions.judge

    def stopping_once(driver, corrupted, names, workers):
        for name, correct in judge(driver, corrupted, names, workers):
            judged.append(name)
            if len(judged) == 5:
                raise KeyboardInterrupt
            yield name, correct

    monkeypatch.setattr(corruptions, "judge", stopping_once)
    assert [main(["eval", f"--workdir={run}", "--config.eval.corruptions"]) for _ in range(2)] == [130, 0]
    assert len(judged) == 16 and "Common corruptions (regenerated, 32 px edition)" in capsys.readouterr().out
    results, folder = results_and_folder(run)
    scores = results.pop("corruptions")
    assert results == results_and_folder(evaluated)[0]

    test = data.load_split("digits", "", "test").first(40)
    images = test.images / 255
    faded = np.floor(255 * (0.15 * images + 0.85 * images.mean(axis=(1, 2), keepdims=True))) / 255
    assert scores["accuracy"]["contrast"][4] == np.mean(
        np.argmax(np.array(arobust.load_model(run)(np.float32(faded))), -1) == test.labels
    )
    assert main(["verify", f"--workdir={run}"]) == 0
    files.write_json(
        folder / "results.json", files.read_json(folder / "results.json") | {"corruptions": scores | {"mean_error": 0}}
    )
    assert main(["verify", f"--workdir={run}"]) == 2
    assert "corruption scores" in capsys.readouterr().err


def test_analyze_needs_no_evaluation(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    assert main(["analyze", f"--workdir={run}"]) == 0
    head = files.read_json(run / "analysis.json")["layers"][-1]
    assert head["spectral_norm"] == pytest.approx(np.linalg.norm(arobust.load_model(run).head.kernel[...], 2))
    assert f"{head['gini']:.3f}" in capsys.readouterr().out and "head.kernel" in (run / "report.html").read_text()
