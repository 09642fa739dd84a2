"""Computes the terms of the paper's Theorem 1 in float64, for the model f(x) = W relu(A x + offset) on raw pixels.

The certificate is that of Raghunathan et al., "Certified Defenses against Adversarial Examples" (2018).
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from arobust.analysis.measures import l1_norm

_RANK = 16  # of the matrix P in `dual_point`
_MOST_ITERATIONS = 200
_SETTLED = 1e-5  # the ascent stops once an iteration gains less than this share
# The network runs in float32, so a gap between logits below this share of their terms' magnitudes may be rounding.
_ROUNDING = 1e-5


class TwoBlocks(NamedTuple):
    """Holds the weights of f(x) = W relu(A x + offset), where x is an image's pixels in [0, 1], flattened."""

    attention: np.ndarray  # A: (hidden, pixels)
    offset: np.ndarray
    mlp: np.ndarray  # W: (classes, hidden)

    def hidden(self, images: np.ndarray) -> np.ndarray:
        """Returns relu(A x + offset) for each image."""
        return np.maximum(images.reshape(len(images), -1) @ self.attention.T + self.offset, 0)


def fold(attention: np.ndarray, mlp: np.ndarray, mean: np.ndarray, std: np.ndarray) -> TwoBlocks:
    """Folds the input's normalisation into A and the offset, so that certified radii are in pixel units."""
    mean, std = (np.resize(np.asarray(values, np.float64), attention.shape[1]) for values in (mean, std))
    return TwoBlocks(attention / std, -(attention / std) @ mean, np.asarray(mlp, np.float64))


def complexity(blocks: TwoBlocks, *, examples: int, data_norm: float, eps: float, margin: float = 1.0) -> float:
    """Returns the complexity term of the generalization bound (equations 3 to 5 of the paper's appendix).

    `examples` counts the training images, `data_norm` is their Frobenius norm, and `eps` is the Linf radius.
    """
    s1, s2 = (float(np.linalg.norm(matrix, 2)) for matrix in (blocks.attention, blocks.mlp))
    b1, b2 = l1_norm(blocks.attention), float(np.linalg.norm(blocks.mlp, axis=1).sum())
    width = max(*blocks.attention.shape, len(blocks.mlp))
    # This is s1 s2 ((b1 / s1)^(2/3) + (b2 / s2)^(2/3))^(3/2), without dividing by a norm that may be 0.
    capacity = ((b1 * s2) ** (2 / 3) + (b2 * s1) ** (2 / 3)) ** 1.5
    natural = 4 / examples**1.5 + 60 * math.log(examples) * math.log(2 * width) / examples * capacity * data_norm
    return (natural + 2 * eps * b1 * b2 / math.sqrt(examples)) / margin


def margin_slopes(blocks: TwoBlocks) -> np.ndarray:
    """Bounds how much the gap between two logits can change for each unit of Linf distance (equation 2).

    The result is a symmetric matrix of (class, class).
    """
    slopes = np.zeros((len(blocks.mlp),) * 2)
    for i, j in itertools.combinations(range(len(slopes)), 2):
        scaled = blocks.attention.T * (blocks.mlp[i] - blocks.mlp[j])
        slopes[i, j] = slopes[j, i] = dual_point(np.column_stack([scaled.sum(axis=1), scaled])).sum() / 4
    return slopes


def dual_point(block: np.ndarray) -> np.ndarray:
    """Returns a vector c >= 0 that makes Q - diag(c) negative semidefinite, for Q = [[0, block], [block.T, 0]].

    The sum of any such c bounds <Q, P> over all positive semidefinite P with diag(P) <= 1. Alternating ascent on a
    low-rank P finds a c that is nearly the best. A final rescaling makes it feasible, however far the ascent got.
    """
    right, total = np.random.default_rng(0).standard_normal((block.shape[1], _RANK)), 0.0
    for _ in range(_MOST_ITERATIONS):
        left, by_row = _unit_rows(block @ right)
        right, by_column = _unit_rows(block.T @ left)
        before, total = total, by_column.sum()
        if total - before <= _SETTLED * total:
            break
    # The floors keep a row or column of zeros from causing a division by zero.
    by_row, by_column = (
        lengths + 1e-9 * lengths.mean() + 1e-150 for lengths in (_unit_rows(block @ right)[1], by_column)
    )
    whitened = block / np.sqrt(by_row)[:, None] / np.sqrt(by_column)
    return np.concatenate([by_row, by_column]) * math.sqrt(max(np.linalg.eigvalsh(whitened.T @ whitened)[-1], 0))


def certified_radii(blocks: TwoBlocks, slopes: np.ndarray, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns for each image an Linf radius within which its class cannot change, or 0 if it is misclassified.

    `slopes` is the result of `margin_slopes`.
    """
    hidden = blocks.hidden(images)
    logits, own = hidden @ blocks.mlp.T, np.arange(len(slopes)) == labels[:, None]
    leads = logits[own][:, None] - logits - _ROUNDING * (hidden @ np.abs(blocks.mlp).T).max(axis=1, keepdims=True)
    return np.clip(np.where(own, np.inf, leads / np.maximum(slopes[labels], 1e-100)).min(axis=1), 0, 1)


def _unit_rows(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows scaled to length 1, and their former lengths. Rows of zeros stay as they are."""
    lengths = np.linalg.norm(vectors, axis=1)
    return vectors / np.where(lengths > 0, lengths, 1)[:, None], lengths
