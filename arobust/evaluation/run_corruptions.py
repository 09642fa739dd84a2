"""Scores a run's network on the common corruptions, and stores the verdicts in an evaluation's folder."""

from arobust import data
from arobust.config.schema import Settings
from arobust.data import corruptions
from arobust.evaluation import corruptions as scoring
from arobust.evaluation.engine.driver import Driver
from arobust.runs.evaluation_folder import EvaluationFolder
from arobust.runs.records import CorruptionScores
from arobust.runtime import hosts
from arobust.runtime.progress import progress_bar


def find(settings: Settings, test: data.Split) -> corruptions.Corrupted | None:
    """Returns the corrupted versions of the evaluated test images, or None unless `eval.corruptions` is set."""
    if not settings.eval.corruptions:
        return None
    return corruptions.find(
        settings.data.name,
        test.first(settings.eval.examples or 0),
        directory=settings.eval.corruptions_dir,
        data_dir=settings.data.dir,
        image_size=settings.data.image_size,
        crop_fraction=settings.data.test_crop_fraction,
        seed=settings.seed,
    )


def are_current(scores: CorruptionScores | None, corrupted: corruptions.Corrupted) -> bool:
    """Returns whether stored scores were measured on these corrupted images."""
    return scores is not None and scores.source == corrupted.source


def score(driver: Driver, corrupted: corruptions.Corrupted, folder: EvaluationFolder, dataset: str) -> CorruptionScores:
    """Classifies every corruption. The verdicts are saved after each one, so a stopped evaluation resumes there."""
    correct, levels = hosts.from_leader(lambda: folder.read_corruptions(corrupted.source)), len(corruptions.SEVERITIES)
    total, done = levels * len(corruptions.NAMES), levels * len(correct)
    with progress_bar(f"corruptions ({corrupted.source})", total, "set", done) as bar:
        for name in corruptions.NAMES[len(correct) :]:
            correct[name] = scoring.judge(driver, corrupted, name)
            hosts.from_leader(lambda: folder.write_corruptions(corrupted.source, correct))
            bar.update(levels)
    scores = scoring.scores(correct, on_imagenet=dataset == "imagenet")
    return CorruptionScores(source=corrupted.source, edition=corrupted.edition, **scores)
