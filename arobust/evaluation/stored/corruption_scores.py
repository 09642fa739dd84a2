"""Scores a run's network on the common corruptions, and stores the verdicts in an evaluation's folder."""

import contextlib
import hashlib
from collections.abc import Callable

import numpy as np

from arobust import data
from arobust.config import datasets
from arobust.config.schema import DataSettings, Settings
from arobust.data import corruptions
from arobust.evaluation import corruptions as scoring
from arobust.evaluation.engine.driver import Driver
from arobust.runs.evaluation_folder import EvaluationFolder
from arobust.runs.results import CorruptionScores
from arobust.runtime import hosts
from arobust.runtime.progress import progress_bar

_HASHED_IMAGES = 16  # of each corruption and severity; hashing all would take as long as classifying them


def find(settings: Settings, test: data.Split) -> corruptions.Corrupted | None:
    """Returns the corrupted versions of the evaluated test images, or None unless `eval.corruptions` is set."""
    if not settings.eval.corruptions:
        return None
    return corruptions.find(
        settings.data.name,
        test.first(settings.eval.examples or 0),
        directory=settings.eval.corruptions_dir,
        data_dir=settings.data.dir,
        image_size=datasets.attacked_size(settings, test) or settings.data.image_size,
        crop_fraction=settings.data.test_crop_fraction,
        interpolation=settings.data.interpolation,
        seed=settings.seed,
    )


def score(
    driver: Callable[[], Driver], corrupted: corruptions.Corrupted, folder: EvaluationFolder, options: DataSettings
) -> CorruptionScores:
    """Returns the scores, and classifies the corruptions that have no stored verdicts yet.

    The verdicts are saved after each corruption, so a stopped evaluation resumes there.
    """

    def stored_verdicts() -> dict[str, np.ndarray]:
        # Regenerated images follow from the test images and the seed, which name the folder.
        if corrupted.source != corruptions.REGENERATED:
            folder.forget_other_corruptions(corrupted.source, _fingerprint(corrupted))
        return folder.read_corruptions(corrupted.source)

    correct, levels = hosts.from_leader(stored_verdicts), len(corruptions.SEVERITIES)
    total, done = levels * len(corruptions.NAMES), levels * len(correct)
    if names := corruptions.NAMES[len(correct) :]:
        with (
            progress_bar(f"corruptions ({corrupted.source})", total, "set", done) as bar,
            contextlib.closing(scoring.judge(driver(), corrupted, names, options.workers)) as judged,
        ):
            for name, verdicts in judged:
                correct[name] = verdicts
                hosts.from_leader(lambda: folder.write_corruptions(corrupted.source, correct))
                bar.update(levels)
    scores = scoring.scores(correct, on_imagenet=options.name == "imagenet")
    return CorruptionScores(source=corrupted.source, edition=corrupted.edition, **scores)


def _fingerprint(corrupted: corruptions.Corrupted) -> str:
    splits = (corrupted.split(name, level) for name in corruptions.NAMES for level in corruptions.SEVERITIES)
    return hashlib.sha256("".join(split.first(_HASHED_IMAGES).fingerprint() for split in splits).encode()).hexdigest()
