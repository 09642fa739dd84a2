import numpy as np
import pytest
from flax import nnx
from scipy import special

import arobust
from arobust.adapters import modules
from arobust.analysis import measures, sparsity
from arobust.models import zoo
from arobust.runs import records
from tests.helpers import example_from_the_manual

RNG = np.random.default_rng(0)
INDICES = (measures.gini, measures.hoyer, measures.near_zero)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (np.array([2.0, -2, 2, 2]), (0, 0, 0)),
        (np.array([0.0, 0, -3, 0]), (0.75, 1, 0.75)),
        (np.repeat([1.0, 0], [9, 91]), (0.91, (10 - 3) / 9, 0.91)),
        (np.zeros(4), (1, 1, 1)),
        (RNG.uniform(-1, 1, 10**6), (1 / 3, 1 - 3**0.5 / 2, 0.1 / 3**0.5)),
        (RNG.normal(size=10**6), (2**0.5 - 1, 1 - (2 / np.pi) ** 0.5, special.erf(0.1 / 2**0.5))),
        (RNG.laplace(size=10**6), (0.5, 1 - 0.5**0.5, 1 - np.exp(-0.1 * 2**0.5))),
    ],
)
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_the_indices_have_their_closed_forms_at_any_scale(weights, expected, scale):
    assert [index(np.float32(scale * weights)) for index in INDICES] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("shape", [(5, 9), (400, 300)])
def test_the_spectral_norm_is_the_largest_singular_value(shape):
    left, right = (np.linalg.qr(RNG.normal(size=(side, min(shape))))[0] for side in shape)
    matrix = np.float32(left * np.linspace(0, 7, min(shape)) @ right.T)
    assert measures.spectral_norm(matrix) == pytest.approx(7, rel=1e-4)


def test_a_transformers_weights_are_told_apart_and_summed():
    model = arobust.create_model("small_vit", num_classes=10, image_size=8)
    found, weights = records.as_json(sparsity.describe(model, 0)), modules.get_weights(model)
    assert {layer["name"] for layer in found["layers"]} == {name for name in weights if name.endswith(".kernel")}
    for kind in ("attention", "mlp"):
        own = [np.abs(w) for name, w in weights.items() if f".{kind}." in name and name.endswith("kernel")]
        assert found["summary"][kind]["weights"] == sum(w.size for w in own) > 0
        assert found["summary"][kind]["l1_norm"] == pytest.approx(sum(w.sum() for w in own), rel=1e-5)
    assert sum(map(sum, found["histogram"]["counts"].values())) == pytest.approx(
        0.999 * found["summary"]["all"]["weights"], abs=3
    )


def test_rescaling_a_layer_leaves_a_models_indices_alone():
    model, name = arobust.create_model("small_cnn", num_classes=10, image_size=8), "network.hidden.kernel"
    scaled = modules.with_weights(model, {name: 64 * modules.get_weights(model)[name]})
    before, after = (records.as_fields(sparsity.describe(each, 0).summary["all"]) for each in (model, scaled))
    assert [after[key] / before[key] for key in ("gini", "hoyer", "near_zero")] == pytest.approx([1, 1, 1])
    assert after["l1_norm"] > 10 * before["l1_norm"]


@pytest.mark.slow
def test_flaxs_own_layers():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.MultiHeadAttention(2, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
    )
    found = [(layer.kind, layer.matrix.shape) for layer in sparsity.find_layers(model)]
    assert found == [("convolution", (27, 8)), *[("attention", (8, 8))] * 4, ("dense", (8, 2))]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in zoo.MODELS if name.endswith("_cifar") and "wrn" not in name])
def test_each_family_has_the_kinds_of_weights_that_it_should(name):
    found = sparsity.find_layers(arobust.create_model(name, num_classes=10, image_size=32))
    sizes = dict.fromkeys(sparsity.KINDS, 0)
    for layer in found:
        sizes[layer.kind] += layer.matrix.size
    is_cnn, family = any(part in name for part in ("res", "vgg", "dense")), zoo.find(name).family
    assert bool(sizes["attention"]) == (not is_cnn and family not in ("mixer", "poolformer"))
    assert bool(sizes["mlp"]) == (not is_cnn and family != "botnet")
    assert sizes["dense"] < 0.1 * sum(sizes.values())


@pytest.mark.parametrize(("example", "name"), [("in_linen", "Bridged"), ("in_equinox", "Wrapped")])
def test_the_layers_of_a_wrapped_model_are_found(example, name):
    layers = sparsity.describe(getattr(example_from_the_manual(example), name)(8, nnx.Rngs(0)), 0).layers
    assert [(layer.kind, layer.weights) for layer in layers] == [("dense", 192 * 32), ("dense", 32 * 10)]
