"""What every objective must do, the built-in ones and a user's own."""

import json
import shutil

import jax
import numpy as np
import pytest

import arobust
from arobust.cli import main
from arobust.config import parsing
from arobust.runtime import files
from arobust.training.objectives import OBJECTIVES
from arobust.workflows import training
from tests.helpers import TinyNet, final_state, relative_error, tiny_config
from tests.training.helpers import changed, gradients, make_plan, take_steps

OWN = "tests.training.objectives.own"
CASES = {name: {"method": name} for name in OBJECTIVES} | {
    "own": {"method": f"{OWN}:Everything", "options": {"decay": 0.9}},
    "awp around eat, accumulated": {"method": "eat", "awp_gamma": 0.01, "accumulation_steps": 2},
    "soft labels": {"method": "trades", "cutmix": True, "label_smoothing": 0.1},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_loss_falls_a_run_resumes_exactly_and_four_devices_agree_with_one(case, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    options = {f"train__{key}": value for key, value in case.items()}
    config = tiny_config(**options, train__epochs=16, train__checkpoint_every_epochs=8, optimizer__learning_rate=0.02)
    config.attack.warmup_epochs, config.train.log_every_steps = 0, 3
    arobust.train(config, whole := tmp_path / "whole")
    losses = [record["loss"] for record in files.read_json_lines(whole / "metrics.jsonl")]
    assert np.mean(losses[-3:]) < 0.95 * np.mean(losses[:3])

    shutil.copytree(whole, resumed := tmp_path / "resumed", ignore=shutil.ignore_patterns("48"))
    assert final_state(resumed)["step"] == 24
    arobust.train(config, resumed)
    np.testing.assert_equal(final_state(resumed), final_state(whole))
    assert (resumed / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()

    model, plan = TinyNet(), changed(make_plan(), **case)
    (one, [one_metrics]), (four, [four_metrics]) = (take_steps(model, plan, device_count=n) for n in (1, 4))
    np.testing.assert_allclose(list(four_metrics.values()), list(one_metrics.values()), rtol=1e-4)
    assert relative_error(gradients(model, four), gradients(model, one)) < 1e-4
    assert relative_error((four.buffers, four.objective), (one.buffers, one.objective)) < 1e-5


@pytest.mark.slow
def test_awp_takes_its_direction_from_the_whole_batch():
    model = arobust.create_model("two_block", num_classes=10, image_size=8)
    plans = [changed(make_plan(), awp_gamma=gamma, accumulation_steps=n) for gamma, n in ((0.1, 1), (0.1, 4), (0, 1))]
    whole, parts, plain = (gradients(model, take_steps(model, plan)[0]) for plan in plans)
    assert relative_error(parts, whole) < 1e-4 < 0.01 < relative_error(plain, whole)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("NoLoss", "must define `loss`"),
        ("NoLogits", r"a scalar and logits of shape \(16, 10\)"),
        ("Branches", "failed with TracerBoolConversionError"),
        pytest.param("GrowingState", "must keep the state's shapes", marks=pytest.mark.slow),
    ],
)
def test_a_users_mistake_shows_before_anything_is_written(name, message, tmp_path):
    with pytest.raises(arobust.UserError, match=message):
        arobust.train(tiny_config(train__method=f"{OWN}:{name}"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_built_in_names_take_any_case_and_a_users_keeps_its_own():
    names = [parsing.to_settings({"train.method": name}).train.method for name in ("TRADES", "my:Loss")]
    assert names == ["trades", "my:Loss"]


def test_training_radii_do_not_follow_the_evaluations(tmp_path):
    settings = parsing.to_settings(tiny_config(train__method="max", eval__eps__l1=9, train__options__l2=0.7))
    with training.prepared(settings, tmp_path) as job:
        assert training.make_plan(job).radii == {"linf": 0.2, "l2": 0.7, "l1": 4}


@pytest.mark.exhaustive
@pytest.mark.usefixtures("optimised")
def test_on_the_digits_several_norms_beat_linf_in_the_worst_case(tmp_path, one_device):
    def worst_case(method):
        flags = [f"--config=quickstart:{method}", "--config.eval.suite=fast", "--config.train.monitor_every_epochs=0"]
        assert main([*flags, f"--workdir={tmp_path / method}"]) == 0
        return json.loads((tmp_path / method / "results.json").read_text())["accuracy"]["worst_case"]

    found = {method: worst_case(method) for method in ("pgd", "max", "eat", "ramp")}
    print(found)
    assert min(found["max"], found["eat"], found["ramp"]) > found["pgd"]
