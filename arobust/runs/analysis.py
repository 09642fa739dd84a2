"""Defines the fields of analysis.json. docs/studies.md says what they measure."""

from arobust.runs.records import Record


class WeightMeasures(Record, frozen=True):
    """The number, sparsity and norms of some weights."""

    weights: int
    gini: float
    hoyer: float
    near_zero: float
    l1_norm: float
    spectral_norm: float


class LayerMeasures(WeightMeasures, frozen=True):
    """The measures of one layer. Its `kind` is "attention", "mlp", "convolution" or "dense"."""

    name: str
    kind: str


class KindMeasures(WeightMeasures, frozen=True):
    """The measures of all `layers` of one kind, or of the whole network."""

    layers: int


class Histogram(Record, frozen=True):
    """For each kind of layer, how many weights fall into each of the equal bins from -`limit` to `limit`."""

    limit: float
    counts: dict[str, list[int]]


class Certificate(Record, frozen=True):
    """The paper's Theorem 1, applied to `examples` test images at the Linf radius `eps`."""

    eps: float
    examples: int
    complexity: float
    certified_accuracy: float
    certified_radii: list[float]


class Analysis(Record, frozen=True):
    """analysis.json: the measures of the weights of one step. `summary` is by kind of layer, and for "all"."""

    weights_sha256: str
    step: int
    summary: dict[str, KindMeasures]
    histogram: Histogram | None
    layers: list[LayerMeasures]
    theorem1: Certificate | None = None
