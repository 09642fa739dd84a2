"""PGD training, TRADES, MART and AWP, written again in PyTorch from their papers. Only the starting noise is shared."""

import copy
import math

import jax
import numpy as np
import pytest

import arobust
from arobust.adapters import modules
from arobust.config.schema import OptimizerSettings
from arobust.training.step import step_keys
from tests.helpers import relative_error
from tests.training.helpers import BATCH, IMAGES, LABELS, changed, make_plan, take_steps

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
        (g,) = torch.autograd.grad(F.cross_entropy(net(v), y) if method != "trades" else kl(net, x, v), v)
        if settings.norm == "linf":
            v = (v.detach() + settings.relative_step_size * eps * g.sign()).clamp(x - eps, x + eps).clamp(0, 1)
        else:
            v = (v.detach() + 2 * eps / settings.steps * F.normalize(g.flatten(1)).view_as(g)).clamp(0, 1)
            v = x + (v - x).renorm(2, 0, eps)
    return v


def mart(net, x, v, y):
    p, q = F.softmax(net(x), 1), F.softmax(net(v), 1)
    rival = q.scatter(1, y[:, None], 0).max(1).values
    divergence = (p * (p / q).log()).sum(1) * (1.0000001 - p[range(len(y)), y])
    return F.nll_loss(q.log(), y) - (1.0001 - rival).log().mean() + 6 * divergence.mean()


def training_loss(net, x, v, y, method):
    if method == "mart":
        return mart(net, x, v, y)
    return F.cross_entropy(net(v), y) if method != "trades" else F.cross_entropy(net(x), y) + 6 * kl(net, x, v)


def weight_perturbation(net, gamma, *batch):
    """Pairs of a kernel and its move. The gradient is a copy's, whose running statistics are thrown away."""
    twin = copy.deepcopy(net)
    slopes = torch.autograd.grad(training_loss(twin, *batch), list(twin.parameters()))
    pairs = zip(net.parameters(), slopes, strict=True)
    return [(w, gamma * w.detach().norm() * g / g.norm()) for w, g in pairs if w.ndim > 1]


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
        ("mart", "linf", 0.05, "sgd", 1e-3),
        ("pgd+awp", "linf", 0.05, "sgd", 1e-3),
        ("trades+awp", "linf", 0.05, "sgd", 1e-3),
    ],
)
def test_losses_and_statistics_match(method, norm, eps, optimizer_name, tolerance):
    settings = OptimizerSettings(optimizer_name, learning_rate=1e-3, warmup_fraction=0.5, weight_decay=0.5)
    method, gamma = method.removesuffix("+awp"), 0.01 * method.endswith("+awp")
    plan = changed(make_plan(method, settings, norm=norm, eps=eps), awp_gamma=gamma)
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
        moves = weight_perturbation(net, gamma, x, v, y, method)
        for weight, move in moves:
            weight.data += move
        loss = training_loss(net, x, v, y, method)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for weight, move in moves:
            weight.data -= move
        expected.append(loss.item())

    assert [metrics["loss"] for metrics in history] == pytest.approx(expected, rel=tolerance)
    assert relative_error(state.buffers["network.convs.2.norm.var"], net.trunk[7].running_var.numpy()) < tolerance
    assert relative_error(state.params["network.head.kernel"], net.top[2].weight.detach().numpy().T) < tolerance
