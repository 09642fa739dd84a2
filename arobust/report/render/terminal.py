"""Prints results as tables on standard output."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from arobust.report import captions, tables
from arobust.report.comparison import Comparison, compare
from arobust.report.stored_run import StoredRun
from arobust.runs.analysis import Analysis
from arobust.runs.results import Results


def print_results(run: StoredRun, results: Results) -> None:
    """Prints the accuracies of one of a run's evaluations."""
    rows = [
        (line.title, line.radius, f"{line.bound}{line.accuracy:.1%}", f"{100 * line.low:.1f} to {100 * line.high:.1f}")
        for line in captions.accuracy_lines(results)
    ]
    about = "; ".join(filter(None, [captions.method_key(run.training) or "not trained here", run.checkpoint(results)]))
    images = captions.count_images(results.examples, results.test_examples)
    title = f"{results.model} ({about}) on {images} of {captions.name_test_set(results)}"
    notes = [captions.describe_corruptions(results.corruptions)] if results.corruptions else []
    notes += captions.strength_notes(results)
    for evaluation in (each for each in run.evaluations if each.results.evaluation == results.evaluation):
        notes += captions.findings(run, evaluation)
    notes += [f"Warning: {warning}" for warning in (*run.warnings(results), *results.data_notes)]
    _print(title, ("Attack", "Radius", "Accuracy", "95% interval"), rows, notes)
    for table in compare([run]):
        if any(row.members[0].results.evaluation == results.evaluation for row in table.rows):
            _print_earlier(table)


def _print_earlier(comparison: Comparison) -> None:
    table = tables.earlier_checkpoints(comparison)
    shown = [0, 1, 2, -1][: 3 + comparison.is_ranked]
    headings = ("Run", "Epoch", "Clean, %", "Worst case, %")[: len(shown)]
    if table.rows:
        _print(table.title, headings, ([row[each].text for each in shown] for row in table.rows), table.notes)


def print_analysis(analysis: Analysis) -> None:
    rows = [captions.measures(captions.KINDS.get(kind, "All"), summary) for kind, summary in analysis.summary.items()]
    notes = [captions.describe_theorem(analysis.theorem1)] if analysis.theorem1 else []
    _print("Sparsity (higher is sparser), and norms", ("Kind", *captions.MEASURES), rows, notes)


def print_comparison(comparison: Comparison) -> None:
    shown = 4 if comparison.is_ranked else 3
    rows = [
        (line[0].text, row.label, line[-len(comparison.shown_columns)].text, line[-1].text)[:shown]
        for row, line in zip(comparison.rows, tables.ranking(comparison).rows, strict=True)
    ]
    notes = [tables.finding(comparison), *captions.strength_notes(comparison.first_results) * comparison.is_ranked]
    notes += [f"Warning: {warning}" for warning in (*tables.warnings(comparison), *tables.data_notes(comparison))]
    _print(comparison.title, ("Rank", "Run", "Clean, %", "Worst case, %")[:shown], rows, notes, text_columns=2)
    _print_earlier(comparison)


def print_table(table: tables.Table, warnings: Iterable[str]) -> None:
    rows = [[cell.text for cell in row] for row in table.rows]
    notes = [f"Warning: {warning}" for warning in warnings]
    _print(table.title, [cell.text for cell in table.headers], rows, notes, table.text_columns)


def _print(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], notes: list[str], text_columns: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for place, heading in enumerate(headings):
        table.add_column(heading, justify="left" if place < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = max(console.width, 24 + 8 * len(headings))  # or many columns would fold names to a few letters
    console.print(f"\n{title}", soft_wrap=True)
    console.print(table)
    for note in notes:
        console.print(note, soft_wrap=True)
