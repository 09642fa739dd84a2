"""The `fast` suite aims at AutoAttack's verdicts, and spends its passes only where they pay.

Nearly all that AutoAttack breaks falls to targeted APGD, and a few steps already show which target is nearest and
whether it is in reach (as in Gao et al., "Fast and Reliable Evaluation of Adversarial Robustness with Minimum-Margin
Attack", 2022). So every target gets a few steps, the nearer ones more, and only close calls the full budget. In L1
those are the steps of `AnnealedPgd`.

Those savings rely on the gradient. So each survivor's gradient is then checked, and the images on which it cannot be
trusted (see `masking.py`) get the whole of AutoAttack, with the very trials that the suite `autoattack` would run.
Where the check finds pixels that are hidden in a dead zone, a short attack goes past the zone's edge. If that gets
nearer than the others did, the image gets that attack in full, and then AutoAttack too.

The other threats get the same schedule with an attack of their own, and random search in place of AutoAttack. A threat
with a grid gets every point of it.

Every threshold is a ratio of margins, so that nothing depends on the scale of a model's logits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from arobust.attacks.annealed import AnnealedPgd
from arobust.attacks.apgd import apgd
from arobust.attacks.base import Attack
from arobust.attacks.dead_zones import Waking
from arobust.attacks.gradient_check import gradient_check
from arobust.attacks.nearest import nearest
from arobust.attacks.parametric import GridSearch, ParametricPgd
from arobust.attacks.random_search import random_search
from arobust.attacks.sparse import SparsePgd
from arobust.attacks.threats import CONVEX_BALLS, L0, L1, L2, Linf, ParametricThreat, Threat
from arobust.evaluation import masking
from arobust.evaluation.engine.progress import SKIP, Progress
from arobust.evaluation.engine.stages import MOST_TARGETS, Clean, Column, Stage, TargetRule, likeliest, untargeted
from arobust.evaluation.suites import autoattack

REVISION = 4

PROBED_EXAMPLES = 32
PROBE_QUERIES = 100
SEARCH_QUERIES = 5000
FIRST_POSES = 24  # of a grid. They have a stage of their own, since the driver looks at a long trial only now and then.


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
# The other threats have many more local optima, so they need longer runs and a wider idea of a close call.
_SPARSE = _Budget(3, short=_Effort(10, MOST_TARGETS, 2.0), medium=_Effort(30, 4, 0.8), full=_Effort(100, 2, 0.25))


def columns(threat: Threat, classes: int) -> list[Column]:
    """Returns the column `fast_<threat>`."""
    has_grid = isinstance(threat, ParametricThreat) and threat.grid is not None
    return [Column("fast", threat, _grid_stages(threat) if has_grid else stages(threat), "Fast", "standard")]


def _grid_stages(threat: Any) -> tuple[Stage, ...]:
    parts = [part for part in np.split(np.arange(len(threat.grid)), [FIRST_POSES]) if len(part)]
    return tuple(
        Stage(f"grid points {part[0] + 1} to {part[-1] + 1}", GridSearch(threat, len(part) - 1, int(part[0])))
        for part in parts
    )


def _gradient_attack(threat: Threat, steps: int) -> Attack:
    if isinstance(threat, Linf | L2):
        return apgd(threat, steps, relative=False)
    return (AnnealedPgd if isinstance(threat, L1) else SparsePgd if isinstance(threat, L0) else ParametricPgd)(
        threat, steps
    )


def stages(threat: Threat) -> tuple[Stage, ...]:
    """Returns the stages for a threat that has no grid."""

    def stage(name: str, steps: int, targets: TargetRule | None = None, more: str = "") -> Stage:
        title = f"{'targeted ' * bool(targets)}{'APGD' if is_dense else 'PGD'}, {steps} step{'s' * (steps > 1)}{more}"
        return Stage(name, _gradient_attack(threat, steps), targets or untargeted(), title)

    def waking(name: str, steps: int, targets: TargetRule, chosen: Callable[[Progress], np.ndarray]) -> Stage:
        return only_where(chosen, Stage(name, Waking(threat, steps), targets, f"PGD past dead zones, {steps} steps"))

    def if_targeted(clean: Clean, progress: Progress) -> np.ndarray:
        return np.where(clean.is_targeted, _nearest_targets(1, reach=medium.reach)(clean, progress), SKIP)

    is_dense, is_convex = isinstance(threat, Linf | L2), threat.name in CONVEX_BALLS
    first_steps, short, medium, full = _DENSE if is_dense else _SPARSE
    near = _nearest_targets(medium.targets, reach=medium.reach, always_one=True)
    close = _nearest_targets(full.targets, reach=full.reach)
    climbs = (
        stage("first try", first_steps),
        stage("survey", 10),
        stage("glance", first_steps, likeliest(MOST_TARGETS)),
        stage("screen", short.steps, _nearest_targets(short.targets, reach=short.reach)),
        stage("pursue", medium.steps, near),
        stage("finish", full.steps, close),
        stage("restart", full.steps, _nearest_targets(1, reach=full.reach / 3, restarts=3), ", 3 restarts"),
    )
    search = "Square" if is_convex else "random search"
    probe = random_search(threat, PROBE_QUERIES), _sample_of_trusted, f"{search}, {PROBE_QUERIES} queries"
    if not is_convex:
        whole = Stage(search, random_search(threat, SEARCH_QUERIES), title=f"{search}, {SEARCH_QUERIES:,} queries")
        return *climbs, Stage(masking.PROBE, *probe), only_where(masking.distrusted, whole)
    return (
        *climbs,
        Stage(masking.CHECK, gradient_check(threat), _nearest_targets(1, reach=0, always_one=True)),
        Stage(masking.PROBE, *probe),
        waking(masking.WAKE, 20, near, masking.partly_blind),
        waking("wake close calls", full.steps, close, masking.partly_blind),
        waking("wake all", full.steps, likeliest(MOST_TARGETS), masking.woken),
        *(only_where(masking.distrusted, each) for each in autoattack.stages(threat)),
        # A required class must pass several others at once, between which the attacks above zigzag.
        Stage("pass all", nearest(threat, full.steps), if_targeted, f"PGD on the mean gradient, {full.steps} steps"),
    )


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
    return sample_of(clean, progress.unbroken & ~masking.masked_examples(progress))


def sample_of(clean: Clean, among: np.ndarray) -> np.ndarray:
    """Gives an untargeted trial to a few of these examples, from all over the test set, which is often sorted."""
    places = np.flatnonzero(among)
    chosen = places[np.linspace(0, len(places) - 1, min(len(places), PROBED_EXAMPLES)).round().astype(int)]
    return np.where(np.isin(np.arange(len(clean.labels)), chosen), clean.labels, SKIP)[None]


def only_where(chosen: Callable[[Progress], np.ndarray], stage: Stage) -> Stage:
    """Returns the same stage, under the same name and so with the same randomness, for the `chosen` images only."""

    def choose_targets(clean: Clean, progress: Progress) -> np.ndarray:
        return np.where(chosen(progress), stage.choose_targets(clean, progress), SKIP)

    return stage._replace(choose_targets=choose_targets)
