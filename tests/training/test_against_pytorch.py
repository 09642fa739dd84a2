"""PGD training and TRADES, written again in PyTorch from their papers. Only the starting noise is shared."""

import math

import jax
import numpy as np
import pytest

import arobust
from arobust.config.schema import OptimizerSettings
from arobust.runtime import modules
from arobust.training.step import step_keys
from tests.helpers import relative_error
from tests.training.helpers import BATCH, IMAGES, LABELS, make_plan, take_steps

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
nn, F = torch.nn, torch.nn.functional


def nchw(array):
    return torch.tensor(np.asarray(array, np.float32)).permute(0, 3, 1, 2)


class SmallCnn(nn.Module):
    def __init__(self, weights):
        super().__init__()
        given = {name.removeprefix("network."): torch.tensor(np.asarray(w)) for name, w in weights.items()}
        self.mean, self.std = given["mean"].view(3, 1, 1), given["std"].view(3, 1, 1)
        self.trunk = nn.Sequential()
        for index, (inputs, outputs, stride) in enumerate([(3, 16, 1), (16, 32, 2), (32, 64, 2)]):
            conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            conv.weight.data = given[f"convs.{index}.conv.kernel"].permute(3, 2, 0, 1).contiguous()
            self.trunk.extend([conv, nn.BatchNorm2d(outputs), nn.ReLU()])
        self.top = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
        for dense, name in ((self.top[0], "hidden"), (self.top[2], "head")):
            dense.weight.data, dense.bias.data = given[f"{name}.kernel"].T.contiguous(), given[f"{name}.bias"]

    def forward(self, x):
        return self.top(self.trunk((x - self.mean) / self.std).permute(0, 2, 3, 1).flatten(1))


def kl(net, x, v):
    return F.kl_div(F.log_softmax(net(v), 1), F.softmax(net(x), 1), reduction="batchmean")


def attack(net, x, y, keys, method, settings):
    eps = settings.eps
    if method == "pgd":
        v = (x + eps * nchw([jax.random.uniform(key, (8, 8, 3), minval=-1) for key in keys])).clamp(0, 1)
    else:
        v = x + 0.001 * nchw([jax.random.normal(key, (8, 8, 3)) for key in keys])
    for _ in range(settings.steps):
        v.requires_grad_()
        (g,) = torch.autograd.grad(F.cross_entropy(net(v), y) if method == "pgd" else kl(net, x, v), v)
        if settings.norm == "linf":
            v = (v.detach() + settings.relative_step_size * eps * g.sign()).clamp(x - eps, x + eps).clamp(0, 1)
        else:
            v = (v.detach() + 2 * eps / settings.steps * F.normalize(g.flatten(1)).view_as(g)).clamp(0, 1)
            v = x + (v - x).renorm(2, 0, eps)
    return v


# An attack is not continuous: rounding flips the sign of a few near-zero gradients, or a ReLU. Adam magnifies that.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "norm", "eps", "optimizer_name", "tolerance"),
    [
        ("vanilla", "linf", 0.0, "adamw", 1e-5),
        ("pgd", "linf", 0.05, "sgd", 1e-4),
        ("pgd", "linf", 0.05, "adamw", 1e-2),
        ("trades", "linf", 0.05, "sgd", 1e-3),
        ("trades", "l2", 0.5, "sgd", 1e-3),
    ],
)
def test_losses_and_statistics_match(method, norm, eps, optimizer_name, tolerance):
    settings = OptimizerSettings(optimizer_name, learning_rate=1e-3, warmup_fraction=0.5, weight_decay=0.5)
    plan = make_plan(method, settings, norm=norm, eps=eps)
    model = arobust.create_model("small_cnn", num_classes=10, image_size=8)
    state, history = take_steps(model, plan, steps=4)

    net, expected = SmallCnn(modules.get_weights(model)), []
    if optimizer_name == "adamw":
        optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.5)
    else:
        optimizer = torch.optim.SGD(net.parameters(), momentum=0.9, weight_decay=0.5)
    rates = [5e-4, 1e-3, *(5e-6 + (1e-3 - 5e-6) * (1 + math.cos(math.pi * i / 3)) / 2 for i in (1, 2))]
    for step, rate in enumerate(rates):
        x, y = nchw(IMAGES[step]) / 255, torch.tensor(LABELS[step]).long()
        v = attack(net.eval(), x, y, step_keys(plan.seed, step, BATCH)[0], method, plan.attack)
        net.train()
        loss = F.cross_entropy(net(v), y) if method != "trades" else F.cross_entropy(net(x), y) + 6 * kl(net, x, v)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    assert [metrics["loss"] for metrics in history] == pytest.approx(expected, rel=tolerance)
    assert relative_error(state.buffers["network.convs.2.norm.var"], net.trunk[7].running_var.numpy()) < tolerance
    assert relative_error(state.params["network.head.kernel"], net.top[2].weight.detach().numpy().T) < tolerance
