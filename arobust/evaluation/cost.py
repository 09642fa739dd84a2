"""Predicts how long a suite takes, from the time of a few rounds and the trials that its stages would run."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arobust.attacks.apgd import apgd
from arobust.attacks.base import Attack
from arobust.attacks.square import square
from arobust.attacks.threats import Linf
from arobust.evaluation.engine.driver import Driver
from arobust.evaluation.engine.progress import SKIP, Progress
from arobust.evaluation.engine.stages import MOST_TARGETS, Clean, Column, Stage

_TIMED_SECONDS, _TIMED_STEPS = 1.5, 48
_SIMULATED_IMAGES = 1000


class Rates(NamedTuple):
    """Holds the measured seconds of one network's evaluation."""

    gradient: float  # for one image's pass forwards and backwards, with the attack's own work
    forward: float  # likewise, without a gradient
    compiling: float  # for one attack's programs

    def of_trial(self, attack: Attack) -> float:
        """Returns the seconds of a trial that runs to its end."""
        return attack.rounds * sum(self.gradient if has_gradient else self.forward for has_gradient in attack.queries)


def measure(driver: Driver) -> Rates:
    """Compiles and times rounds of an attack with gradients and of one without."""
    threat = Linf(8 / 255)
    gradient, compiling = _time(driver, apgd(threat, _TIMED_STEPS))
    return Rates(gradient, _time(driver, square(threat, _TIMED_STEPS))[0], compiling)


def _time(driver: Driver, attack: Attack) -> tuple[float, float]:
    """Returns the seconds of one image's query, and those of compiling."""
    targets, begun = np.tile(driver.labels, (max(20 * driver.batch_size // len(driver.labels), 2), 1)), time.monotonic()
    marks, finished = list[tuple[float, float]](), 0
    for ended, in_slots in driver.run(Stage("timing", attack, goal="all_steps"), targets, targets != SKIP):
        finished += len(ended)
        marks.append((time.monotonic(), (finished + in_slots) * attack.rounds * len(attack.queries)))
        if len(marks) > 2 and marks[-1][0] - marks[0][0] > _TIMED_SECONDS:
            break
    (start, first), (end, last) = marks[0], marks[-1]
    seconds = (end - start) / (last - first)
    return seconds, max(start - begun - first * seconds, 0)


def seconds_range(columns: Sequence[Column], rates: Rates, examples: int, classes: int) -> tuple[float, float]:
    """Returns the seconds that the columns take if every image breaks at once, and if every image survives them."""
    least = most = examples * rates.forward
    for column in columns:
        first, trials = column.stages[0], _trials_of_a_survivor(column, classes)
        least += examples * rates.of_trial(first.attack) / first.attack.rounds
        most += examples * sum(count * rates.of_trial(stage.attack) for stage, count in trials)
    return least, most


def compiling_range(columns: Sequence[Column], rates: Rates, classes: int) -> tuple[float, float]:
    """Returns the seconds of compiling in the same two cases."""
    stages = (stage for column in columns for stage, count in _trials_of_a_survivor(column, classes) if count)
    programs = {(type(stage.attack), stage.attack.threat.name, stage.goal) for stage in stages}
    return rates.compiling * len({column.threat.name for column in columns}), rates.compiling * len(programs)


def _trials_of_a_survivor(column: Column, classes: int) -> list[tuple[Stage, float]]:
    """Returns how many trials each stage gives an image that survives, on average.

    Stages choose their trials by what earlier ones found. So they are asked about made-up images with sound gradients,
    whose margins the attacks close by anything from a fifth to nearly all.
    """
    count, ranks = _SIMULATED_IMAGES, np.arange(min(classes - 1, MOST_TARGETS))[:, None]
    margins = np.tile(-1 - ranks / 2, (1, count))
    clean = Clean(np.zeros(count, int), np.ones(count, bool), np.tile(ranks + 1, (1, count)), margins)
    reached = margins + np.linspace(0.2, 0.99, count)
    progress, found = Progress.open(clean.correct, (1, 1, 1)), []
    progress.gradient_errors[:] = 0
    for stage in column.stages:
        targets = stage.choose_targets(clean, progress)
        progress.begin(stage.name, targets, clean.correct)
        record, is_run = progress.stages[stage.name], targets != SKIP
        at_target = np.take_along_axis(
            reached if any(stage.attack.queries) else margins, np.maximum(targets - 1, 0), axis=0
        )
        record.best_loss[is_run] = record.best_margin[is_run] = at_target[is_run]
        record.distance[is_run] = -at_target[is_run] if stage.goal == "smallest" else np.inf
        found.append((stage, is_run.sum() / count))
    return found
