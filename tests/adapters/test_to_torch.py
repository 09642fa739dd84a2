"""Our networks as PyTorch modules."""

import copy

import jax
import numpy as np
import pytest

import arobust
from arobust.cli import main
from tests.helpers import relative_error

torch = pytest.importorskip("torch", reason="needs the `torch` extra")


def test_logits_and_gradients_are_jaxs_at_any_batch_size():
    network = arobust.create_model("small_cnn", num_classes=10, image_size=8)
    module, pixels = copy.deepcopy(arobust.to_torch(network)), np.random.default_rng(0).random((4, 8, 8, 3), np.float32)
    expected, gradient = jax.jit(lambda x: (network(x), jax.grad(lambda x: network(x)[:, 3].sum())(x)))(pixels)
    assert next(module.parameters()).device.type == "cpu" and arobust.to_torch(module) is module
    for count in (3, 4):
        images = torch.tensor(pixels[:count]).permute(0, 3, 1, 2).requires_grad_()
        logits = module(images)
        torch.autograd.grad(logits[:, 0].sum(), images, retain_graph=True)  # as FAB does, for each class
        [found] = torch.autograd.grad(logits[:, 3].sum(), images)
        assert relative_error(logits.detach().numpy(), expected[:count]) < 1e-5
        assert relative_error(found.permute(0, 2, 3, 1).numpy(), gradient[:count]) < 1e-4 and found.is_contiguous()
    with pytest.raises(arobust.UserError, match="batch, channels, height, width"):
        module(torch.tensor(pixels))


@pytest.mark.exhaustive
def test_the_authors_autoattack_leaves_as_many_images_as_ours(tmp_path, one_device, optimised):
    pyautoattack = pytest.importorskip("pyautoattack")
    assert main(["train", "--config=quickstart", f"--workdir={tmp_path}"]) == 0
    network, (images, labels) = arobust.load_model(tmp_path), arobust.load_data("digits", examples=100)
    ours = arobust.evaluate(network, images, labels, eps={"linf": 0.2}).robust.sum()
    module = arobust.to_torch(network)
    task = torch.tensor(images[:]).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    attacked, _ = pyautoattack.AutoAttack(module, norm="Linf", eps=0.2, seed=0).run_standard_evaluation(*task)
    print(ours, theirs := int((module(attacked).argmax(1) == task[1]).sum()))
    assert 10 < ours < 90 and abs(theirs - ours) <= 1
