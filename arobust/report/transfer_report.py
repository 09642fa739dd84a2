"""Turns the verdicts of `transfer` into a table, lines of CSV and warnings."""

from typing import Any

import numpy as np

from arobust.attacks.threats import format_radius
from arobust.report import captions, statistics
from arobust.report.tables import Cell, Table
from arobust.runs.results import Transfer


def table(found: Transfer) -> Table:
    """Returns the accuracies, with a row for each source and a numbered column for each target."""

    def cell(correct: np.ndarray) -> Cell:
        value, low, high = (f"{100 * share:.1f}" for share in statistics.accuracy(correct[None]))
        return Cell(value, f"{low}\N{EN DASH}{high}")

    numbers = range(1, len(found.names) + 1)
    rows = [[Cell("None (clean)"), *map(cell, found.clean)]]
    rows += [
        [Cell(f"{n}: {name}"), *map(cell, row)]
        for n, name, row in zip(numbers, found.names, found.correct, strict=True)
    ]
    images = captions.count_images(found.clean.shape[1], found.test_examples)
    title = f"Transfer at Linf {format_radius('linf', found.eps)}, on {images}"
    note = (
        "Accuracy in percent of each target (column) on the images that MI-FGSM made for each source (row), with its "
        "95% interval. All images count. The diagonal is the white-box attack, which is weaker than the fast suite."
    )
    return Table(title, [Cell("Source"), *(Cell(str(n)) for n in numbers)], rows, [note])


def warnings(found: Transfer) -> list[str]:
    """Returns the runs' own notes, and a sentence for each sign of masked gradients."""
    accuracy, lines = found.correct.mean(-1), list(found.notes)
    for target, name in enumerate(found.names):
        if count := found.gradient_faults[target]:
            lines.append(f"The gradient of {name} was zero or not finite for {count} images, so its row is too high.")
        if _beats_white_box(found, source := int(accuracy[:, target].argmin()), target):
            lines.append(
                f"{name} keeps {accuracy[target, target]:.1%} under its own gradients, but only "
                f"{accuracy[source, target]:.1%} under those of {found.names[source]}. That is a sign of masked "
                "gradients: its white-box figures may be too high."
            )
    return lines


def csv_lines(found: Transfer) -> list[list[Any]]:
    """Returns a header, and a line for each source and target. `clean` is the target's accuracy without an attack."""
    header = "source target accuracy low high clean examples norm eps beats_white_box notes"
    return [header.split()] + [
        [
            *(found.names[source], found.names[target], *statistics.accuracy(found.correct[source, target][None])),
            *(float(found.clean[target].mean()), found.clean.shape[1], "linf", found.eps),
            *(_beats_white_box(found, source, target), " ".join(found.notes)),
        ]
        for source, target in np.ndindex(found.correct.shape[:2])
    ]


def _beats_white_box(found: Transfer, source: int, target: int) -> bool:
    return bool(found.correct[source, target].sum() < found.correct[target, target].sum())
