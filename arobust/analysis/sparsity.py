"""Finds a network's weight matrices, sorts them into kinds, and measures their sparsity."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from arobust.adapters import modules
from arobust.adapters.classifier import WrappedNetwork
from arobust.analysis import measures
from arobust.runs.analysis import Analysis, Histogram, KindMeasures, LayerMeasures

KINDS = ("attention", "mlp", "convolution", "dense")
_BINS = 101  # odd, so that one is centred on zero
_HISTOGRAM_QUANTILE = 0.999


class Layer(NamedTuple):
    name: str
    kind: str
    matrix: np.ndarray  # (inputs, outputs), where a convolution's taps count among the inputs


def describe(model: nnx.Module, step: int) -> Analysis:
    """Measures each weight matrix of `model`, which holds the weights of `step`, and summarises them by kind."""
    layers = list(find_layers(model))
    measured = [_measure(layer) for layer in layers]
    groups = {"all": measured, **{kind: [each for each in measured if each.kind == kind] for kind in KINDS}}
    return Analysis(
        weights_sha256=modules.fingerprint(model),
        step=step,
        summary={kind: _summarize(group) for kind, group in groups.items() if group},
        histogram=_histogram(layers) if layers else None,
        layers=measured,
    )


def find_layers(model: nnx.Module) -> Iterator[Layer]:
    """Yields every weight matrix. That leaves out biases, normalisations and position tables."""
    if isinstance(model, WrappedNetwork):
        for name, owner, weights in model.kernels():
            kind = _kind(f"{name} {owner}".lower(), weights.shape[:-2])
            yield Layer(name, kind, weights.reshape(-1, weights.shape[-1]))
        return
    found, others = dict(nnx.iter_modules(model)), modules.get_weights(model, nnx.Param)
    for path, module in found.items():
        if isinstance(kernel := getattr(module, "kernel", None), nnx.Param) and kernel.ndim >= 2:
            weights = np.asarray(kernel[...], np.float32)
            owners = [type(found[path[:depth]]).__name__ for depth in range(len(path)) if path[:depth] in found]
            words = " ".join(map(str, [*path, *owners[-1:]])).lower()
            # Flax's attention splits a kernel's inputs or outputs by head.
            general = isinstance(module, nnx.LinearGeneral)
            inputs = math.prod(module.in_features if general else weights.shape[:-1])  # type: ignore[attr-defined]
            kind = _kind(words, () if general else weights.shape[:-2])
            others.pop(name := ".".join(map(str, [*path, "kernel"])), None)
            yield Layer(name, kind, weights.reshape(inputs, -1))
    # Those under other names, or in plain dictionaries, as a bridged Linen module keeps them.
    for name, value in others.items():
        if modules.is_matrix(name, value):
            weights = np.moveaxis(np.asarray(value, np.float32), modules.output_axis(name, value), -1)
            is_convolution = weights.ndim == 4
            taps = (weights.shape[:2] if name.endswith("kernel") else sorted(weights.shape)[:2]) * is_convolution
            yield Layer(name, _kind(name.lower(), tuple(taps)), weights.reshape(-1, weights.shape[-1]))


def _kind(words: str, taps: tuple[int, ...]) -> str:
    """Returns a layer's kind, from the `words` of its path and its owner's class, and its kernel's spatial size.

    A kernel over several pixels is always a convolution. A 1x1 one may be part of an attention or an MLP.
    """
    if math.prod(taps) > 1:
        return "convolution"
    if "attention" in words or "attn" in words:
        return "attention"
    return "mlp" if "mlp" in words else "convolution" if taps else "dense"


def _measure(layer: Layer) -> LayerMeasures:
    return LayerMeasures(
        name=layer.name,
        kind=layer.kind,
        weights=layer.matrix.size,
        gini=measures.gini(layer.matrix),
        hoyer=measures.hoyer(layer.matrix),
        near_zero=measures.near_zero(layer.matrix),
        l1_norm=measures.l1_norm(layer.matrix),
        spectral_norm=measures.spectral_norm(layer.matrix),
    )


def _summarize(layers: list[LayerMeasures]) -> KindMeasures:
    """Averages the layers' sparsity, weighted by size. Pooling their weights would measure differences in scale."""
    sizes = [layer.weights for layer in layers]
    return KindMeasures(
        layers=len(layers),
        weights=sum(sizes),
        gini=float(np.average([layer.gini for layer in layers], weights=sizes)),
        hoyer=float(np.average([layer.hoyer for layer in layers], weights=sizes)),
        near_zero=float(np.average([layer.near_zero for layer in layers], weights=sizes)),
        l1_norm=sum(layer.l1_norm for layer in layers),
        spectral_norm=max(layer.spectral_norm for layer in layers),
    )


def _histogram(layers: list[Layer]) -> Histogram:
    magnitudes = np.concatenate([np.abs(layer.matrix).ravel() for layer in layers])
    limit = float(np.quantile(magnitudes, _HISTOGRAM_QUANTILE, overwrite_input=True)) or 1.0
    counts: dict[str, Any] = {}
    for layer in layers:
        counts[layer.kind] = counts.get(layer.kind, 0) + np.histogram(layer.matrix, _BINS, (-limit, limit))[0]
    return Histogram(limit, {kind: counts[kind].tolist() for kind in KINDS if kind in counts})
