"""The paper's Theorem 1, for the two-block model f(x) = W relu(A x + offset) on raw pixels. All in float64.

The certificate is that of Raghunathan et al., "Certified Defenses against Adversarial Examples" (2018).
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from arobust.analysis.measures import l1_norm

_RANK = 16
_MOST_ITERATIONS = 200
_SETTLED = 1e-5
# The network runs in float32, so a margin below this share of the sum that makes it up may be rounding.
_ROUNDING = 1e-5


class TwoBlocks(NamedTuple):
    attention: np.ndarray  # A: (hidden, pixels)
    offset: np.ndarray
    mlp: np.ndarray  # W: (classes, hidden)

    def hidden(self, images: np.ndarray) -> np.ndarray:
        return np.maximum(images.reshape(len(images), -1) @ self.attention.T + self.offset, 0)


def fold(attention: np.ndarray, mlp: np.ndarray, mean: np.ndarray, std: np.ndarray) -> TwoBlocks:
    """Moves the input's normalisation into A, without which the certificate would be in the wrong units."""
    mean, std = (np.resize(np.asarray(values, np.float64), attention.shape[1]) for values in (mean, std))
    return TwoBlocks(attention / std, -(attention / std) @ mean, np.asarray(mlp, np.float64))


def complexity(blocks: TwoBlocks, *, examples: int, data_norm: float, eps: float, margin: float = 1.0) -> float:
    """Equations 3 to 5 of the appendix. `data_norm` is the Frobenius norm of the training images."""
    s1, s2 = (float(np.linalg.norm(matrix, 2)) for matrix in (blocks.attention, blocks.mlp))
    b1, b2 = l1_norm(blocks.attention), float(np.linalg.norm(blocks.mlp, axis=1).sum())
    width = max(*blocks.attention.shape, len(blocks.mlp))
    # s1 s2 ((b1 / s1)^(2/3) + (b2 / s2)^(2/3))^(3/2), without dividing by a norm that may be 0.
    capacity = ((b1 * s2) ** (2 / 3) + (b2 * s1) ** (2 / 3)) ** 1.5
    natural = 4 / examples**1.5 + 60 * math.log(examples) * math.log(2 * width) / examples * capacity * data_norm
    return (natural + 2 * eps * b1 * b2 / math.sqrt(examples)) / margin


def margin_slopes(blocks: TwoBlocks) -> np.ndarray:
    """For each two classes, the most that their margin can change for each unit of Linf distance (equation 2)."""
    slopes = np.zeros((len(blocks.mlp),) * 2)
    for i, j in itertools.combinations(range(len(slopes)), 2):
        scaled = blocks.attention.T * (blocks.mlp[i] - blocks.mlp[j])
        slopes[i, j] = slopes[j, i] = dual_point(np.column_stack([scaled.sum(axis=1), scaled])).sum() / 4
    return slopes


def dual_point(block: np.ndarray) -> np.ndarray:
    """A vector c >= 0 with Q - diag(c) negative semidefinite, for Q = [[0, block], [block.T, 0]].

    The sum of any such c bounds <Q, P> over all P >= 0 with diag(P) <= 1. Alternating ascent on a low-rank P finds
    a c that is nearly the best. The last line makes it feasible, however far the ascent got.
    """
    right, total = np.random.default_rng(0).standard_normal((block.shape[1], _RANK)), 0.0
    for _ in range(_MOST_ITERATIONS):
        left, by_row = _unit_rows(block @ right)
        right, by_column = _unit_rows(block.T @ left)
        before, total = total, by_column.sum()
        if total - before <= _SETTLED * total:
            break
    # The floors keep an idle row or column from dividing by zero.
    by_row, by_column = (
        lengths + 1e-9 * lengths.mean() + 1e-150 for lengths in (_unit_rows(block @ right)[1], by_column)
    )
    whitened = block / np.sqrt(by_row)[:, None] / np.sqrt(by_column)
    return np.concatenate([by_row, by_column]) * math.sqrt(max(np.linalg.eigvalsh(whitened.T @ whitened)[-1], 0))


def certified_radii(blocks: TwoBlocks, slopes: np.ndarray, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """No change of less than this in Linf alters an image's class. It is 0 for one that is misclassified."""
    hidden = blocks.hidden(images)
    logits, own = hidden @ blocks.mlp.T, np.arange(len(slopes)) == labels[:, None]
    leads = logits[own][:, None] - logits - _ROUNDING * (hidden @ np.abs(blocks.mlp).T).max(axis=1, keepdims=True)
    return np.clip(np.where(own, np.inf, leads / np.maximum(slopes[labels], 1e-100)).min(axis=1), 0, 1)


def _unit_rows(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(vectors, axis=1)
    return vectors / np.where(lengths > 0, lengths, 1)[:, None], lengths
