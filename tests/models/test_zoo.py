"""Checks each network's size and cost by tracing it, without running it."""

import math

import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.adapters import modules
from arobust.commands.listing import count_parameters
from arobust.models import zoo
from arobust.models.layers import plain_form
from tests.helpers import ROOT
from tests.models.expected import BASELINES, COUNTS


def multiply_accumulates(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            total += equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[i] for i in summed)
        elif equation.primitive.name == "conv_general_dilated":
            total += equation.outvars[0].aval.size * math.prod(equation.invars[1].aval.shape[:3])
        elif equation.primitive.name != "custom_vjp_call":  # in the plain form, only pooling has one
            total += sum(map(multiply_accumulates, jax.extend.core.jaxprs_in_params(equation.params)))
    return total


# These are quick to trace, and between them use most kinds of layer.
QUICK = ("vgg16_cifar", "resnext29_cifar", "vit_cifar", "mixer_cifar", "cct7_cifar", "pvtv2_b1_cifar", "swin_t_cifar")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in COUNTS]
)
def test_parameters_and_multiply_accumulates(name):
    (classes, parameters, macs), size = COUNTS[name], zoo.find(name).image_size
    model = nnx.eval_shape(lambda: arobust.create_model(name, num_classes=classes, image_size=size))
    assert modules.count_parameters(model) == parameters
    image = np.zeros((1, size, size, 3), np.float32)
    program = jax.make_jaxpr(lambda classifier: classifier(image))(modules.as_classifier(plain_form(model)))
    assert multiply_accumulates(program.jaxpr) == pytest.approx(macs, rel=0.02)


@pytest.mark.parametrize("name", BASELINES)
def test_the_baselines_have_their_published_counts(name):
    classes, parameters = BASELINES[name]
    assert count_parameters(name, classes) == parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [
        ("wrn_cifar", {"depth": 34}, 46_160_474),
        ("dm_wrn_cifar", {"depth": 70, "width": 16}, 266_796_506),
        ("preactresnet_cifar", {"final_norm": False}, 11_171_146),
        ("preactresnet_cifar", {"depth": 50, "final_norm": False}, 23_509_066),
        ("resnet_cifar", {"depth": 50}, 23_520_842),
    ],
)
def test_other_sizes_have_their_published_counts(name, options, parameters):
    model = nnx.eval_shape(lambda: arobust.create_model(name, num_classes=10, image_size=32, **options))
    assert modules.count_parameters(model) == parameters


def test_the_default_normalisation_follows_the_family_and_the_classes():
    assert zoo.default_statistics("dm_wrn_cifar", 100) == ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))
    assert zoo.default_statistics("wrn_cifar", 100) == ((0, 0, 0), (1, 1, 1))
    assert zoo.default_statistics("wrn28_10_cifar", 100) == ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))


def test_the_manual_lists_every_network_with_its_count():
    manual = (ROOT / "docs" / "models.md").read_text()
    assert [name for name in zoo.MODELS if f"`{name}`" not in manual] == []
    for name, (_, parameters, *_) in (COUNTS | BASELINES).items():
        assert f"| `{name}` | {parameters:,} |" in manual


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet50_cfar", {}, "Did you mean 'resnet50_cifar'"),
        ("swin_t", {"image_size": 64}, "multiple of 224"),
        ("small_cnn", {"dtype": "float16"}, "bfloat16"),
        ("small_cnn", {"depth": 3}, "takes no options"),
        ("wrn_cifar", {"widen": 3}, r"no option 'widen'\.\n.*depth=28 .*width=10"),
        ("wrn_cifar", {"depth": 30}, r"6n \+ 4, not 30"),
        ("wrn_cifar", {"width": True}, "whole number"),
        ("dm_wrn_cifar", {"depth": "28"}, "not '28'"),
        ("dm_wrn_cifar", {"image_size": 30}, "multiple of 4"),
        ("dm_preactresnet_cifar", {"depth": 50}, "10, 18 or 34, not 50"),
        ("resnet_cifar", {"width": 0.3}, "multiple of 1/64"),
        ("resnet_cifar", {"depth": (18,)}, r"not \(18,\)"),
        ("preactresnet_cifar", {"final_norm": "no"}, "true or false"),
    ],
)
def test_bad_requests_are_refused(name, options, message):
    with pytest.raises(arobust.UserError, match=message):
        arobust.create_model(name, **{"num_classes": 10, "image_size": 32, **options})
