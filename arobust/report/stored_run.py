"""Reads all that a report shows of one run, so that a damaged file is noticed before anything is drawn."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from arobust.analysis import training_alarms
from arobust.attacks.threats import norm_title
from arobust.config import derived, keys, paper
from arobust.errors import DamagedError
from arobust.models import zoo
from arobust.models.baselines import Baseline
from arobust.runs import checkpoint_choice
from arobust.runs.analysis import Analysis
from arobust.runs.directory import RunDirectory
from arobust.runs.evaluation_folder import EvaluationFolder, Verdicts
from arobust.runs.provenance import OWN_MODEL, Training
from arobust.runs.results import Results, strongest


class StoredEvaluation(NamedTuple):
    """One finished evaluation of a run."""

    folder: EvaluationFolder
    results: Results
    verdicts: Verdicts

    @property
    def robust(self) -> np.ndarray:
        """By example, whether it is correct when clean and withstood every attack."""
        return np.logical_and.reduce(list(self.verdicts.correct.values()))

    def survivors(self, norm: str) -> np.ndarray:
        """Returns, by example, whether it withstood every attack in this norm."""
        names = [name for name, info in self.results.columns.items() if info.norm == norm]
        return np.logical_and.reduce([self.verdicts.correct[name] for name in names])


@dataclasses.dataclass(frozen=True, eq=False)
class StoredRun:
    """A run, as read from its directory."""

    name: str
    training: Training | None  # None if the run holds only evaluations from `arobust.evaluate`
    metrics: list[dict[str, float]]
    analysis: Analysis | None
    evaluations: list[StoredEvaluation]  # the finished ones that could be read, with the strongest for the config first
    damage: list[str]  # a sentence for each file or evaluation that the report leaves out

    @property
    def model_name(self) -> str:
        return self.training.settings.model.name if self.training else OWN_MODEL

    @property
    def parameters(self) -> int:
        if self.training:
            return self.training.metadata.parameters
        return max((each.results.parameters for each in self.evaluations), default=0)

    @property
    def total_steps(self) -> int:
        return self.training.metadata.total_steps if self.training else 0

    @property
    def monitor_radii(self) -> dict[str, float]:
        """The radius of each norm in which PGD measured the accuracies by epoch."""
        if not self.training:
            return {}
        return self.training.metadata.training_radii or self.training.settings.attack.radii

    @property
    def class_names(self) -> list[str]:
        """The name of each class, or its number if the run has no names."""
        if self.training:
            return self.training.metadata.class_names
        return list(map(str, range(1 + max(each.verdicts.labels.max() for each in self.evaluations))))

    @property
    def family(self) -> str:
        return paper.family(self.model_name)

    @functools.cached_property
    def training_values(self) -> dict[str, Any]:
        return keys.training_values(self.training.settings) if self.training else {}

    @functools.cached_property
    def single_values(self) -> dict[str, Any]:
        """The training values with each option as a key of its own. A zoo network's defaults are filled in."""
        known = zoo.MODELS[self.model_name].options if self.model_name in zoo.MODELS else {}
        found = {f"model.options.{key}": option.default for key, option in known.items()}
        found |= keys.with_options(self.training.settings) if self.training else {}
        return {key: value for key, value in found.items() if key in self.training_values or key not in keys.KEYS}

    @functools.cached_property
    def counterpart(self) -> paper.Counterpart:
        return paper.counterpart(self.training.settings) if self.training else paper.Counterpart()

    def baseline(self, results: Results) -> Baseline | None:
        """Returns the entry of RobustBench whose published figures belong beside these results, if there is one."""
        found = derived.evaluated_baseline(self.training.settings) if self.training else None
        return found if found and found.dataset == results.dataset else None

    @functools.cached_property
    def best_step(self) -> int | None:
        return checkpoint_choice.best_step(self.metrics, self.total_steps)

    def checkpoint(self, results: Results) -> str:
        """Says in words which weights were evaluated, or nothing if they are the last and there is no best."""
        return checkpoint_choice.describe(self.metrics, results.step, self.total_steps)

    def warnings(self, results: Results) -> list[str]:
        """Returns the reasons to doubt an evaluation: the alarms of training, its own warnings, and a lower figure."""
        alarms = training_alarms.at_step(self.metrics, results.step, self.training.settings) if self.training else {}
        return [*alarms.values(), *results.all_warnings, *self._lower_figures(results)]

    def _lower_figures(self, results: Results) -> Iterator[str]:
        """Names each norm in which another evaluation of these weights leaves fewer images, at no larger radius."""
        alike = [each for each in self.evaluations if each.results.is_of_same_subject(results)]
        for own in (each for each in alike if each.results.evaluation == results.evaluation):
            for norm, eps in results.eps.items():
                others = (each for each in alike if each.results.eps.get(norm, math.inf) <= eps)
                found = [(each.survivors(norm).mean(), each.results.suite) for each in others]
                distances = (each.verdicts.distances[norm] for each in alike if norm in each.verdicts.distances)
                least, suite = min(
                    [*found, *(((each > eps).mean(), "distance") for each in distances)], key=itemgetter(0)
                )
                if least < own.survivors(norm).mean():
                    yield f"The suite {suite} leaves only {least:.1%} of the same images in {norm_title(norm)}."


def read_run(run: RunDirectory, name: str) -> StoredRun:
    """Reads a run. It raises a UserError only if the config or run.json cannot be read, or a format is too new."""
    training, analysis, main = run.read_training(), run.read_analysis(), run.evaluations.read_main()
    evaluations, damage = [], []
    for folder in run.evaluations.finished():
        try:
            results = folder.read_results()
            if results.invalid:
                damage.append(
                    f"The figures of {results.evaluation} are not shown, since {results.invalid}. Evaluate it again."
                )
            else:
                evaluations.append(StoredEvaluation(folder, results, folder.read_verdicts(results)))
        except DamagedError as error:
            damage.append(f"{error} That evaluation is left out; `arobust eval` does it again.")
    if analysis is None and run.analysis.exists():
        damage.append(f"{run.analysis} is damaged, so those weights are not shown; `arobust analyze` rebuilds it.")
    every = [each.results for each in evaluations]
    first = [strongest(every, each) for each in every if main and each.evaluation == main.evaluation]
    evaluations.sort(
        key=lambda each: (
            each.results not in first,
            bool(each.results.test_set),
            strongest(every, each.results) is not each.results,
        )
    )
    return StoredRun(name, training, run.read_metrics(), analysis, evaluations, damage)
