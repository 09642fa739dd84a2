"""One evaluation's figures, as rows for any medium and as a table for the terminal."""

from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}
ATTACKS = {"pgd": "PGD-20", "dense_pgd": "Dense PGD-20 (weak)", "autoattack": "AutoAttack", "fast": "Fast ensemble"}


class Row(NamedTuple):
    column: str
    title: str
    radius: str
    accuracy: float
    low: float
    high: float


def format_radius(norm: str, eps: float) -> str:
    """In 255ths only where that is exact, so that 8/255 and 0.031 never look alike."""
    levels = round(eps * 255, 1)
    in_levels = norm == "linf" and abs(eps * 255 - levels) < 1e-9 and eps != round(eps, 4)
    return f"{levels:g}/255" if in_levels else f"{eps:.10g}"


def rows(results: dict[str, Any]) -> list[Row]:
    found = []
    for column, accuracy in results["accuracy"].items():
        attack, _, norm = column.rpartition("_")
        if norm in NORMS:
            title, radius = (
                f"{ATTACKS.get(attack, attack)}, {NORMS[norm]}",
                format_radius(norm, results["eps"][norm]),
            )
        else:
            title, radius = column.replace("_", " ").capitalize(), ""
        found.append(Row(column, title, radius, accuracy, *results["intervals"][column]))
    return found


def print_results(results: dict[str, Any]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Attack")
    for heading in ("Radius", "Accuracy", "95% interval"):
        table.add_column(heading, justify="right")
    for row in rows(results):
        interval = f"{100 * row.low:.1f} to {100 * row.high:.1f}"
        style = "bold" if row.column == "worst_case" else None
        table.add_row(row.title, row.radius, f"{row.accuracy:.1%}", interval, style=style)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print("\n{model} ({method}) on {examples} test images of {dataset}".format(**results), soft_wrap=True)
    console.print(table)
    for warning in (*results["warnings"], *results["data_notes"]):
        console.print(f"Warning: {warning}", soft_wrap=True)
