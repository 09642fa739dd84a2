"""Adversarial images beside their originals, ready for a page."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from arobust.report.captions import describe_column
from arobust.runtime import files


class Exhibit(NamedTuple):
    """The pictures are the original, the adversarial image, and their difference at full contrast."""

    example: int
    label: str
    answer: str
    pictures: tuple[str, str, str]


def exhibits(
    folder: Path, results: dict[str, Any], class_names: Sequence[str], most: int = 3
) -> dict[str, list[Exhibit]]:
    """For each attack of the evaluation in `folder`, the first images that it broke."""
    samples, labels = files.read_arrays(folder / "samples.npz"), files.read_arrays(folder / "verdicts.npz")["label"]
    found: dict[str, list[Exhibit]] = {}
    for column in (column for column in results["accuracy"] if f"{column}.example" in samples):
        fields = [samples[f"{column}.{name}"][:most] for name in ("example", "answer", "original", "adversarial")]
        shown = found[" at ".join(describe_column(column, results["eps"]))] = []
        for example, answer, original, adversarial in zip(*fields, strict=True):
            change = adversarial - original
            pictures = _png(original), _png(adversarial), _png(0.5 + change / (2 * np.abs(change).max() + 1e-12))
            shown.append(Exhibit(int(example), class_names[labels[example]], class_names[answer], pictures))
    return found


def _png(pixels: np.ndarray) -> str:
    encoded = io.BytesIO()
    Image.fromarray(np.rint(255 * pixels).astype(np.uint8)).save(encoded, "PNG")
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
