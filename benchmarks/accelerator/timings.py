"""Times training and the attack suites, beside PyTorch if it is installed. Each function yields lines to print."""

import contextlib
import copy
import importlib.util
import io
import logging
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import arobust
from arobust.adapters import modules
from arobust.models import zoo
from benchmarks import jax_work, timing
from benchmarks.accelerator import turns

_STEPS = {"full": 15, "small": 2}
_ROUNDS = 3


def machine() -> Iterator[str]:
    yield timing.describe_machine(*(["torch"] if _has_pytorch() else []))
    if not _has_pytorch():
        yield "PyTorch is not compared. That needs the extra `torch`, built for this device."


def _has_pytorch() -> bool:
    if not all(map(importlib.util.find_spec, ("torch", "torchvision", "timm"))):
        return False
    import torch

    return jax.default_backend() == "cpu" or (jax.default_backend() == "gpu" and torch.cuda.is_available())


def _modes(scale: str) -> tuple[str, ...]:
    return ("eager", "compiled")[: 2 if scale == "full" else 1] if _has_pytorch() else ()


def _pair(name: str) -> tuple[Any, Any]:
    """Returns our network, and its PyTorch equivalent or None."""
    if not (_has_pytorch() and zoo.find(name).pytorch_names):
        return arobust.create_model(name, num_classes=10, image_size=zoo.find(name).image_size), None
    from benchmarks import equivalents

    logging.getLogger("arobust").setLevel(logging.ERROR)
    return equivalents.random_pair(name)


def _compared(title: str, seconds: dict[str, float]) -> str:
    ours = seconds.pop("arobust")
    rivals = (
        f"; PyTorch {mode} {1000 * each:,.1f} ms, {each / ours:.2f} times as long" for mode, each in seconds.items()
    )
    return f"{title}: {1000 * ours:,.1f} ms{''.join(rivals)}"


def training(scale: str, name: str, dtype: str) -> Iterator[str]:
    """Times an iteration of the training attack, and a whole step."""
    size, steps, rng = zoo.find(name).image_size, _STEPS[scale], np.random.default_rng(0)
    count = 4 if scale == "small" else 128 if size == 32 else 32
    batch = rng.random((count, size, size, 3), np.float32), rng.integers(10, size=count, dtype=np.int32)
    with turns.preparing():
        model, equivalent = _pair(name)
        model.dtype = jnp.dtype(dtype)
        model.fused_attention = dtype == "bfloat16"
        iteration = {"arobust": jax_work.attack(model, *batch, steps)}
        step: dict[str, jax_work.Work] = {"arobust": jax_work.fixed_step(model, *batch, steps)}
        for mode in _modes(scale):
            from benchmarks.torch_work import Contender

            rival = Contender(equivalent, *batch, compiled=mode == "compiled", dtype=dtype)
            iteration[mode], step[mode] = rival.attack(steps), rival.pgd_step(steps)
        for work in (iteration, step):
            timing.time_in_turns(work, 1)
    with turns.measuring():
        for title, work, calls in (("an iteration", iteration, steps), (f"a step of {steps} iterations", step, 1)):
            times = timing.time_in_turns(work, _ROUNDS)
            seconds = {who: statistics.median(each) / calls for who, each in times.items()}
            yield _compared(f"{name}, {dtype}, batch {count}, {title}", seconds)


def suite(scale: str, name: str) -> Iterator[str]:
    """Times a suite on a ResNet-18 with random weights, at a radius that every image withstands.

    PyTorch's side is `pyautoattack` for `autoattack`, and arobust with the live module for `fast`.
    """
    network, count = ("small_cnn", 2) if scale == "small" else ("resnet18_cifar", 256 if name == "fast" else 32)
    images = np.random.default_rng(0).random((count, 32, 32, 3), np.float32)
    with turns.preparing():
        model, equivalent = _pair(network)
        labels, eps = _labels_and_safe_radius(model, images)
        work = {"arobust": partial(_evaluate, model, images, labels, name)}
        for mode in _modes(scale) if equivalent else ():
            if name == "fast" or importlib.util.find_spec("pyautoattack"):
                work[mode] = _in_pytorch(equivalent, images, labels, name, compiled=mode == "compiled")
        if scale == "full":
            work["arobust"](eps)  # compiles every stage
            for mode in work.keys() - {"arobust"}:
                work[mode](0.5)  # At this radius the first attack breaks everything.
    with turns.measuring():
        seconds = {who: timing.time_once(partial(each, eps)) / count for who, each in work.items()}
        yield _compared(f"{name} on {network}, for each of {count} images", seconds)


def _labels_and_safe_radius(model: Any, images: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the model's own answers, and a quarter of the least radius at which one would change if it were linear.

    At a far smaller radius, rounding would hide the gradient from `fast`, which would then run all of AutoAttack.
    """

    def margins(images: jax.Array, classifier: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        best, classes = jax.lax.top_k(classifier(images), 2)
        return (margin := best[:, 0] - best[:, 1]).sum(), (margin, classes[:, 0])

    gradient, (margin, labels) = jax.jit(jax.grad(margins, has_aux=True))(images, modules.as_classifier(model))
    return np.asarray(labels), min(float((margin / jnp.abs(gradient).sum((1, 2, 3))).min()) / 4, 8 / 255)


def _evaluate(model: Any, images: Any, labels: Any, name: str, eps: float) -> object:
    with contextlib.redirect_stderr(io.StringIO()):  # the progress bars
        return arobust.evaluate(model, images, labels, eps={"linf": eps}, suite=name)


def _in_pytorch(equivalent: Any, images: np.ndarray, labels: np.ndarray, name: str, *, compiled: bool) -> Any:
    import torch

    from benchmarks import equivalents

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    module, inputs = copy.deepcopy(equivalent).to(device), equivalents.to_torch(images).to(device)
    if compiled:
        module.compile(dynamic=True)  # Both attacks drop the images that they have broken.
    if name == "fast":
        return partial(_evaluate, module, inputs, labels, name)
    import pyautoattack

    def attack(eps: float) -> object:
        adversary = pyautoattack.AutoAttack(module, norm="Linf", eps=eps, seed=0, version="standard", device=device)
        return adversary.run_standard_evaluation(inputs, torch.tensor(labels, device=device).long())

    return attack
