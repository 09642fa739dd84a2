"""A setting that will have no effect is named, and one that will is not."""

import re

import pytest

import arobust
from arobust.config import config_files, parsing, unused
from arobust.training import checks
from arobust.weights import networks
from arobust.workflows import training
from tests.helpers import TinyNet, tiny_config


def named(caplog):
    return {
        key for text in caplog.messages if "no effect" in text for key in re.split(" ha(?:s|ve) ", text)[0].split(", ")
    }


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("eval.norms=linf eval.eps.l2=0.5", "eval.eps.l2"),
        ("eval.norms=linf eval.eps.l2=1.5", "eval.eps.l2"),  # which is also its default
        ("eval.norms=linf,l2 eval.eps.l2=0.5", ""),
        ("eval.norms= eval.suite=fast", "eval.suite"),
        ("eval.corruptions_dir=there", "eval.corruptions_dir"),
        ("train.trades_beta=1", "train.trades_beta"),
        ("train.trades_beta=1 train.method=trades", ""),
        ("train.method=trades attack.norm=l2 attack.relative_step_size=1", "attack.relative_step_size"),
        ("train.method=vanilla attack.steps=3 attack.eps=0.1", "attack.steps"),  # The monitor attacks at that radius.
        ("train.method=vanilla attack.eps=0.1 train.monitor_every_epochs=0", "attack.eps"),
        ("train.epochs=0 train.method=trades model.dtype=bfloat16 data.image_size=16", "train.method model.dtype"),
        ("optimizer.final_learning_rate=1", "optimizer.final_learning_rate"),
        ("train.method=max attack.eps=0.1 attack.steps=2 train.options.l2=1", "attack.eps"),
        (
            "train.method=eat train.options.l2=1 attack.relative_step_size=1",
            "train.options.l2 attack.relative_step_size",
        ),
        ("train.method=ramp train.options.norms=linf,l2 train.options.l2=1", ""),
        ("train.awp_start_epoch=3", "train.awp_start_epoch"),
        ("optimizer.drops=0.5 optimizer.peak_momentum=0.8", "optimizer.drops optimizer.peak_momentum"),
        ("optimizer.schedule=step optimizer.final_learning_rate=0", "optimizer.final_learning_rate"),
        ("optimizer.name=muon optimizer.nesterov=true", "optimizer.nesterov"),
        ("data.name=digits data.dir=there", "data.dir"),
    ],
)
def test_flags_without_effect_are_named(flags, expected, caplog):
    overrides = dict(flag.split("=") for flag in flags.split())
    settings = parsing.choose(config_files.load_settings("cifar10_resnet"), parsing.from_flags(overrides))
    unused.warn(settings, unused.chosen_keys(settings), checks.review_settings(settings))
    assert named(caplog) == set(expected.split())


def test_no_shipped_config_has_such_a_setting(caplog):
    for name in arobust.list_configs():
        settings = config_files.load_settings(name)
        unused.warn(settings, unused.chosen_keys(settings), checks.review_settings(settings))
    assert not caplog.records


@pytest.mark.parametrize("model", [None, TinyNet()], ids=["a factory", "an object"])
def test_keys_that_do_not_reach_a_users_network_are_named(model, tmp_path, caplog):
    config = tiny_config(model__dtype="bfloat16", data__std=(1, 1, 1), eval__examples=10**6, eval__eps__l1=1)
    with training.prepared(parsing.to_settings(config), tmp_path, model):
        pass
    assert named(caplog) == {"model.dtype", "data.std", "eval.examples", "eval.eps.l1"}


@pytest.mark.parametrize(
    ("name", "expected"), [("two_block", {"model.fused_attention", "model.rematerialize"}), ("small_vit", set())]
)
def test_speed_settings_that_a_network_cannot_use_are_named(name, expected, caplog):
    config = tiny_config(
        model__name=name, model__dtype="bfloat16", model__fused_attention=True, model__rematerialize=True
    )
    networks.build(parsing.to_settings(config), 10)
    assert named(caplog) == expected
