"""The `rand` suite attacks a randomised model, as the version of AutoAttack with that name does.

It runs APGD on the cross-entropy and on the untargeted DLR loss, with each gradient a mean over EOT samples. Unlike
the authors' code, it steers by the mean loss too, and takes its verdict on a fresh draw, which no attack has seen.

The cross-entropy is replaced by the log-odds of a wrong answer, as in all our attacks, since its float32 gradient
vanishes on a confident model. For one draw the two gradients point the same way, but their means differ. The authors'
mean weighs each draw's gradient by that draw's probability of a wrong answer, and ours weighs all draws alike.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arobust.attacks import losses
from arobust.attacks.apgd import Apgd, L1Apgd
from arobust.attacks.base import Trial
from arobust.attacks.threats import CONVEX_BALLS, L1, Threat, require_norm
from arobust.evaluation.engine import eot
from arobust.evaluation.engine.progress import Progress
from arobust.evaluation.engine.stages import Clean, Column, Stage

STEPS = 100


def _either_loss(attack: Any, logits: losses.Logits, trial: Trial) -> jax.Array:
    """Returns the log-odds for a trial whose target is its label, and the untargeted DLR loss for any other."""
    return jnp.where(
        trial.target == trial.label, losses.log_odds(logits, trial.label), losses.untargeted_dlr(logits, trial.label)
    )


class _Apgd(Apgd):
    loss = _either_loss


class _L1Apgd(L1Apgd):
    loss = _either_loss


def _both_losses(clean: Clean, progress: Progress) -> np.ndarray:
    return np.stack([clean.labels, clean.target_classes[0]])


def columns(threat: Threat, classes: int) -> list[Column]:
    """Returns the column `rand_<norm>`."""
    require_norm(threat, CONVEX_BALLS, "The suite 'rand'")
    attack, title = (
        (_L1Apgd if isinstance(threat, L1) else _Apgd)(threat, STEPS),
        f"APGD with {eot.SAMPLES} EOT samples",
    )
    stage = Stage("apgd-ce and apgd-dlr", attack, _both_losses, title, "highest_loss")
    # In L1, two runs of APGD often stop short of the worst point, even on a linear model.
    return [Column("rand", threat, (stage,), title, "upper_bound" if isinstance(threat, L1) else "standard")]
