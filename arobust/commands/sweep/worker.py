"""Does one run of a sweep in a new process."""

from pathlib import Path

from arobust.commands.sweep import completion
from arobust.config import parsing
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runtime import processes


def run_in_new_process(workdir: Path, settings: Settings) -> str | None:
    """Trains and evaluates one run, and waits for it. Returns why it failed, or None if it did not."""
    try:
        processes.call(work, str(workdir), parsing.to_text(settings))
    except UserError as error:
        return str(error)
    return None


def work(workdir: str, settings_text: str) -> None:
    from arobust.workflows.evaluation import train_and_evaluate  # The sweep's own process need not wait for this.

    settings = parsing.from_text(settings_text)
    run, results = train_and_evaluate(settings, workdir)
    completion.write(run, settings, results)
