"""Attacks again the images for which an evaluation stored no proof: the robust ones, and any left unstored."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from arobust.evaluation.engine.stages import Column
from arobust.evaluation.evaluator import Evaluator
from arobust.runs.evaluation_folder import EvaluationFolder
from arobust.runs.results import Results, StoredImages

_ROBUST_SAMPLE, _UNSTORED_SAMPLE = 100, 32  # of each column
_CONFIDENCE = 0.95


class Sample(NamedTuple):
    """Of `claimed` verdicts of one kind, so many were `tried` again, and so many of those came out `otherwise`."""

    claimed: int
    tried: int
    otherwise: int

    @property
    def most_wrong(self) -> int:
        """The most wrong verdicts that a random sample would still show as this one did, one time in twenty."""
        if self.tried == self.claimed:
            return self.otherwise
        wrong = np.arange(self.claimed + 1)
        return int(wrong[stats.hypergeom.cdf(self.otherwise, self.claimed, wrong, self.tried) > 1 - _CONFIDENCE].max())

    def holds(self, *, is_exact: bool) -> bool:
        """On other hardware, rounding sends an attack down another path, which turns a few close verdicts."""
        return self.otherwise <= (0 if is_exact else 1 + self.tried // 50)


def repeat(
    evaluator: Evaluator, column: Column, folder: EvaluationFolder, results: Results, *, everything: bool
) -> tuple[Sample, Sample]:
    """Runs all of the column's stages again. Returns the outcome for its robust images, and for its unstored ones."""
    correct = evaluator.clean.correct
    robust = folder.read_verdicts(results).correct[column.name] & correct
    unstored = correct & ~robust
    unstored[folder.read_images(column.name)[1]] = False
    # Unseeded, so that nobody can know which images will be looked at.
    rng, chosen = np.random.default_rng(), correct & everything
    for among, most in ((robust, _ROBUST_SAMPLE), (unstored, _UNSTORED_SAMPLE)):
        chosen[rng.permutation(np.flatnonzero(among))[:most]] = True
    unbroken = evaluator.attack(column, None, chosen).unbroken

    def sample(among: np.ndarray, otherwise: np.ndarray) -> Sample:
        return Sample(int(among.sum()), int((among & chosen).sum()), int((among & chosen & otherwise).sum()))

    return sample(robust, ~unbroken), sample(unstored, unbroken)


def describe(stored: StoredImages, robust: Sample, unstored: Sample, examples: int) -> str:
    """Says what was checked of one column, and how large an error in its accuracy that could have missed."""
    parts = [f"{stored.images:,} of {stored.images + stored.omitted:,} adversarial images are stored, and hold"]
    if unstored.claimed:
        parts.append(f"{unstored.tried - unstored.otherwise} of {unstored.tried} others were found again")
    parts.append(
        f"{robust.tried:,} of {robust.claimed:,} robust images were attacked again, and {robust.otherwise} broke"
    )
    errors = [
        f"too {side} by up to {100 * each.most_wrong / examples:.1f} points"
        for side, each in (("high", robust), ("low", unstored))
        if each.most_wrong
    ]
    return "; ".join(parts) + (f". It could be {', or '.join(errors)}." if errors else ". No error could be missed.")
