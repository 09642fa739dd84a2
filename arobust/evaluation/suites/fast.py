"""The `fast` suite aims at AutoAttack's verdicts, and spends its passes only where they pay.

Nearly all that AutoAttack breaks falls to targeted APGD, and a few steps already show which target is nearest and
whether it is in reach (as in Gao et al., "Fast and Reliable Evaluation of Adversarial Robustness with Minimum-Margin
Attack", 2022). So every target gets a few steps, the nearer ones more, and only close calls the full budget. In L1
those are the steps of `AnnealedPgd`.

Those savings rely on the gradient. So each survivor's gradient is then checked, and the images on which it cannot be
trusted (see `masking.py`) get the whole of AutoAttack, with the very trials that the suite `autoattack` would run.
Where the check finds pixels that are hidden in a dead zone, a short attack goes past the zone's edge. If that gets
nearer than the others did, the image gets that attack in full, and then AutoAttack too.

Every threshold is a ratio of margins, so that nothing depends on the scale of a model's logits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from arobust.attacks.annealed import AnnealedPgd
from arobust.attacks.apgd import apgd
from arobust.attacks.dead_zones import Waking
from arobust.attacks.gradient_check import gradient_check
from arobust.attacks.square import square
from arobust.attacks.threats import ThreatModel, require_norm
from arobust.evaluation import masking
from arobust.evaluation.engine.progress import SKIP, Progress
from arobust.evaluation.engine.stages import MOST_TARGETS, Clean, Column, Stage, TargetRule, likeliest, untargeted
from arobust.evaluation.suites import autoattack

REVISION = 4

PROBED_EXAMPLES = 32
PROBE_QUERIES = 100


class _Effort(NamedTuple):
    """A stage takes so many `steps` for each of at most so many `targets`, if they are within `reach`."""

    steps: int
    targets: int
    reach: float  # a target's margin may fall short of 0 by this share of what the attacks have added to it


class _Budget(NamedTuple):
    first_steps: int
    short: _Effort
    medium: _Effort
    full: _Effort


_DENSE = _Budget(1, short=_Effort(4, MOST_TARGETS, 1.2), medium=_Effort(20, 3, 0.6), full=_Effort(100, 2, 0.15))
# L1 has many more local optima, so it needs longer runs and a wider idea of a close call.
_SPARSE = _Budget(3, short=_Effort(10, MOST_TARGETS, 2.0), medium=_Effort(30, 4, 0.8), full=_Effort(100, 2, 0.25))
_BUDGETS = {"linf": _DENSE, "l2": _DENSE, "l1": _SPARSE}


def columns(threat: ThreatModel, classes: int) -> list[Column]:
    """Returns the column `fast_<norm>`."""

    def stage(name: str, steps: int, targets: TargetRule | None = None, more: str = "") -> Stage:
        is_l1 = threat.name == "l1"
        attack = AnnealedPgd(threat, steps) if is_l1 else apgd(threat, steps, relative=False)
        title = f"{'targeted ' * bool(targets)}{'PGD' if is_l1 else 'APGD'}, {steps} step{'s' * (steps > 1)}{more}"
        return Stage(name, attack, targets or untargeted(), title)

    def waking(name: str, steps: int, targets: TargetRule, chosen: Callable[[Progress], np.ndarray]) -> Stage:
        return _only_where(chosen, Stage(name, Waking(threat, steps), targets, f"PGD past dead zones, {steps} steps"))

    require_norm(threat, _BUDGETS, "The suite 'fast'")
    first_steps, short, medium, full = _BUDGETS[threat.name]
    near = _nearest_targets(medium.targets, reach=medium.reach, always_one=True)
    close = _nearest_targets(full.targets, reach=full.reach)
    stages = (
        stage("first try", first_steps),
        stage("survey", 10),
        stage("glance", first_steps, likeliest(MOST_TARGETS)),
        stage("screen", short.steps, _nearest_targets(short.targets, reach=short.reach)),
        stage("pursue", medium.steps, near),
        stage("finish", full.steps, close),
        stage("restart", full.steps, _nearest_targets(1, reach=full.reach / 3, restarts=3), ", 3 restarts"),
        Stage(masking.CHECK, gradient_check(threat), _nearest_targets(1, reach=0, always_one=True)),
        Stage(masking.PROBE, square(threat, PROBE_QUERIES), _sample_of_trusted, f"Square, {PROBE_QUERIES} queries"),
        waking(masking.WAKE, 20, near, masking.partly_blind),
        waking("wake close calls", full.steps, close, masking.partly_blind),
        waking("wake all", full.steps, likeliest(MOST_TARGETS), masking.woken),
        *(_only_where(masking.distrusted, each) for each in autoattack.stages(threat)),
    )
    return [Column("fast", threat, stages, "Fast", "standard")]


def _best_margins(clean: Clean, progress: Progress) -> np.ndarray:
    """Returns, by (rank, example), the highest margin that any trial for that target class has reached."""
    margins = clean.margins
    for record in progress.stages.values():
        for targets, losses in zip(record.targets, record.best_loss, strict=True):
            margins = np.fmax(margins, np.where(targets == clean.target_classes, losses, np.nan))
    return margins


def _nearest_targets(count: int, *, reach: float, restarts: int = 1, always_one: bool = False) -> TargetRule:
    """Returns the rule that aims `restarts` trials at each of the `count` classes that are nearest to winning.

    A class is skipped if its logit still trails the label's by over `reach` times what the attacks have gained for
    it. With `always_one`, the nearest of all is never skipped.
    """

    def choose_targets(clean: Clean, progress: Progress) -> np.ndarray:
        margins = _best_margins(clean, progress)
        close = -margins <= reach * (margins - clean.margins)
        order = np.argsort(-margins, axis=0, kind="stable")
        close = np.take_along_axis(close, order, axis=0)
        close[0] |= always_one
        targets = np.where(close, np.take_along_axis(clean.target_classes, order, axis=0), SKIP)
        return np.tile(targets[:count], (restarts, 1))

    return choose_targets


def _sample_of_trusted(clean: Clean, progress: Progress) -> np.ndarray:
    """Chooses survivors that passed the check, evenly from all over the test set, which is often sorted by class."""
    trusted = np.flatnonzero(progress.unbroken & ~masking.masked_examples(progress))
    chosen = trusted[np.linspace(0, len(trusted) - 1, min(len(trusted), PROBED_EXAMPLES)).round().astype(int)]
    return np.where(np.isin(np.arange(len(clean.labels)), chosen), clean.labels, SKIP)[None]


def _only_where(chosen: Callable[[Progress], np.ndarray], stage: Stage) -> Stage:
    """Returns the same stage, under the same name and so with the same randomness, for the `chosen` images only."""

    def choose_targets(clean: Clean, progress: Progress) -> np.ndarray:
        return np.where(chosen(progress), stage.choose_targets(clean, progress), SKIP)

    return stage._replace(choose_targets=choose_targets)
