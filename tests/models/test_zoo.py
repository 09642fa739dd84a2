"""Checks each network's size and cost by tracing it, without running it."""

import math

import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx

import arobust
from arobust.commands.listing import count_parameters
from arobust.models import zoo
from arobust.models.layers import plain_form
from arobust.runtime import modules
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
    ],
)
def test_bad_requests_are_refused(name, options, message):
    with pytest.raises(arobust.UserError, match=message):
        arobust.create_model(name, **{"num_classes": 10, "image_size": 32, **options})
