"""Says which step "best" or "last" stands for. The best one follows from the training log alone."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from arobust.errors import UserError
from arobust.runs import checkpoint_files
from arobust.runs.directory import RunDirectory

BEST, LAST, ALL = "best", "last", "all"
Log = Iterable[Mapping[str, float]]


def best_step(log: Log, up_to: int) -> int | None:
    """Returns the earliest step of highest validation accuracy, or None if none was measured up to this step.

    The accuracy is the robust one, or the clean one if training has no attack.
    """
    scores = {
        int(record["step"]): record.get("validation_robust_accuracy", record["validation_clean_accuracy"])
        for record in log
        if "validation_clean_accuracy" in record and record["step"] <= up_to
    }
    return max(scores, key=lambda step: (scores[step], -step), default=None)


def describe(log: Log, step: int, total_steps: int) -> str:
    """Names a checkpoint, as in "best checkpoint, step 63 of 420". The last of a run without a best gets no name."""
    best = best_step(log, total_steps)
    if best is None and step == total_steps:
        return ""
    names = " and ".join([BEST] * (step == best) + [LAST] * (step == total_steps))
    return f"{names} checkpoint, " * bool(names) + f"step {step:,} of {total_steps:,}"


def find_step(run: RunDirectory, choice: str | None) -> int:
    """Returns the kept step that `choice` names. The last, which is the default, is the one that ends the training."""
    saved, word = checkpoint_files.saved_steps(run.checkpoints), (choice or LAST).strip().lower()
    if not saved:
        raise UserError(f"{run} has no checkpoint yet. Train it first, with the command that started it.")
    if word == LAST:
        if saved[-1] < (total := run.read_metadata().total_steps):
            raise UserError(
                f"{run} is unfinished, at step {saved[-1]:,} of {total:,}, so it has no final weights.\n"
                f"Finish it with the command that started it. {how_to_name(run, saved[-1])}"
            )
        return saved[-1]
    step = best_step(run.read_metrics(), saved[-1]) if word == BEST else int(word) if word.isdecimal() else -1
    if step is None:
        raise UserError(
            f"{run} has no best checkpoint, since it has measured no validation accuracy.\n"
            "Use the last one, or train in a new --workdir with data.validation_examples, such as 1000."
        )
    if step not in saved:
        raise UserError(
            f"{run} has no checkpoint {choice!r}. Choose best, last, or one of the kept steps: "
            f"{', '.join(map(str, saved))}.\nA run keeps more of them with a higher train.keep_checkpoints."
        )
    return step


def find_steps(run: RunDirectory, choice: str) -> list[int]:
    """Returns the kept steps that an `eval.checkpoint` names, the newest first."""
    saved = checkpoint_files.saved_steps(run.checkpoints)
    return saved[::-1] if choice == ALL and saved else [find_step(run, choice)]


def headline_step(run: RunDirectory, choice: str) -> int | None:
    """Returns the step that stands for a run with this `eval.checkpoint`. Of "all", that is the last."""
    total = run.read_metadata().total_steps
    return best_step(run.read_metrics(), total) if choice == BEST else int(choice) if choice.isdecimal() else total


def how_to_name(run: RunDirectory, step: int) -> str:
    return f"For the weights of step {step}, pass --checkpoint={step}, or as a source of weights write {run}:{step}."


def is_last(run: RunDirectory, step: int) -> bool:
    """Returns whether the run has no later checkpoint. Only the last weights stand for the run as a whole."""
    return step >= max(checkpoint_files.saved_steps(run.checkpoints), default=0)


def split_source(source: str) -> tuple[str, str | None]:
    """Splits "run:best", "run:last", "run:1200" or "run/checkpoints/1200" into the run and the choice, if any."""
    if (found := re.fullmatch(r"(.+)[/\\]checkpoints[/\\](\d+)[/\\]?", source)) and (
        not Path(source).expanduser().exists() or RunDirectory(Path(found[1]).expanduser()).looks_like_a_run()
    ):
        return found[1], found[2]
    if (found := re.fullmatch(rf"(.+):({BEST}|{LAST}|\d+)", source)) and not Path(source).expanduser().exists():
        return found[1], found[2]
    return source, None
