"""The main command, which has no name: trains a run, evaluates it, analyses its weights and writes its report."""

import os
from collections.abc import Collection, Mapping

from arobust.commands import evaluate, train
from arobust.config.schema import Settings
from arobust.evaluation import stored_corruptions
from arobust.runs.directory import RunDirectory
from arobust.runs.records import Results
from arobust.runtime import hosts


def main(config: str, workdir: str | None, overrides: Mapping[str, str], dry_run: bool) -> None:
    settings, workdir = train.resolve(config, workdir, overrides)
    if dry_run:
        train.print_config(settings, overrides)
    else:
        evaluate.show(*train_and_evaluate(settings, workdir, overrides))


def train_and_evaluate(
    settings: Settings, workdir: str | os.PathLike[str], overridden: Collection[str]
) -> tuple[RunDirectory, Results]:
    """Trains and evaluates as far as is still needed, and returns the run and its results. Every host must call it."""
    with train.prepared(settings, workdir, overridden=overridden) as job:
        hosts.on_each(lambda: stored_corruptions.find(job.settings, job.test))  # Missing files show before training.
        with job.run.locked():
            train.fit(job)
            return job.run, evaluate.evaluate_and_report(job, train.make_plan(job).total_steps)
