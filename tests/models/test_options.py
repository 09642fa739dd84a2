"""The options that ablations vary: ViT's dimensions, the metaformer's mixers, and the laptop CNN's mirror."""

import jax
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.adapters import modules
from arobust.analysis import sparsity
from arobust.models import metaformer


def count(name, size, **options):
    return modules.count_parameters(
        nnx.eval_shape(lambda: arobust.create_model(name, num_classes=1000, image_size=size, **options))
    )


def test_options_give_the_published_vits():
    assert count("vit_s16", 224, patch=32) == 22_878_952  # timm's vit_small_patch32_224
    assert count("vit_s16", 224, width=192) == 5_717_416  # vit_tiny_patch16_224
    assert count("vit_b16", 224, depth=11) == 86_567_656 - 7_087_872


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vit_cifar", {"patch": 5}, "multiple of 5, not 32"),
        ("vit_cifar", {"width": 100}, "multiple of 8"),
        ("small_vit", {"depth": 0}, "positive whole number"),
        ("metaformer", {"mixer": "fourier"}, "attention, convolution, pooling, mlp or identity"),
    ],
)
def test_a_bad_option_is_refused(name, options, message):
    with pytest.raises(arobust.UserError, match=message):
        arobust.create_model(name, num_classes=10, image_size=32, **options)


def tiny(mixer):
    return arobust.create_model("metaformer", num_classes=3, image_size=8, mixer=mixer, patch=2, width=16, depth=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mixer", "reached", "kinds"),
    [
        ("attention", 16, {"attention"}),
        ("convolution", 4, {"convolution"}),
        ("pooling", 4, set()),
        ("mlp", 16, {"mlp"}),
        ("identity", 1, set()),
    ],
)
def test_only_the_mixer_differs_and_it_reaches_as_far_as_it_should(mixer, reached, kinds):
    assert mixer in metaformer.MIXERS
    model, plain = tiny(mixer), modules.get_weights(tiny("identity"))
    shared = {name: value for name, value in modules.get_weights(model).items() if ".mixer." not in name}
    np.testing.assert_equal(jax.device_get(shared), jax.device_get(plain))
    assert {layer.kind for layer in sparsity.find_layers(model) if ".mixer." in layer.name} == kinds
    tokens = np.random.default_rng(0).normal(size=(1, 4, 4, 16)).astype(np.float32)
    gradient = nnx.jit(lambda blocks: jax.grad(lambda x: (blocks(x)[0, 0, 0] ** 2).sum())(tokens))(model.network.blocks)
    assert (gradient != 0).any(-1).sum() == reached


def test_mirror_averages_two_views_in_evaluation_mode_only():
    plain, mirrored = (
        arobust.create_model("laptop_cnn", num_classes=3, image_size=8, mirror=mirror) for mirror in (False, True)
    )
    images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
    logits = nnx.jit(lambda model, images: model(images))
    straight, flipped = logits(plain, images), logits(plain, images[:, :, ::-1])
    assert not np.allclose(straight, flipped, atol=1e-3)
    np.testing.assert_allclose(logits(mirrored, images), (straight + flipped) / 2, atol=1e-5)
    np.testing.assert_array_equal(*(logits(modules.in_mode(m, training=True), images) for m in (plain, mirrored)))
