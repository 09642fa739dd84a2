"""Results as tables for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from arobust.report import captions, tables
from arobust.report.comparison import Comparison


def print_results(results: dict[str, Any]) -> None:
    rows = [
        (row.title, row.radius, f"{row.accuracy:.1%}", f"{100 * row.low:.1f} to {100 * row.high:.1f}")
        for row in captions.accuracy_lines(results)
    ]
    title = "{model} ({method}) on {examples} test images of {dataset}".format(**results)
    notes = [captions.describe_corruptions(results["corruptions"])] if "corruptions" in results else []
    notes += [f"Warning: {warning}" for warning in (*results["warnings"], *results["data_notes"])]
    _print(title, ("Attack", "Radius", "Accuracy", "95% interval"), rows, notes)


def print_analysis(analysis: dict[str, Any]) -> None:
    rows = [
        captions.measures(captions.KINDS.get(kind, "All"), summary) for kind, summary in analysis["summary"].items()
    ]
    notes = [captions.describe_theorem(analysis["theorem1"])] if "theorem1" in analysis else []
    _print("Sparsity (higher is sparser), and norms", ("Kind", *captions.MEASURES), rows, notes)


def print_comparison(comparison: Comparison) -> None:
    rows = [
        (line[0].text, row.label, line[-len(comparison.columns)].text, line[-1].text)
        for row, line in zip(comparison.rows, tables.ranking(comparison).rows, strict=True)
    ]
    notes = [tables.finding(comparison), *(f"Warning: {warning}" for warning in tables.warnings(comparison))]
    _print(tables.title(comparison), ("Rank", "Run", "Clean, %", "Worst case, %"), rows, notes, text_columns=2)


def _print(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], notes: list[str], text_columns: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for place, heading in enumerate(headings):
        table.add_column(heading, justify="left" if place < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"\n{title}", soft_wrap=True)
    console.print(table)
    for note in notes:
        console.print(note, soft_wrap=True)
