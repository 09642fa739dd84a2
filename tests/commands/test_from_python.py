"""`evaluate(workdir=...)`, `load_data` and `write_report`."""

import csv
import shutil

import jax
import numpy as np
import pytest

import arobust
from arobust.cli import main
from arobust.evaluation import evaluator
from arobust.evaluation.engine.progress import Progress
from tests.commands.helpers import NearestMean, class_means, exactly_robust, read, run_untrained, write_digits
from tests.helpers import example_from_the_manual

pytestmark = pytest.mark.usefixtures("one_device")

OPTIONS = {"eps": {"linf": 0.1}, "suite": "pgd"}


@pytest.fixture(scope="module")
def task():
    return arobust.load_data("digits", examples=32)


def test_an_interrupted_evaluation_resumes_and_a_finished_one_is_read(task, tmp_path, monkeypatch):
    expected, record, trials = arobust.evaluate(NearestMean(), *task, **OPTIONS, batch_size=8), Progress.record, []

    def stop_once(self, *arguments):
        trials.append(arguments)
        if len(trials) == 20:
            raise KeyboardInterrupt
        record(self, *arguments)

    monkeypatch.setattr(evaluator, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(Progress, "record", stop_once)
    with pytest.raises(KeyboardInterrupt):
        arobust.evaluate(NearestMean(), *task, **OPTIONS, batch_size=8, workdir=tmp_path)
    for _ in range(2):
        found = arobust.evaluate(NearestMean(), *task, **OPTIONS, batch_size=8, workdir=tmp_path)
        np.testing.assert_array_equal(found.adversarial["pgd_linf"], expected.adversarial["pgd_linf"])
        assert str(found) == str(expected) and len(trials) <= expected.correct["clean"].sum() + 8
    assert read(tmp_path / "results.json")["accuracy"] == expected.accuracy
    assert not (tmp_path / "config.json").exists() and main(["eval", f"--workdir={tmp_path}"]) == 2
    assert f"{100 * expected.accuracy['pgd_linf']:.1f}" in (tmp_path / "report.html").read_text()


def test_a_workdir_follows_a_function_and_its_images(task, tmp_path):
    (images, labels), bias = task, np.square(class_means()).sum(1) / 2

    def accuracy(sign, images=images, labels=labels):
        found = arobust.evaluate(
            lambda x: sign * (x.reshape(len(x), -1) @ class_means().T - bias),
            images,
            labels,
            **OPTIONS,
            workdir=tmp_path,
        )
        assert read(tmp_path / "results.json")["accuracy"] == found.accuracy
        return found.accuracy["pgd_linf"]

    assert accuracy(1) == pytest.approx(exactly_robust(0.1), abs=1 / 32)
    assert accuracy(1, labels=(labels + 1) % 10) < 0.1
    assert len(list(tmp_path.glob("evaluations/*/results.json"))) == 2
    assert accuracy(-1) == 0
    assert len(list(tmp_path.glob("evaluations/*/results.json"))) == 1


@pytest.mark.slow
def test_a_commands_run_shares_its_evaluation_and_refuses_other_weights(finished, task):
    before = read(finished / "results.json")
    assert (
        arobust.evaluate(arobust.load_model(finished), *task, **OPTIONS, workdir=finished).accuracy
        == before["accuracy"]
    )
    assert len(list(finished.glob("evaluations/*"))) == 1
    arobust.evaluate(NearestMean(), task[0][8:], task[1][8:], **OPTIONS, workdir=finished, seed=3)
    assert read(finished / "results.json") == before and main(["verify", f"--workdir={finished}"]) == 0
    (other := NearestMean()).head.bias[...] += 1
    with pytest.raises(arobust.UserError, match="other weights than this model"):
        arobust.evaluate(other, *task, **OPTIONS, workdir=finished)


def test_images_that_a_command_did_not_store_are_not_made_up(task, tmp_path):
    assert run_untrained(tmp_path, "--config.eval.store_megabytes=0.001") == 0
    found = arobust.evaluate(NearestMean(), *task, **OPTIONS, workdir=tmp_path)
    with pytest.raises(arobust.UserError, match="store_megabytes kept"):
        found.adversarial["pgd_linf"]


@pytest.mark.slow
def test_the_manuals_way_to_a_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = example_from_the_manual("to_a_report")
    assert "32 images" in capsys.readouterr().out
    lines = {line["column"]: line for line in csv.DictReader((tmp_path / "runs/report.csv").open())}
    assert (lines["pgd_linf"]["method"], lines["pgd_linf"]["dataset"]) == ("vanilla", "digits")
    assert float(lines["pgd_linf"]["accuracy"]) == example.result.accuracy["pgd_linf"]
    assert "<td>0.05</td>" in example.result._repr_html_()
    assert main(["eval", "--workdir=runs/mine"]) == 2
    assert "arobust.evaluate(network" in capsys.readouterr().err


def test_jaxs_own_switch_for_precision_makes_another_evaluation(task, tmp_path):
    for precision in ("default", "highest"):
        with jax.default_matmul_precision(precision):
            arobust.evaluate(NearestMean(), *task, eps={}, workdir=tmp_path)
        assert read(tmp_path / "results.json")["search_precision"] == precision


def test_a_workdir_takes_another_size_and_outlives_its_folders(tmp_path):
    def evaluate(side):
        weights, images = np.ones((side * side, 2), np.float32), np.zeros((2, side, side, 1), np.float32)
        arobust.evaluate(
            lambda x: x.reshape(len(x), -1) @ weights, images, [0, 0], eps={}, seed=np.int64(1), workdir=folder
        )
        return read(folder / "results.json")["preprocessing"]["image_size"]

    (folder := tmp_path / "evaluations/mine").joinpath("evaluations/killed early").mkdir(parents=True)
    assert [evaluate(6), evaluate(8)] == [6, 8]
    shutil.rmtree(folder / "evaluations")
    assert evaluate(8) == 8 and "mine" in arobust.write_report(tmp_path).read_text()


def test_other_peoples_files_are_left_alone(task, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(arobust.UserError, match="is not a run"):
        arobust.evaluate(NearestMean(), *task, **OPTIONS, workdir=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_data_without_a_recipe_keeps_its_size(task, tmp_path):
    write_digits(tmp_path / "d.npz")
    np.testing.assert_equal(arobust.load_data("custom", directory=tmp_path / "d.npz"), task)
