"""A network's weight matrices, sorted by kind and measured."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from arobust.analysis import measures

KINDS = ("attention", "mlp", "convolution", "dense")
_BINS = 101  # odd, so that one is centred on zero
_HISTOGRAM_QUANTILE = 0.999
_INDICES = {"gini": measures.gini, "hoyer": measures.hoyer, "near_zero": measures.near_zero}


class Layer(NamedTuple):
    name: str
    kind: str
    matrix: np.ndarray  # (inputs, outputs), where a convolution's taps count among the inputs


def describe(model: nnx.Module) -> dict[str, Any]:
    """The fields `layers`, `summary` and `histogram` of `analysis.json`."""
    layers = list(find_layers(model))
    rows = [_measure(layer) for layer in layers]
    groups = {"all": rows, **{kind: [row for row in rows if row["kind"] == kind] for kind in KINDS}}
    return {
        "summary": {kind: _summarize(group) for kind, group in groups.items() if group},
        "histogram": _histogram(layers) if layers else None,
        "layers": rows,
    }


def find_layers(model: nnx.Module) -> Iterator[Layer]:
    """Every `kernel`, which leaves out biases, the scales of normalisations and position tables."""
    found = dict(nnx.iter_modules(model))
    for path, module in found.items():
        if isinstance(kernel := getattr(module, "kernel", None), nnx.Param) and kernel.ndim >= 2:
            weights = np.asarray(kernel[...], np.float32)
            owners = [type(found[path[:depth]]).__name__ for depth in range(len(path)) if path[:depth] in found]
            words = " ".join(map(str, [*path, *owners[-1:]])).lower()
            # Flax's attention splits a kernel's inputs or outputs by head.
            general = isinstance(module, nnx.LinearGeneral)
            inputs = math.prod(module.in_features if general else weights.shape[:-1])  # type: ignore[attr-defined]
            kind = _kind(words, () if general else weights.shape[:-2])
            yield Layer(".".join(map(str, [*path, "kernel"])), kind, weights.reshape(inputs, -1))


def _kind(words: str, taps: tuple[int, ...]) -> str:
    """A convolution over several pixels is one wherever it stands. A 1x1 one may be part of something else."""
    if math.prod(taps) > 1:
        return "convolution"
    if "attention" in words or "attn" in words:
        return "attention"
    return "mlp" if "mlp" in words else "convolution" if taps else "dense"


def _measure(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "kind": layer.kind,
        "weights": layer.matrix.size,
        **{name: index(layer.matrix) for name, index in _INDICES.items()},
        "l1_norm": measures.l1_norm(layer.matrix),
        "spectral_norm": measures.spectral_norm(layer.matrix),
    }


def _summarize(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Indices are averaged by layer size. Pooling the weights instead would measure how layers differ in scale."""
    sizes = [row["weights"] for row in rows]
    return {
        "layers": len(rows),
        "weights": sum(sizes),
        **{name: float(np.average([row[name] for row in rows], weights=sizes)) for name in _INDICES},
        "l1_norm": sum(row["l1_norm"] for row in rows),
        "spectral_norm": max(row["spectral_norm"] for row in rows),
    }


def _histogram(layers: list[Layer]) -> dict[str, Any]:
    magnitudes = np.concatenate([np.abs(layer.matrix).ravel() for layer in layers])
    limit = float(np.quantile(magnitudes, _HISTOGRAM_QUANTILE, overwrite_input=True)) or 1.0
    counts: dict[str, Any] = {}
    for layer in layers:
        counts[layer.kind] = counts.get(layer.kind, 0) + np.histogram(layer.matrix, _BINS, (-limit, limit))[0]
    return {"limit": limit, "counts": {kind: counts[kind].tolist() for kind in KINDS if kind in counts}}
