"""Turns stored adversarial images, with their originals, into pictures for a page."""

import base64
import io
import logging
from typing import NamedTuple

import numpy as np
from PIL import Image

from arobust.attacks.threats import norm_title
from arobust.errors import DamagedError
from arobust.report.captions import describe_column
from arobust.report.stored_run import StoredEvaluation
from arobust.runs.provenance import Training

logger = logging.getLogger(__name__)


class Exhibit(NamedTuple):
    """A broken image. `pictures` are the original, the adversarial one, and their difference at full contrast."""

    example: int
    label: str
    answer: str
    pictures: tuple[str, str, str]


def exhibits(evaluation: StoredEvaluation, training: Training | None, most: int = 3) -> dict[str, list[Exhibit]]:
    """Returns the first images that each attack broke, by a caption such as "PGD-20, Linf at 8/255"."""
    try:
        by_column = evaluation.folder.read_samples(evaluation.results)
    except DamagedError as error:
        logger.warning("%s The report does without those pictures.", error)
        return {}
    labels, name = evaluation.verdicts.labels, training.metadata.class_names.__getitem__ if training else str
    found: dict[str, list[Exhibit]] = {}
    for column, samples in by_column.items():
        info, caption = evaluation.results.columns[column], " at ".join(describe_column(column, evaluation.results))
        shown = found[f"The nearest in {norm_title(info.norm)}" if info.is_nearest else caption] = []
        for example, original, adversarial, answer in zip(*(field[:most] for field in samples), strict=True):
            change = adversarial - original
            pictures = _png(original), _png(adversarial), _png(0.5 + change / (2 * np.abs(change).max() + 1e-12))
            shown.append(Exhibit(int(example), name(labels[example]), name(answer), pictures))
    return found


def _png(pixels: np.ndarray) -> str:
    encoded = io.BytesIO()
    pixels = pixels if pixels.shape[-1] == 3 else pixels.mean(-1)  # Other numbers of channels are shown in gray.
    Image.fromarray(np.rint(255 * pixels).astype(np.uint8)).save(encoded, "PNG")
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
