"""The main command, which has no name: trains a run, evaluates it, analyses its weights and writes its report."""

from collections.abc import Mapping

from arobust.commands import evaluate, train
from arobust.workflows.evaluation import train_and_evaluate


def main(config: str, workdir: str | None, overrides: Mapping[str, str], dry_run: bool) -> None:
    settings, workdir = train.resolve(config, workdir, overrides)
    if dry_run:
        train.print_config(settings)
    else:
        evaluate.show(*train_and_evaluate(settings, workdir))
