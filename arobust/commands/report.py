"""The `report` command: compares runs, and prints their rankings."""

from collections.abc import Sequence
from pathlib import Path

from arobust.errors import UserError
from arobust.report.render import terminal
from arobust.workflows import reporting


def main(subjects: list[str], workdir: str | None, output: str | None, pictures: bool) -> None:
    if not (folders := [*subjects, *filter(None, [workdir])]):
        raise UserError(
            "`arobust report` needs run directories, or folders that hold them, as in `arobust report runs`."
        )
    compare_and_show(folders, output, pictures=pictures)


def compare_and_show(folders: Sequence[str | Path], output: str | Path | None, *, pictures: bool = False) -> None:
    """Writes the report, and prints its rankings."""
    page, comparisons = reporting.compare_runs(folders, output, pictures=pictures)
    for table in comparisons:
        terminal.print_comparison(table)
    print(f"\nReport: {page}, with Markdown, LaTeX and CSV tables beside it")
