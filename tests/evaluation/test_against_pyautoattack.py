"""Our attacks beside the PyTorch ones of AutoAttack's authors, on a small network that is made here."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from arobust.attacks.threats import threat_model
from arobust.evaluation import suites
from arobust.evaluation.evaluator import Evaluator
from tests.rotation import in_rotation

pytestmark = pytest.mark.usefixtures("one_device")

RNG = np.random.default_rng(0)
WEIGHTS = [RNG.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in ((192, 32), (32, 32), (32, 10))]
IMAGES = RNG.uniform(-0.1, 1.1, (64, 8, 8, 3)).clip(0, 1).astype(np.float32)  # some pixels lie on the box's walls
RADII = {"linf": 0.006, "l2": 0.07, "l1": 0.3}
# How many verdicts may differ by chance. The libraries draw different random numbers, on which Square depends the most.
ALLOWANCES = {"apgd-ce": 2, "apgd-t": 1, "fab-t": 1, "square": 4}
SQUARE_IN_L1 = 6  # There, two seeds of the authors' own code disagree on up to 5 images.


def network(weights, images, relu=jax.nn.relu):
    """Works on NHWC arrays of either library."""
    first, second, head = weights
    return 20 * relu(relu((images.reshape(len(images), -1) - 0.5) @ first) @ second) @ head


LABELS = network(WEIGHTS, IMAGES, functools.partial(np.maximum, 0)).argmax(-1)


def their_survivors(norm, attack):
    torch, pyautoattack = pytest.importorskip("torch"), pytest.importorskip("pyautoattack")
    torch.set_num_threads(1)  # on operations this small, more threads only wait for each other
    weights = [torch.tensor(array) for array in WEIGHTS]

    def model(images):
        return network(weights, images.permute(0, 2, 3, 1), torch.relu)

    adversary = pyautoattack.AutoAttack(model, norm=norm.capitalize(), eps=RADII[norm], seed=0, version="standard")
    adversary.attacks_to_run = [attack]
    images, labels = torch.tensor(IMAGES).permute(0, 3, 1, 2).contiguous(), torch.tensor(LABELS)
    attacked, _ = adversary.run_standard_evaluation(images, labels)
    return (model(attacked).argmax(1) == labels).numpy()


@pytest.mark.parametrize(("attack", "norm"), in_rotation(itertools.product(ALLOWANCES, RADII), 4))
@pytest.mark.usefixtures("optimised")
def test_each_attack_leaves_the_survivors_that_its_authors_code_leaves(attack, norm):
    theirs = their_survivors(norm, attack)
    evaluator = Evaluator.start(Partial(network, WEIGHTS), IMAGES, LABELS, batch_size=64, seed=0)
    [column] = suites.find("autoattack").columns(threat_model(norm, RADII[norm]), evaluator.classes)
    alone = dataclasses.replace(column, stages=tuple(stage for stage in column.stages if stage.name == attack))
    ours = evaluator.attack(alone).unbroken
    assert 8 <= theirs.sum() <= 56
    assert abs(ours.sum() - theirs.sum()) <= ALLOWANCES[attack]
    assert (ours != theirs).sum() <= (SQUARE_IN_L1 if (attack, norm) == ("square", "l1") else ALLOWANCES[attack])
