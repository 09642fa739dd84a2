"""Compares our versions of RobustBench's five families with PyTorch, through checkpoint files as people save them."""

import itertools

import jax
import numpy as np
import pytest

import arobust
from arobust.adapters import modules
from tests.helpers import relative_error

pytestmark = pytest.mark.slow

RAW = ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
CIFAR10 = ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616))
BUFFERS = ((0.3, 0.5, 0.6), (0.4, 0.2, 0.3))
IMAGES = np.random.default_rng(0).random((2, 16, 16, 3), np.float32)
DIRECTION = np.random.default_rng(1).standard_normal((2, 10), np.float32)

# For each case: the PyTorch network, our name and options for it, and the normalisation that it gets by default.
CASES = {
    "wide": (lambda t: t.WideResNet(16, 1), "wrn_cifar", {"depth": 16, "width": 1}, RAW),
    "dm wide": (lambda t: t.DMWideResNet(10, 2), "dm_wrn_cifar", {"depth": 10, "width": 2}, CIFAR10),
    "dm preact": (lambda t: t.DMPreActResNet(10, 8), "dm_preactresnet_cifar", {"depth": 10, "width": 0.125}, CIFAR10),
    "preact": (
        lambda t: t.PreActResNet(10, 8, bn=True, reads_x=False),
        "preactresnet_cifar",
        {"depth": 10, "width": 0.125},
        CIFAR10,
    ),
    "preact without bn": (
        lambda t: t.PreActResNet(10, 8, bn=False, reads_x=True),
        "preactresnet_cifar",
        {"depth": 10, "width": 0.125, "final_norm": False},
        CIFAR10,
    ),
    "preact with bn and raw shortcuts": (
        lambda t: t.PreActResNet(10, 8, bn=True, reads_x=True),
        "preactresnet_cifar",
        {"depth": 10, "width": 0.125, "shortcut": "raw"},
        CIFAR10,
    ),
    "resnet": (lambda t: t.ResNet(10, 8), "resnet_cifar", {"depth": 10, "width": 0.125}, RAW),
    "resnet50": (lambda t: t.ResNet(50, 4), "resnet_cifar", {"depth": 50, "width": 0.0625}, RAW),
}
# One case of each family goes through all wrappings, and these through the first only.
VARIANTS = ("preact without bn", "preact with bn and raw shortcuts", "resnet50")


@pytest.fixture
def theirs():
    return pytest.importorskip("tests.weights.torch_networks", reason="needs the `torch` extra")


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def wrappings(torch, state):
    """Yields each way of storing `state`, and whether it brings the normalisation `BUFFERS`."""
    other = {name: tensor * 2 for name, tensor in state.items()}
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in BUFFERS)
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    yield state, False
    yield {"epoch": 7, "optimizer": optimizer, "state_dict": prefixed("module.model.", state)}, False
    yield {"best": other, "last": {"state_dict": state}}, False
    yield {"unaveraged_model_state_dict": other, "model_state_dict": prefixed("module.0.", state)}, False
    yield prefixed("base_model.", state) | {"model_preact_hl1.1.weight": torch.ones(3)}, False
    yield state | prefixed("sub_block1.", other), False
    yield prefixed("module.", state | {"mu": mean, "sigma": std}), True
    yield prefixed("model.", state) | {"normalize.mean": mean, "normalize.std": std}, True
    yield prefixed("1.", state) | {"0.mean": mean.ravel(), "0.std": std.ravel()}, True


@jax.jit
def logits_and_gradient(classifier):
    logits, pull_back = jax.vjp(classifier, IMAGES)
    return logits, pull_back(DIRECTION)[0]


@pytest.mark.parametrize("case", CASES)
def test_every_format_and_wrapping_gives_pytorchs_logits_and_gradients(case, theirs, tmp_path):
    build, name, options, usual = CASES[case]
    network = theirs.randomised(lambda: build(theirs))
    model = arobust.create_model(name, num_classes=10, image_size=16, **options)
    fresh = modules.get_weights(model)
    stored = wrappings(theirs.torch, network.state_dict())
    for checkpoint, has_buffers in itertools.islice(stored, 1 if case in VARIANTS else None):
        expected = theirs.logits_and_gradient(network, IMAGES, *(BUFFERS if has_buffers else usual), DIRECTION)
        theirs.torch.save(checkpoint, tmp_path / "zip.t7")
        theirs.torch.save(checkpoint, tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
        for source in (tmp_path / "zip.t7", tmp_path / "legacy.pth", checkpoint):
            modules.set_weights(model, fresh)
            logits, gradient = logits_and_gradient(modules.as_classifier(arobust.load_weights(model, source)))
            assert relative_error(logits, expected[0]) < 1e-4
            assert relative_error(gradient, expected[1]) < 1e-4


@pytest.mark.parametrize("case", CASES)
def test_a_file_for_another_network_is_told_the_options_that_fit(case, theirs):
    build, name, options, _ = CASES[case]
    model = arobust.create_model("wrn_cifar", num_classes=10, image_size=16, depth=10, width=1)
    with pytest.raises(arobust.UserError, match=f"model.name={name} ") as caught:
        arobust.load_weights(model, build(theirs).state_dict())
    for key in options.keys() - {"shortcut"}:
        assert f"model.options.{key}={str(options[key]).lower()} " in str(caught.value)


def test_a_baseline_of_fixed_size_reads_robustbenchs_names(theirs):
    state = theirs.ResNet(18, 64).state_dict()
    model = arobust.load_weights(arobust.create_model("resnet18_cifar", num_classes=10, image_size=32), state)
    expected = state["layer2.0.shortcut.0.weight"].permute(2, 3, 1, 0)
    np.testing.assert_array_equal(model.network.stages[1][0].shortcut.conv.kernel[...], expected)
