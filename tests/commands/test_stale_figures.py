"""A stored figure is reused only while the weights, the computation and the data are what it measured."""

import csv
import dataclasses

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import arobust
from arobust.cli import main
from arobust.data import corruptions
from tests.commands.helpers import BEHAVIOUR, edit, exactly_robust, read, run_untrained, write_digits
from tests.helpers import snapshot, tiny_config, tiny_flags

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]


def accuracy(run):
    return read(run / "results.json")["accuracy"]


def test_an_edited_forward_pass_is_evaluated_again_and_the_old_one_can_come_back(finished, monkeypatch, capsys):
    plain = read(finished / "results.json")
    assert plain["accuracy"]["pgd_linf"] == pytest.approx(exactly_robust(0.1), abs=1 / 32)
    with monkeypatch.context() as patch:
        patch.setitem(BEHAVIOUR, "forward", "rounded")
        assert main(["verify", f"--workdir={finished}"]) == 2
        assert "computes something else now" in capsys.readouterr().err
        assert run_untrained(finished) == 0
    assert "computes something else now" in capsys.readouterr().err
    assert accuracy(finished)["pgd_linf"] > exactly_robust(0.1) + 0.1  # Rounding hides the gradient from PGD.
    assert (finished / "report.html").read_text().count("<h2>Robustness") == 1

    assert main(["eval", f"--workdir={finished}"]) == 0
    assert "brought back" in capsys.readouterr().err
    assert read(finished / "results.json") == plain


def test_another_search_precision_is_another_evaluation(finished, capsys):
    for precision, is_new in (("highest", True), ("highest", False), ("default", False)):
        assert run_untrained(finished, f"--config.eval.search_precision={precision}") == 0
        assert ("already finished: pgd" not in capsys.readouterr().err) == is_new
    stored = sorted(read(path)["search_precision"] for path in finished.glob("evaluations/*/results.json"))
    assert stored == ["default", "highest"] and main(["verify", f"--workdir={finished}"]) == 0


def test_an_edited_factory_makes_no_second_seed(tmp_path, monkeypatch):
    def rows():
        lines = csv.DictReader(arobust.write_report(tmp_path).with_suffix(".csv").open())
        return sorted((line["run"], line["seeds"]) for line in lines if line["column"] == "clean")

    for seed, forward in enumerate(("plain", "plain", "rounded")):
        monkeypatch.setitem(BEHAVIOUR, "forward", forward)
        flags = tiny_flags(model__name="tests.commands.helpers:NearestMean", train__method="vanilla", seed=seed)
        assert main([*flags, f"--workdir={tmp_path / f'{forward}-seed{seed}'}"]) == 0
    assert rows() == [("plain", "2"), ("rounded", "1")]
    # Evaluated as the edited network, it was still trained as the other.
    assert main(["eval", f"--workdir={tmp_path / 'plain-seed0'}"]) == 0
    assert rows() == [("plain-seed0", "1"), ("plain-seed1", "1"), ("rounded", "1")]


def test_changed_test_images_replace_the_runs_results_and_another_test_set_does_not(tmp_path, capsys):
    run, flags = tmp_path / "run", write_digits(tmp_path / "mine.npz")
    assert run_untrained(run, *flags) == 0
    right = accuracy(run)["clean"]
    other = write_digits(tmp_path / "other.npz", test_shift=2)[1]
    assert main(["eval", other, f"--workdir={run}"]) == 0
    assert accuracy(run)["clean"] == right > 0.7
    assert main(["verify", f"--workdir={run}"]) == 0
    assert "not confirmed, since it is of other test images" in capsys.readouterr().out

    write_digits(tmp_path / "mine.npz", test_shift=1)
    assert run_untrained(run, *flags) == 0
    assert accuracy(run)["clean"] < 0.2
    assert max(read(path)["accuracy"]["clean"] for path in run.glob("evaluations/*/results.json")) < 0.2
    headings = [line for line in (run / "report.html").read_text().splitlines() if "<h2>Robustness" in line]
    assert len(set(headings)) == len(headings) == 2


@pytest.fixture
def weights(finished, tmp_path):
    assert main(["export", f"--workdir={finished}", f"--output={tmp_path / 'w.safetensors'}"]) == 0
    return tmp_path / "w.safetensors"


def negate(path):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file({name: -value for name, value in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize("has_hash", [True, False])
def test_replaced_weights_are_refused_and_missing_ones_are_not(weights, tmp_path, capsys, has_hash):
    run, flag = tmp_path / "run", f"--config.model.weights={weights}"
    assert run_untrained(run, flag) == 0
    if not has_hash:  # as arobust 0.1 stored it
        edit(run / "run.json", initial_weights_sha256=None)
    before = snapshot(run)
    negate(weights)
    assert run_untrained(run, flag) == 2
    assert "holds other weights now" in capsys.readouterr().err
    assert snapshot(run) == before
    assert main(["eval", f"--workdir={run}"]) == 2
    assert "holds other weights now" in capsys.readouterr().err
    weights.unlink()
    assert run_untrained(run, flag) == 0


def test_two_networks_from_one_path_are_not_two_seeds(weights, tmp_path):
    for seed in (0, 1):
        flags = f"--config.model.weights={weights}", f"--config.seed={seed}"
        assert run_untrained(tmp_path / "pair" / f"net-seed{seed}", *flags) == 0
        negate(weights)
    assert main(["report", str(tmp_path / "pair")]) == 0
    lines = [line for line in csv.DictReader((tmp_path / "pair/report.csv").open()) if line["column"] == "clean"]
    assert [(line["run"], line["seeds"]) for line in lines] == [("net-seed0", "1"), ("net-seed1", "1")]
    assert float(lines[0]["accuracy"]) > 0.7 > 0.2 > float(lines[1]["accuracy"])


def test_a_factory_that_now_brings_other_weights_is_refused(finished, monkeypatch, capsys):
    monkeypatch.setitem(BEHAVIOUR, "sign", -1.0)
    assert run_untrained(finished) == 2
    assert "starts with other weights now" in capsys.readouterr().err


def test_fine_tuning_does_not_resume_from_replaced_weights(weights, tmp_path):
    config = tiny_config(
        model__name="tests.commands.helpers:NearestMean", model__weights=weights, train__method="vanilla"
    )
    arobust.train(config, tmp_path / "run")
    negate(weights)
    with pytest.raises(arobust.UserError, match="other weights now"):
        arobust.train(config, tmp_path / "run")


def test_replaced_corruption_files_are_scored_again(finished, monkeypatch):
    found = []
    for brightness in (1, 0):

        def find(dataset, test, brightness=brightness, **_):
            stored = dataclasses.replace(test, images=np.uint8(brightness) * test.images)
            return corruptions.Corrupted("official files", 32, lambda name, severity: stored)

        monkeypatch.setattr(corruptions, "find", find)
        assert main(["eval", "--config.eval.corruptions", f"--workdir={finished}"]) == 0
        found.append(read(finished / "results.json")["corruptions"]["mean_accuracy"])
    assert found[0] == pytest.approx(accuracy(finished)["clean"]) and found[1] < 0.2


def test_a_run_with_no_epochs_has_no_method(finished, capsys):
    assert read(finished / "results.json")["method"] == "none"
    assert run_untrained(finished) == 0
    output = capsys.readouterr().out
    assert "(not trained here)" in output and "(pgd)" not in output
    assert "upper bounds" in output and "upper bounds" in (finished / "report.html").read_text()
