"""Computes the confidence intervals and significance tests of a report.

Verdicts are always a bool array of (seed, example), true where that seed's network classifies that image correctly.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special, stats

LEVEL = 0.05
_NEGLIGIBLE = 1e-20  # a variance this small is rounding error
_LEAST_P_VALUE = 1e-100  # keeps the t quantiles finite


class Estimate(NamedTuple):
    """Holds a measured value and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float


class _Variance(NamedTuple):
    """Holds an estimated variance and its degrees of freedom."""

    value: float
    freedom: float


def accuracy(correct: np.ndarray) -> Estimate:
    """Returns the mean accuracy with Wilson's interval. Seeds share their test images, so they do not narrow it."""
    examples, mean = correct.shape[1], float(correct.mean())
    [low], [high] = wilson([mean], examples)
    return Estimate(mean, min(float(low), mean), max(float(high), mean))


def wilson(shares: Iterable[float], examples: int) -> np.ndarray:
    """Returns the lower and the upper ends of each share's interval."""
    tests = (stats.binomtest(round(share * examples), examples) for share in shares)
    return np.array([test.proportion_ci(1 - LEVEL, method="wilson") for test in tests]).T


def seed_deviation(correct: np.ndarray) -> float | None:
    """Returns the standard deviation of the accuracy over seeds, or None for a single seed."""
    return float(correct.mean(axis=1).std(ddof=1)) if len(correct) > 1 else None


def paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the two-sided p-value for the hypothesis that two sets of runs are equally accurate on the same images.

    With one seed each it is McNemar's exact test, which compares those two sets of weights. Otherwise it is the larger
    p-value of two t-tests, both of which add the variance over images, as in a paired test, to that over seeds.
    Student's form pools the seeds of both sides, so that a lone seed takes the spread of the other side. Welch's form,
    which needs two seeds on each side, allows for one side being the noisier.
    """
    differences = first.mean(axis=0) - second.mean(axis=0)
    if len(first) == len(second) == 1:
        return _sign_test(differences)
    lead, by_seed = float(differences.mean()), (first.mean(axis=1), second.mean(axis=1))
    over_images = [_variance_of_mean(differences)] if len(differences) > 1 else []
    pooled = [*over_images, _pooled_variance(*by_seed)]
    if sum(part.value for part in pooled) < _NEGLIGIBLE:
        return _sign_test(differences)
    students = _t_test(lead, pooled)
    if len(first) == 1 or len(second) == 1:
        return students
    welchs = _t_test(lead, [_satterthwaite_sum([*over_images, *map(_variance_of_mean, by_seed)])])
    return max(students, welchs)


def _sign_test(differences: np.ndarray) -> float:
    wins, losses = int((differences > 0).sum()), int((differences < 0).sum())
    return float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0


def _variance_of_mean(sample: np.ndarray) -> _Variance:
    return _Variance(float(sample.var(ddof=1)) / len(sample), len(sample) - 1)


def _pooled_variance(first: np.ndarray, second: np.ndarray) -> _Variance:
    """Estimates the variance of the difference between the means of two samples that have the same spread."""
    freedom = len(first) + len(second) - 2
    of_one = (len(first) * first.var() + len(second) * second.var()) / freedom
    return _Variance(of_one * (1 / len(first) + 1 / len(second)), freedom)


def _satterthwaite_sum(parts: Sequence[_Variance]) -> _Variance:
    """Adds variances, and gives the sum its degrees of freedom by Satterthwaite's rule."""
    total = sum(part.value for part in parts)
    return _Variance(total, total**2 / sum(part.value**2 / part.freedom for part in parts))


def _t_test(difference: float, parts: Sequence[_Variance]) -> float:
    """Returns the two-sided p-value of a difference whose variance is the sum of `parts`.

    That is the level at which the confidence interval just reaches zero. Each part widens the interval by its own
    t quantile, and the widths add in squares (Banerjee's rule). Satterthwaite's rule alone would claim too much
    whenever a few seeds agree by chance, because it then takes nearly all degrees of freedom from the images.
    """
    variances, freedoms = np.array(parts).T
    # The answer lies between the p-values that the whole variance would give with the degrees of freedom of each part.
    bounds = np.maximum(2 * special.stdtr(freedoms, -abs(difference) / math.sqrt(variances.sum())), _LEAST_P_VALUE)
    low, high = bounds.min(), bounds.max()
    while high > low * (1 + 1e-7):
        middle = math.sqrt(low * high)
        reaches_zero = variances @ special.stdtrit(freedoms, middle / 2) ** 2 > difference**2
        low, high = (middle, high) if reaches_zero else (low, middle)
    return float(high)


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Adjusts p-values so that the chance of any false claim among them all is at most the level (Holm, 1979)."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.asarray(p_values, float)[order] * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)]


def compare_all(verdicts: Sequence[np.ndarray]) -> np.ndarray:
    """Tests every pair of `verdicts`, and returns the symmetric matrix of p-values after Holm's correction."""
    pairs, matrix = list(itertools.combinations(range(len(verdicts)), 2)), np.ones((len(verdicts),) * 2)
    for (i, j), p in zip(pairs, holm([paired_p_value(verdicts[i], verdicts[j]) for i, j in pairs]), strict=True):
        matrix[i, j] = matrix[j, i] = p
    return matrix


def possible_ranks(p_values: np.ndarray, index: int) -> tuple[int, int]:
    """Returns the best and the worst rank that the tests leave open for row `index`.

    `p_values` is the result of `compare_all`, for rows in order of falling accuracy.
    """
    differs = p_values[index] < LEVEL
    return 1 + int(differs[:index].sum()), len(differs) - int(differs[index:].sum())


def rank_correlation(x: Sequence[float], y: Sequence[float]) -> Estimate | None:
    """Returns Spearman's rank correlation, with the interval of Bonett and Wright (2000).

    The result is None if there are fewer than four points, or if `x` or `y` is constant.
    """
    n = len(x)
    if n < 4 or np.ptp(x) == 0 or np.ptp(y) == 0:
        return None
    rho = float(stats.spearmanr(x, y).statistic)
    # A perfect order would get an interval of no width, so it is moved halfway to the next possible value.
    most = 1 - 6 / (n**3 - n)
    centre = math.atanh(min(max(rho, -most), most))
    reach = stats.norm.isf(LEVEL / 2) * math.sqrt((1 + rho**2 / 2) / (n - 3))
    return Estimate(rho, min(math.tanh(centre - reach), rho), max(math.tanh(centre + reach), rho))
