"""The `fast` suite: AutoAttack's strength, with the passes spent only where they pay.

Nearly all that AutoAttack breaks falls to targeted APGD, and a few steps already show which target is nearest and
whether it is in reach (as in Gao et al., "Fast and Reliable Evaluation of Adversarial Robustness with Minimum-Margin
Attack", 2022). So every target gets a few steps, the nearest get more, and only close calls get the full budget.
Square runs briefly as a check on the gradients, and in full only where they fail it.

Every threshold is a ratio of margins, so that nothing depends on the scale of a model's logits.
"""

from typing import NamedTuple

import numpy as np

from arobust.attacks.apgd import apgd
from arobust.attacks.square import square
from arobust.attacks.threats import ThreatModel, require_norm
from arobust.evaluation.engine.ledger import SKIP, Ledger
from arobust.evaluation.engine.stages import MOST_TARGETS, Clean, Column, Stage, TargetRule, likeliest, untargeted

REVISION = 1

PROBE = "square probe"
PROBED_EXAMPLES = 32
PROBE_QUERIES = 100
# Gradients are distrusted if random search gets closer than they did on more than this share of the probed examples.
MOST_UPSETS = 0.1


class _Budget(NamedTuple):
    survey_steps: int
    screen_steps: int
    pursue_steps: int
    reach: float  # a target is a close call if it lacks at most this share of the lead that it has gained


_BUDGETS = {
    "linf": _Budget(10, 4, 20, reach=0.15),
    "l2": _Budget(10, 4, 20, reach=0.15),
    # L1 has many more local optima, so it needs longer runs and a wider idea of a close call.
    "l1": _Budget(20, 10, 50, reach=0.5),
}


def columns(threat: ThreatModel, classes: int) -> list[Column]:
    """Returns the column `fast_<norm>`."""

    def stage(name: str, steps: int, choose_targets: TargetRule) -> Stage:
        return Stage(name, apgd(threat, steps, relative=False), choose_targets)

    require_norm(threat, _BUDGETS, "The suite 'fast'")
    survey, screen, pursue, reach = _BUDGETS[threat.name]
    stages = (
        stage("sweep", survey, untargeted()),
        stage("screen", screen, likeliest(MOST_TARGETS)),
        stage("pursue", pursue, _nearest_targets(3, reach=4 * reach)),
        stage("finish", 100, _nearest_targets(2, reach=reach)),
        stage("restart", 100, _nearest_targets(1, reach=reach / 3, restarts=3)),
        Stage(PROBE, square(threat, PROBE_QUERIES), _probed),
        Stage("square", square(threat, 5000), _distrusted),
    )
    return [Column("fast", threat, stages)]


def _best_leads(clean: Clean, ledger: Ledger) -> np.ndarray:
    """For each (rank, example), the greatest lead over the label that a trial for that target has reached."""
    leads = clean.leads
    for record in ledger.stages.values():
        for targets, losses in zip(record.targets, record.best_loss, strict=True):
            leads = np.fmax(leads, np.where(targets == clean.rivals, losses, np.nan))
    return leads


def _nearest_targets(count: int, *, reach: float, restarts: int = 1) -> TargetRule:
    """The targets nearest to winning, if what they lack is at most `reach` times what the attacks have gained.

    The nearest of all is always pursued once, whatever it lacks.
    """

    def choose_targets(clean: Clean, ledger: Ledger) -> np.ndarray:
        leads = _best_leads(clean, ledger)
        close = -leads <= reach * (leads - clean.leads)
        order = np.argsort(-leads, axis=0, kind="stable")
        close = np.take_along_axis(close, order, axis=0)
        close[0] |= "pursue" not in ledger.stages
        targets = np.where(close, np.take_along_axis(clean.rivals, order, axis=0), SKIP)
        return np.tile(targets[:count], (restarts, 1))

    return choose_targets


def _probed(clean: Clean, ledger: Ledger) -> np.ndarray:
    chosen = ledger.unbroken & (ledger.unbroken.cumsum() <= PROBED_EXAMPLES)
    return np.where(chosen, clean.labels, SKIP)[None]


def _distrusted(clean: Clean, ledger: Ledger) -> np.ndarray:
    """Every example if the probe beat the gradients, and otherwise those whose own gradient was zero or not finite."""
    suspect = ledger.symptoms["zero_gradient"] | ledger.symptoms["nonfinite_gradient"]
    everything = count_upsets(ledger) > 0 or ledger.stages[PROBE].broken.any()
    return np.where(suspect | everything, clean.labels, SKIP)[None]


def count_upsets(ledger: Ledger) -> int:
    """On how many examples the probe came clearly closer than any gradient attack, or 0 if on too few to matter."""
    if PROBE not in ledger.stages:
        return 0
    by_search = ledger.stages[PROBE].best_margin[0]
    margins = [record.best_margin for name, record in ledger.stages.items() if not name.startswith("square")]
    by_gradient = np.fmax.reduce(np.concatenate(margins))
    upsets = int((by_search > 0.99 * by_gradient).sum())  # both are negative while an example stands
    return upsets if upsets > MOST_UPSETS * (~np.isnan(by_search)).sum() else 0
