"""Attacks that aim at a class, suites that combine, and accuracy by class."""

import jax.numpy as jnp
import numpy as np
import pytest

import arobust
from arobust.attacks.projected_gradient import Pgd
from arobust.errors import UserError
from tests.helpers import GRAY, ZERO, linear, random_linear
from tests.rotation import in_rotation

pytestmark = pytest.mark.usefixtures("one_device")
MODEL, IMAGES, LABELS, WEIGHTS = random_linear(classes=4)
TARGETS, EPS = (LABELS + 1) % 4, {"linf": 0.008}


class Aimed(Pgd):
    steps: int = 20
    step_size: float = 0.001

    def loss(self, logits, trial):
        return logits[trial.target] - logits[trial.label]


def reachable():
    """Solves, for each image, the linear program for the least Linf radius at which its target wins."""
    from scipy import optimize

    radii = []
    for logits, target in zip(MODEL(IMAGES), TARGETS, strict=True):
        size, slopes = len(WEIGHTS), (WEIGHTS - WEIGHTS[:, [target]]).T
        box = np.column_stack([np.vstack([np.eye(size), -np.eye(size)]), -np.ones(2 * size)])
        rows, limits = np.vstack([np.pad(slopes, [(0, 0), (0, 1)]), box]), [*(logits[target] - logits), *[0] * 2 * size]
        radii.append(optimize.linprog(np.eye(size + 1)[-1], rows, limits, bounds=(None, None)).fun)
    return np.array(radii)


@pytest.mark.parametrize("suite", in_rotation(["pgd", "fast", "autoattack", "square", "distance"], 2, always=["fast"]))
def test_only_the_target_class_counts(suite):
    found, exact = arobust.evaluate(MODEL, IMAGES, LABELS, eps=EPS, suite=suite, targets=TARGETS), reachable()
    broken, answers = ~found.robust, MODEL(found.adversarial[f"{suite}_linf"]).argmax(-1)
    np.testing.assert_array_equal(answers, np.where(broken, TARGETS, LABELS))
    assert not (broken & (exact > EPS["linf"])).any() and broken.any()
    assert broken[exact < (0.99 if suite in ("fast", "distance") else 0.4) * EPS["linf"]].all()
    assert "reach an image's target class" in repr(found)
    if suite == "distance":
        np.testing.assert_allclose(found.distances["linf"], exact, rtol=0.01)


def test_a_users_attack_is_given_the_target_and_other_wrong_answers_do_not_count():
    found = arobust.evaluate(MODEL, IMAGES, LABELS, eps=EPS, suite=Aimed, targets=TARGETS)
    answers = MODEL(found.adversarial["aimed_linf"]).argmax(-1)
    assert (~found.robust).sum() == (answers == TARGETS).sum() == (answers != LABELS).sum() > 0


@pytest.mark.parametrize(
    ("targets", "why"), [(LABELS, "is the label"), (TARGETS[:3], "each of the 24"), (7, "0 to 3"), (1.0, "integer")]
)
def test_impossible_targets_are_refused(targets, why):
    with pytest.raises(UserError, match=why):
        arobust.evaluate(MODEL, IMAGES, LABELS, eps=EPS, targets=targets)


def test_accuracy_by_class():
    labels = np.array([0, 0, 0, 2, 2])
    images = np.eye(4, dtype=np.float32)[[0, 0, 1, 2, 1], None, None]
    found = arobust.evaluate(lambda x: 5 * jnp.reshape(x, (-1, 4)), images, labels, eps={})
    np.testing.assert_allclose(found.by_class["clean"], [2 / 3, np.nan, 1 / 2, np.nan])
    assert found.worst_class == 2 and "The worst class is 2, which keeps 1 of its 2 images" in repr(found)


@pytest.mark.slow
def test_a_member_of_autoattack_runs_the_same_trials_alone():
    found = arobust.evaluate(
        MODEL, IMAGES, LABELS, eps=EPS, suite=["autoattack", "apgd-ce", "apgd-t", "fab-t", "square"]
    )
    members = [found.correct[f"{name}_linf"] for name in ("apgd-ce", "apgd-t", "fab-t", "square")]
    np.testing.assert_array_equal(np.all(members, axis=0), found.correct["autoattack_linf"])
    np.testing.assert_array_equal(
        *(found.adversarial[name][~members[0]] for name in ("apgd-ce_linf", "autoattack_linf"))
    )


def test_each_suite_takes_the_threats_that_it_has_a_rule_for():
    eps = {"linf": 0, "rotation": 0}
    found = arobust.evaluate(linear, GRAY, ZERO, eps=eps, suite=[Aimed, "pgd", "fast"])
    assert list(found.correct) == ["clean", "aimed_linf", "pgd_linf", "fast_linf", "fast_rotation"]
    assert "The worst case is over Linf and Rotation." in repr(found)
    with pytest.raises(UserError, match="no rule for the norm 'rotation'"):
        arobust.evaluate(linear, GRAY, ZERO, eps=eps, suite="autoattack")
    with pytest.raises(UserError, match="Aimed has no rule"):
        arobust.evaluate(linear, GRAY, ZERO, eps={"rotation": 0}, suite=[Aimed, "fast"])
    with pytest.raises(UserError, match="needs RGB"):
        arobust.evaluate(lambda x: x.mean((1, 2, 3)), GRAY[..., :1], ZERO, eps={"recolor": 0.06}, suite="fast")
