"""What verdicts allow one to claim. `correct` is always a bool array of (seed, example)."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.05


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def accuracy(correct: np.ndarray) -> Estimate:
    """The mean over seeds, with Wilson's interval. Seeds share their test images, so they do not narrow it."""
    examples, mean = correct.shape[1], float(correct.mean())
    low, high = stats.binomtest(round(mean * examples), examples).proportion_ci(1 - LEVEL, method="wilson")
    return Estimate(mean, min(float(low), mean), max(float(high), mean))


def seed_deviation(correct: np.ndarray) -> float | None:
    return float(correct.mean(axis=1).std(ddof=1)) if len(correct) > 1 else None


def paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Two-sided, for equal accuracy on the same images.

    With one seed each it is McNemar's exact test. With more it is a t-test whose variance adds that over images,
    as in a paired test, to that over seeds, as in Welch's. Satterthwaite's rule gives the degrees of freedom.
    """
    differences = first.mean(axis=0) - second.mean(axis=0)
    wins, losses = int((differences > 0).sum()), int((differences < 0).sum())
    samples = [sample for sample in (differences, first.mean(axis=1), second.mean(axis=1)) if len(sample) > 1]
    variances = [sample.var(ddof=1) / len(sample) for sample in samples]
    if len(first) == len(second) == 1 or sum(variances) < 1e-20:
        return float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    spreads = [variance**2 / (len(sample) - 1) for variance, sample in zip(variances, samples, strict=True)]
    t = abs(differences.mean()) / math.sqrt(sum(variances))
    return float(2 * stats.t.sf(t, sum(variances) ** 2 / sum(spreads)))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Adjusted so that the chance of any false claim among them all is at most the level (Holm, 1979)."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.asarray(p_values, float)[order] * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)]


def compare_all(verdicts: Sequence[np.ndarray]) -> np.ndarray:
    """The symmetric matrix of adjusted p-values."""
    pairs, matrix = list(itertools.combinations(range(len(verdicts)), 2)), np.ones((len(verdicts),) * 2)
    for (i, j), p in zip(pairs, holm([paired_p_value(verdicts[i], verdicts[j]) for i, j in pairs]), strict=True):
        matrix[i, j] = matrix[j, i] = p
    return matrix


def possible_ranks(p_values: np.ndarray, index: int) -> tuple[int, int]:
    """The best and worst rank that the tests leave open, for rows in order of falling accuracy."""
    differs = p_values[index] < LEVEL
    return 1 + int(differs[:index].sum()), len(differs) - int(differs[index:].sum())


def rank_correlation(x: Sequence[float], y: Sequence[float]) -> Estimate | None:
    """Spearman's, with the interval of Bonett and Wright (2000). None for under 4 points, or all tied."""
    n = len(x)
    if n < 4 or np.ptp(x) == 0 or np.ptp(y) == 0:
        return None
    rho = float(stats.spearmanr(x, y).statistic)
    # A perfect order would get an interval of no width, so it is moved halfway to the next possible value.
    most = 1 - 6 / (n**3 - n)
    centre = math.atanh(min(max(rho, -most), most))
    reach = stats.norm.isf(LEVEL / 2) * math.sqrt((1 + rho**2 / 2) / (n - 3))
    return Estimate(rho, min(math.tanh(centre - reach), rho), max(math.tanh(centre + reach), rho))
