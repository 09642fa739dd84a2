"""Measures the size and the sparsity of one array of weights.

The three measures of sparsity (`gini`, `hoyer` and `near_zero`) do not change when the array is rescaled, and are 1 for
an array of zeros. The first two follow Hurley and Rickard, "Comparing Measures of Sparsity" (2009).
"""

import math

import numpy as np
from scipy.sparse.linalg import svds

NEAR_ZERO = 0.1  # as a share of the array's root mean square
_LARGEST_DENSE_SVD = 256


def l1_norm(weights: np.ndarray) -> float:
    return float(np.abs(weights).sum(dtype=np.float64))


def root_mean_square(weights: np.ndarray) -> float:
    return math.sqrt(np.square(weights, dtype=np.float64).mean())


def gini(weights: np.ndarray) -> float:
    """Returns the Gini index: 0 if all n magnitudes are equal, and 1 - 1/n if only one weight is not zero.

    >>> gini(np.array([0.0, 0.0, 0.0, -5.0]))
    0.75
    """
    shares = np.sort(np.abs(weights), axis=None).cumsum(dtype=np.float64)
    return float(1 - (2 * shares.sum() / shares[-1] - 1) / weights.size) if shares[-1] else 1.0


def hoyer(weights: np.ndarray) -> float:
    """Returns Hoyer's index: 0 if all magnitudes are equal, and 1 if only one weight is not zero."""
    root, size = math.sqrt(weights.size), root_mean_square(weights)
    return (root - l1_norm(weights) / (root * size)) / (root - 1) if size and root > 1 else 1.0


def near_zero(weights: np.ndarray) -> float:
    """Returns the share of weights whose magnitude is at most `NEAR_ZERO` times the root mean square."""
    return float((np.abs(weights) <= NEAR_ZERO * root_mean_square(weights)).mean())


def spectral_norm(matrix: np.ndarray) -> float:
    """Returns the largest singular value, which for a large matrix is found iteratively."""
    if min(matrix.shape) <= _LARGEST_DENSE_SVD or not matrix.any():
        return float(np.linalg.norm(matrix.astype(np.float64), 2))
    return float(svds(matrix, k=1, v0=np.random.default_rng(0).random(min(matrix.shape)), tol=1e-5)[1][0])
