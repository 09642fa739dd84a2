import jax
import numpy as np
import pytest

import arobust
from arobust import data
from arobust.adapters import modules
from arobust.models import pytorch, zoo
from tests.helpers import relative_error
from tests.models.expected import gradient_tolerance
from tests.rotation import in_rotation

WITH_EQUIVALENT = [name for name, entry in zoo.MODELS.items() if entry.pytorch_names]


@pytest.fixture
def equivalents():
    """Imports PyTorch and timm only when a test needs them, since that is slow."""
    return pytest.importorskip("benchmarks.equivalents", reason="needs the `torch` extra")


@pytest.mark.parametrize("name", in_rotation(WITH_EQUIVALENT, 4, always=["pvtv2_b1_cifar"]))
def test_logits_and_input_gradients_are_the_equivalents(name, equivalents):
    size = zoo.find(name).image_size
    # Two images: on one, PyTorch 2.14's gradient of LeViT disagrees with its own finite differences.
    images = np.random.default_rng(0).random((2, size, size, 3), np.float32)
    (ours, theirs), entry = equivalents.random_pair(name), zoo.find(name)
    logits, gradients = equivalents.relative_errors(ours, theirs, images)
    assert logits < 1e-4
    assert gradients < gradient_tolerance(entry.family)
    exported = pytorch.to_state_dict(
        jax.device_get(modules.get_weights(ours.network)), entry.pytorch_names, entry.family
    )
    assert exported.keys() == (state := theirs.network.state_dict()).keys()
    assert all(np.array_equal(exported[key], state[key]) for key in state)


@pytest.mark.slow
def test_pretrained_resnet50_gives_timms_logits(equivalents, real_data):
    timm = pytest.importorskip("timm")
    name, model = "timm/resnet50.a1_in1k", arobust.create_model("resnet50", num_classes=1000, image_size=224)
    try:
        reference = timm.create_model(f"hf_hub:{name}", pretrained=True).eval().requires_grad_(False)
    except OSError as error:
        pytest.skip(f"needs Hugging Face: {error}")
    arobust.load_weights(model, name)
    sample = data.load_split("imagenette", str(real_data), "test").first(20)
    images = data.EvaluationImages(sample, 224, 0.875)[:]
    mean, std = (np.float32(reference.pretrained_cfg[key]) for key in ("mean", "std"))
    logits = np.asarray(model(images))
    assert relative_error(logits, reference(equivalents.to_torch((images - mean) / std)).numpy()) < 1e-4
    assert (logits.argmax(-1) == np.array([0, 217, 482, 491, 497, 566, 569, 571, 574, 701])[sample.labels]).mean() > 0.5
