"""Checks what is made of a state dict's wrappings and misfits. NumPy arrays stand for PyTorch's tensors."""

import functools

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import arobust
from arobust.adapters import modules
from arobust.config import parsing
from arobust.models import pytorch, zoo
from arobust.weights import loading, weight_files

SMALL = {"depth": 10, "width": 1}
HALF, QUARTER = np.full((1, 3, 1, 1), 0.5), np.full((1, 3, 1, 1), 0.25)


def network(name="wrn_cifar", **options):
    """Builds a network whose weights are only shapes until they are loaded."""
    create = functools.partial(arobust.create_model, name, num_classes=10, image_size=8, **SMALL | options)
    model = nnx.eval_shape(create)
    mean, std = zoo.default_statistics(name, 10)
    modules.set_weights(model, {"mean": np.float32(options.get("mean", mean)), "std": np.float32(std)})
    return model


@functools.cache
def state(name="wrn_cifar"):
    renames, tensors = zoo.find(name).robustbench.names, {}
    for path, weight in modules.get_weights(network(name).network).items():
        tensors[pytorch.state_dict_name(path, renames)] = np.ones(weight.shape[::-1], np.float32)
    return tensors


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in state().items()}


@pytest.fixture(scope="module")
def model():
    """A network for the tests in which nothing is loaded."""
    return network()


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (lambda: state() | {"gate.alpha": HALF}, r"(?s)no place for gate\.alpha.*layers that this network lacks"),
        (lambda: state() | {"mu": HALF}, "no place for mu"),
        (lambda: state() | {"mu": HALF * 255, "sigma": HALF * 255}, "mu and sigma .* not a mean and a deviation"),
        (lambda: state() | {"mean": np.zeros((3, 8, 8)), "std": HALF}, "not a mean and a deviation"),
        (lambda: state() | {"fc.extra": "text"}, "'fc.extra' is a str"),
        (lambda: prefixed("0.") | {"1.fc.bias": np.zeros(10)}, "more than one network"),
        (lambda: prefixed("backbone.") | {"gate.alpha": HALF}, "behind a prefix"),
        (lambda: {"teacher": state(), "student": state()}, "several networks.*teacher, student"),
        (lambda: {"epoch": 3}, "no state dict .* only the keys epoch"),
        (lambda: {"vit.embeddings.cls_token": HALF}, "`transformers`"),
        (lambda: [1], "a path, a Hugging Face name or a state dict, not a list"),
        (
            lambda: {"features.0.weight": HALF},
            r"(?s)Their names: features\.0\.weight\nOur names: +block1.*another family.*evaluate\(torch_module",
        ),
    ],
)
def test_what_does_not_fit_is_explained(model, checkpoint, message):
    with pytest.raises(arobust.UserError, match=message):
        arobust.load_weights(model, checkpoint())


def test_the_notes_say_what_the_file_cannot(caplog):
    arobust.load_weights(network(), {"best": state(), "last": state()})
    assert "the mean 0, 0, 0 and the deviation 1, 1, 1" in caplog.text
    assert "last is used, and not best" in caplog.text
    arobust.load_weights(network("preactresnet_cifar"), state("preactresnet_cifar"))
    assert "does not record its shortcut" in caplog.text


def test_buffers_bring_the_normalisation_and_change_the_hash(tmp_path):
    def start(tensors):
        save_file(tensors, tmp_path / "w.safetensors")
        settings = parsing.to_settings({"model.weights": str(tmp_path / "w.safetensors"), "train.epochs": 0})
        return loading.start_from(network(mean=(0.4, 0.4, 0.4)), settings, list("0123456789"))

    plain, buffered = start(state()), start(state() | {"mu": HALF, "sigma": QUARTER})
    assert (plain.has_normalisation, buffered.has_normalisation) == (False, True)
    assert start(prefixed("module.")).sha256 == plain.sha256 != buffered.sha256


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"name": "wrn_cifar"}, {"name": "dm_wrn_cifar"}),
        ({"name": "preactresnet_cifar"}, {"name": "preactresnet_cifar", "shortcut": "raw"}),
    ],
)
def test_our_own_weights_do_not_fit_a_variant_that_computes_something_else(one, other):
    with pytest.raises(arobust.UserError, match="does not fit"):
        modules.check_fit(modules.get_weights(network(**one)), modules.get_weights(network(**other)), "It")


NORMALISER = {"new_mean": HALF, "new_std": QUARTER}
WRAPPED = {
    "MadryLab": lambda: {
        "model": prefixed("module.model.")
        | prefixed("module.attacker.model.")
        | {
            f"module.{at}.{name}": each
            for at in ("normalizer", "attacker.normalize")
            for name, each in NORMALISER.items()
        }
    },
    "Lightning": lambda: {"state_dict": prefixed("_forward_module.net._orig_mod.") | {"criterion.weight": np.ones(10)}},
    "AveragedModel": lambda: prefixed("module.") | {"n_averaged": np.array(7)},
    "counted by thop": lambda: state() | {"total_ops": np.ones(1), "fc.total_params": np.ones(1), "epoch": 3},
    "checkpointed": lambda: {name.replace("r.0.", "r.0._checkpoint_wrapped_module."): x for name, x in state().items()},
    "pruned": lambda: (
        {name.replace("fc.bias", "fc.bias_orig"): x for name, x in state().items()}
        | {"fc.bias_mask": np.ones(10, np.float32)}
    ),
}


@pytest.mark.parametrize("kind", WRAPPED)
def test_wrappers_and_leftovers_are_removed(kind):
    found = weight_files.from_checkpoint(WRAPPED[kind](), "it")
    np.testing.assert_equal(found.tensors, state())
    assert found.normalisation == (([0.5] * 3, [0.25] * 3) if kind == "MadryLab" else None)
