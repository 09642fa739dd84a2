"""A user's attack, under our driver's judgement."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import arobust
from tests.commands.helpers import read
from tests.helpers import GRAY, ZERO, Linear, example_from_the_manual

pytestmark = pytest.mark.usefixtures("one_device")

EXAMPLE = example_from_the_manual("myattack")
CarliniWagner, State = EXAMPLE.CarliniWagner, EXAMPLE.State
# `Linear` breaks at 0.05 in Linf on the first image, and at 0.06 on the second.
IMAGES, LABELS = np.concatenate([GRAY, GRAY - 0.01]), ZERO.repeat(2)


def evaluate(suite, **options):
    return arobust.evaluate(Linear(), IMAGES, LABELS, eps={"linf": 0.055}, suite=suite, **options)


def test_the_manuals_attack_breaks_what_can_be_broken():
    found = evaluate(CarliniWagner)
    assert found.correct["carlini_wagner_linf"].tolist() == [False, True] and not found.warnings


class Cheat(CarliniWagner):
    note: str = "text cannot be traced"

    def update(self, state, trial, feedback):
        return State(state.point + jnp.sign(feedback.gradient), state.step + 1)


def test_points_outside_the_ball_do_not_count_and_are_reported():
    found = evaluate(Cheat)
    assert found.robust.all() and "proposed points outside the radius" in found.warnings[0]


class Guess(CarliniWagner):
    queries = (False,)

    def update(self, state, trial, feedback):
        return State(self.threat.project(trial.image + 1, trial.image), state.step + 1)


def test_an_attack_without_gradients_is_no_sign_of_masking():
    found = evaluate(Guess)
    assert (found.robust.tolist(), found.warnings, found.backward_passes) == ([False, True], [], 0)


DIRECTION = {"sign": 1}


class Editable(CarliniWagner):
    def loss(self, logits, trial):
        return DIRECTION["sign"] * super().loss(logits, trial)


def test_an_edited_attack_is_run_again(tmp_path, monkeypatch):
    assert evaluate(Editable, workdir=tmp_path).accuracy["worst_case"] == 0.5
    assert evaluate(f"{__name__}:Editable", workdir=tmp_path).accuracy["worst_case"] == 0.5
    assert len(list(tmp_path.glob("evaluations/*/results.json"))) == 1
    monkeypatch.setitem(DIRECTION, "sign", -1)
    assert evaluate(Editable, workdir=tmp_path).accuracy["worst_case"] == 1
    assert read(tmp_path / "results.json")["columns"] == {
        "editable_linf": {"attack": "editable", "norm": "linf", "title": "editable", "strength": "upper_bound"}
    }
    assert "upper bounds" in str(evaluate(Editable, workdir=tmp_path))


def variant(**members):
    return type("Mine", (CarliniWagner,), members)


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        (arobust.attacks.Attack, "Define init, loss and update"),
        (lambda threat: 3, "must make an arobust.attacks.Attack"),
        ("nowhere:Attack", "Cannot import the attack"),
        (variant(norms=("l2",)), "linf"),
        (variant(init=lambda self, trial: trial.image), "must be a NamedTuple"),
        (variant(update=lambda self, state, *_: state._replace(step=state.step + 0.5)), "keep the state's shapes"),
        (variant(loss=lambda self, logits, trial: np.max(np.array(logits))), "failed with TracerArrayConversionError"),
        (functools.partial(variant(update=lambda self, state, *_: state), steps=2), "must add 1"),
    ],
)
def test_an_attack_that_cannot_work_is_explained(suite, message):
    with pytest.raises(arobust.UserError, match=message):
        evaluate(suite)
