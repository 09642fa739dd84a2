"""The `distance` suite finds each image's nearest adversarial image, and so the accuracy at every radius.

It begins with the very trials of `fast`, so its verdict at `eps` is never weaker. Then every likely class gets a few
steps, and the nearest ones more. An image that gradients leave without a witness, or on which they are in doubt, gets
one by bisection, which random search then brings nearer.
"""

import numpy as np

from arobust.attacks.base import Attack
from arobust.attacks.nearest import Bisection, ShrinkingSearch, nearest
from arobust.attacks.threats import BALLS, L0, L1, Threat, require_norm
from arobust.evaluation import masking
from arobust.evaluation.engine.progress import SKIP, Progress
from arobust.evaluation.engine.stages import MOST_TARGETS, Clean, Column, Stage, TargetRule, likeliest, untargeted
from arobust.evaluation.suites import fast

NAME = "distance"
REVISION = fast.REVISION + 1

# For each stage: its steps, and the most classes that get them, if they seem within this multiple of the nearest.
_STAGES = "rank", "approach", "close in"
_DENSE = (1, MOST_TARGETS, np.inf), (8, 3, 1.2), (40, 2, 1.02)
_BUDGETS: dict[type, tuple[tuple[int, int, float], ...]] = {
    L1: ((3, MOST_TARGETS, np.inf), (15, 3, 1.3), (80, 2, 1.07)),
    L0: ((4, MOST_TARGETS, np.inf), (20, 4, 1.5), (100, 2, 1.1)),
}
_BISECTION_QUERIES, _SEARCH_QUERIES = 80, 2000
_PROBE = "shrinking probe"


def columns(threat: Threat, classes: int) -> list[Column]:
    """Returns the column `distance_<norm>`."""

    def stage(name: str, attack: Attack, targets: TargetRule, title: str) -> Stage:
        return Stage(name, attack, targets, title, "smallest")

    require_norm(threat, BALLS, f"The suite {NAME!r}")
    stages = list(fast.stages(threat))
    for name, (steps, count, reach) in zip(_STAGES, _BUDGETS.get(type(threat), _DENSE), strict=True):
        targets = likeliest(count) if reach == np.inf else _nearest_targets(count, reach)
        stages.append(
            stage(name, nearest(threat, steps), targets, f"shrinking radius, {steps} step{'s' * (steps > 1)}")
        )
    bisection = stage("bisect", Bisection(threat, _BISECTION_QUERIES), untargeted(), "bisection")
    probe, search = (
        stage(name, ShrinkingSearch(threat, queries), targets, f"shrinking random search, {queries:,} queries")
        for name, queries, targets in ((_PROBE, fast.PROBE_QUERIES, _sample), ("shrink", _SEARCH_QUERIES, untargeted()))
    )
    stages += [probe, fast.only_where(_doubtful, bisection), fast.only_where(_doubtful_with_witness, search)]
    return [Column(NAME, threat, tuple(stages), "Distance", "standard")]


def _nearest_targets(count: int, reach: float) -> TargetRule:
    """Returns the rule that aims at the `count` classes that seem nearest, unless they are out of `reach`."""

    def choose_targets(clean: Clean, progress: Progress) -> np.ndarray:
        estimates = np.full(clean.target_classes.shape, np.inf)
        for record in (record for name, record in progress.stages.items() if name in _STAGES):
            for targets, losses in zip(record.targets, record.best_loss, strict=True):
                estimates = np.where(
                    targets == clean.target_classes, -losses, estimates
                )  # A longer trial knows better.
        order = np.argsort(estimates, axis=0, kind="stable")[:count]
        estimates = np.take_along_axis(estimates, order, axis=0)
        return np.where(
            estimates <= reach * estimates[0], np.take_along_axis(clean.target_classes, order, axis=0), SKIP
        )

    return choose_targets


def _sample(clean: Clean, progress: Progress) -> np.ndarray:
    """Chooses some images with a witness, unless `fast` has left enough standing to test the gradients on those."""
    is_tested = (progress.stages[masking.PROBE].targets != SKIP).sum() >= fast.PROBED_EXAMPLES / 2
    return fast.sample_of(clean, np.isfinite(progress.distances()) & ~is_tested)


def _doubtful(progress: Progress) -> np.ndarray:
    """Returns the examples that gradients left without a witness or misled on, or all if they failed on a sample."""
    beaten = masking.came_nearer(progress, _PROBE).any() | masking.misled(progress).any()
    flat = progress.diagnostics["zero_gradient"] | progress.diagnostics["nonfinite_gradient"]
    return np.isinf(progress.distances(before=_PROBE)) | flat | masking.distrusted(progress) | beaten


def _doubtful_with_witness(progress: Progress) -> np.ndarray:
    return _doubtful(progress) & np.isfinite(progress.distances())
