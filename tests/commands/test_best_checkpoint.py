"""Held-out images, and the checkpoint that does best on them."""

import json
import shutil

import jax
import numpy as np
import pytest

import arobust
from arobust import data
from arobust.adapters import modules
from arobust.cli import main
from arobust.runs.checkpoint_choice import best_step
from arobust.runs.checkpoint_files import saved_steps
from arobust.runtime import files
from arobust.workflows import monitors
from tests.helpers import TinyNet, final_state, tiny_config, tiny_flags

KEYS = {"data__validation_examples": 32, "train__epochs": 5, "train__keep_checkpoints": 1}
KEYS |= {"train__checkpoint_every_epochs": 4}


def test_the_best_is_the_first_of_the_highest():
    log = [
        {"step": step, "validation_clean_accuracy": step, "validation_robust_accuracy": score}
        for step, score in enumerate((50, 53, 53, 47), start=1)
    ]
    assert [best_step(log, up_to) for up_to in range(5)] == [None, 1, 2, 2, 2]


def test_held_out_images_are_not_trained_on_and_cover_sorted_classes():
    whole = data.Split(np.arange(200, dtype=np.uint8).reshape(-1, 1, 1, 1), np.arange(200) // 50, tuple("abcd"))
    kept, held = whole.hold_out(20)
    assert sorted([*kept.images.ravel(), *held.images.ravel()]) == list(range(200)) and len(held) == 20
    assert set(held.labels) == {0, 1, 2, 3} and (held.labels == held.images.ravel() // 50).all()
    with pytest.raises(arobust.UserError, match="only 200 training images"):
        whole.hold_out(200)


def scripted(patch, scores):
    """Makes the validation give these robust accuracies in turn. One that is an exception is raised."""
    scores = iter(scores)

    def measure(settings, name, split, radii, model):
        assert (name, len(split)) == ("validation", 32)
        if isinstance(score := next(scores), BaseException):
            raise score
        return {"validation_clean_accuracy": 1.0, "validation_robust_accuracy": score}

    patch.setattr(monitors, "_measure", measure)


@pytest.fixture(scope="module")
def peaked_early(tmp_path_factory):
    """A run of five epochs of three steps, whose second was the best."""
    workdir = tmp_path_factory.mktemp("peaked") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
        scripted(patch, [0.5, 0.53, 0.53, 0.47, 0.4])
        assert main([*tiny_flags(**KEYS), f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture
def run(peaked_early, tmp_path, one_device):
    return shutil.copytree(peaked_early, tmp_path / "run")


@pytest.mark.slow
def test_the_best_is_kept_evaluated_verified_and_named(run, tmp_path, capsys):
    assert saved_steps(run / "checkpoints") == [6, 15]
    before = {name: (run / name).read_text() for name in ("results.json", "analysis.json")}
    assert main(["eval", f"--workdir={run}", "--checkpoint=best"]) == 0
    assert "best checkpoint, step 6 of 15" in capsys.readouterr().out
    assert before == {name: (run / name).read_text() for name in before}
    hashes = {each["step"]: each["weights_sha256"] for each in map(files.read_json, run.glob("ev*/*/results.json"))}
    assert len(set(hashes.values())) == 2
    for source, step in ((f"{run}:best", 6), (f"{run}:6", 6), (run / "checkpoints/6", 6), (f"{run}:last", 15)):
        assert modules.fingerprint(arobust.load_weights(TinyNet(), source)) == hashes[step]
    assert main(["export", f"--workdir={run}", "--checkpoint=best", f"--output={tmp_path}/best.safetensors"]) == 0
    assert modules.fingerprint(arobust.load_weights(TinyNet(), tmp_path / "best.safetensors")) == hashes[6]
    started = arobust.train(tiny_config(train__epochs=0, model__weights=f"{run}:best"), tmp_path / "started")
    assert modules.fingerprint(started) == hashes[6]

    best = arobust.load_model(f"{run}:best")
    arobust.evaluate(best, *arobust.load_data("digits", examples=8), eps={"linf": 0.2}, suite="pgd", workdir=run)
    assert before == {name: (run / name).read_text() for name in before}

    assert main(["verify", f"--workdir={run}"]) == 0
    assert capsys.readouterr().out.count(": verified, on ") == 3
    assert all(f"({name} checkpoint, step" in (run / "report.html").read_text() for name in ("best", "last"))
    page = arobust.write_report([run], tmp_path / "joint").read_text()
    assert "run (best)" in page and "run (last)" in page


@pytest.mark.slow
def test_an_edited_network_outdates_the_other_checkpoints_figures_too(run, monkeypatch):
    forward = TinyNet.__call__
    monkeypatch.setattr(TinyNet, "__call__", lambda self, images: -forward(self, images))
    assert main(["eval", f"--workdir={run}", "--checkpoint=best"]) == 0
    assert [json.loads(path.read_text())["step"] for path in run.glob("evaluations/*/results.json")] == [6]


@pytest.mark.slow
@pytest.mark.parametrize(("choice", "message"), [("9", "kept steps: 6, 15"), ("worst", "last, best, all or a step")])
def test_a_checkpoint_that_is_not_kept_is_refused(run, choice, message, capsys):
    assert main(["eval", f"--workdir={run}", f"--checkpoint={choice}"]) == 2
    assert message in capsys.readouterr().err


def test_without_validation_there_is_no_best(finished, capsys):
    assert main(["eval", f"--workdir={finished}", "--checkpoint=best"]) == 2
    assert "data.validation_examples" in capsys.readouterr().err


@pytest.mark.slow
def test_a_stop_while_the_best_epoch_is_measured_loses_nothing(peaked_early, tmp_path, monkeypatch, one_device):
    scripted(monkeypatch, [0.5, MemoryError(), 0.53, 0.53, 0.47, 0.4])
    with pytest.raises(MemoryError):
        arobust.train(tiny_config(**KEYS), tmp_path)
    arobust.train(tiny_config(**KEYS), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [6, 15]
    np.testing.assert_equal(final_state(tmp_path), final_state(peaked_early))


@pytest.mark.slow
def test_a_callback_that_raises_keeps_the_step(tmp_path, one_device):
    with pytest.raises(ZeroDivisionError):
        arobust.train(tiny_config(), tmp_path, callback=lambda record: 1 / (record["step"] - 4))
    assert saved_steps(tmp_path / "checkpoints") == [4]


@pytest.mark.slow
def test_the_callback_gets_the_log_and_the_validation_is_real(tmp_path, one_device):
    np.savez(extra := tmp_path / "extra.npz", image=np.zeros((9, 8, 8, 3), np.uint8), label=np.arange(9))
    config, seen = tiny_config(data__validation_examples=32, data__extra=extra, data__extra_fraction=0.25), []
    model = arobust.train(config, tmp_path / "run", callback=seen.append)
    assert [each | {"format_version": files.FORMAT_VERSION} for each in seen] == files.read_json_lines(
        tmp_path / "run/metrics.jsonl"
    )
    assert [each["step"] for each in seen if "validation_robust_accuracy" in each] == [3, 6]
    held = data.load_split("digits", "", "train").hold_out(32)[1]
    found = arobust.evaluate(model, held.images / np.float32(255), held.labels, eps={"linf": 0.2}, suite="pgd").accuracy
    assert [seen[-1][f"validation_{kind}_accuracy"] for kind in ("clean", "robust")] == [
        found["clean"],
        found["worst_case"],
    ]

    np.savez(extra, image=np.ones((9, 8, 8, 3), np.uint8), label=np.arange(9))
    with pytest.raises(arobust.UserError, match="other extra images"):
        arobust.train(config, tmp_path / "run")
