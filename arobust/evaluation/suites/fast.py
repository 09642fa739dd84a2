"""The `fast` suite aims at AutoAttack's verdicts, and spends its passes only where they pay.

Nearly all that AutoAttack breaks falls to targeted APGD, and a few steps already show which target is nearest and
whether it is in reach (as in Gao et al., "Fast and Reliable Evaluation of Adversarial Robustness with Minimum-Margin
Attack", 2022). So every target gets a few steps, the nearest get more, and only close calls get the full budget.

Those savings rely on the gradient. So each survivor's gradient is then checked, and the images on which it cannot be
trusted (see `masking.py`) get the whole of AutoAttack, with the very trials that the suite `autoattack` would run.

Every threshold is a ratio of margins, so that nothing depends on the scale of a model's logits.
"""

from typing import NamedTuple

import numpy as np

from arobust.attacks.apgd import apgd
from arobust.attacks.gradient_check import gradient_check
from arobust.attacks.square import square
from arobust.attacks.threats import ThreatModel, require_norm
from arobust.evaluation import masking
from arobust.evaluation.engine.ledger import SKIP, Ledger
from arobust.evaluation.engine.stages import MOST_TARGETS, Clean, Column, Stage, TargetRule, likeliest, untargeted
from arobust.evaluation.suites import autoattack

REVISION = 2

PROBED_EXAMPLES = 32
PROBE_QUERIES = 100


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
        stage("survey", survey, untargeted()),
        stage("screen", screen, likeliest(MOST_TARGETS)),
        stage("pursue", pursue, _nearest_targets(3, reach=4 * reach, always_one=True)),
        stage("finish", 100, _nearest_targets(2, reach=reach)),
        stage("restart", 100, _nearest_targets(1, reach=reach / 3, restarts=3)),
        Stage(masking.CHECK, gradient_check(threat), _nearest_targets(1, reach=0, always_one=True)),
        Stage(masking.PROBE, square(threat, PROBE_QUERIES), _sample_of_trusted),
        *map(_only_where_distrusted, autoattack.stages(threat)),
    )
    return [Column("fast", threat, stages)]


def _best_leads(clean: Clean, ledger: Ledger) -> np.ndarray:
    """Returns, by (rank, example), the greatest lead over the label that any trial for that rival has reached."""
    leads = clean.leads
    for record in ledger.stages.values():
        for targets, losses in zip(record.targets, record.best_loss, strict=True):
            leads = np.fmax(leads, np.where(targets == clean.rivals, losses, np.nan))
    return leads


def _nearest_targets(count: int, *, reach: float, restarts: int = 1, always_one: bool = False) -> TargetRule:
    """Returns the rule that aims `restarts` trials at each of the `count` rivals that are nearest to winning.

    A rival is skipped if its logit still trails the label's by over `reach` times what the attacks have gained for
    it. With `always_one`, the nearest of all is never skipped.
    """

    def choose_targets(clean: Clean, ledger: Ledger) -> np.ndarray:
        leads = _best_leads(clean, ledger)
        close = -leads <= reach * (leads - clean.leads)
        order = np.argsort(-leads, axis=0, kind="stable")
        close = np.take_along_axis(close, order, axis=0)
        close[0] |= always_one
        targets = np.where(close, np.take_along_axis(clean.rivals, order, axis=0), SKIP)
        return np.tile(targets[:count], (restarts, 1))

    return choose_targets


def _sample_of_trusted(clean: Clean, ledger: Ledger) -> np.ndarray:
    """Chooses survivors that passed the check, evenly from all over the test set, which is often sorted by class."""
    trusted = np.flatnonzero(ledger.unbroken & ~masking.suspects(ledger))
    chosen = trusted[np.linspace(0, len(trusted) - 1, min(len(trusted), PROBED_EXAMPLES)).round().astype(int)]
    return np.where(np.isin(np.arange(len(clean.labels)), chosen), clean.labels, SKIP)[None]


def _only_where_distrusted(stage: Stage) -> Stage:
    """Returns the same stage, under the same name and so with the same randomness, for distrusted images only."""

    def choose_targets(clean: Clean, ledger: Ledger) -> np.ndarray:
        return np.where(masking.distrusted(ledger), stage.choose_targets(clean, ledger), SKIP)

    return stage._replace(choose_targets=choose_targets)
