"""Checks that the default device computes what a CPU does. Each function yields a line for each finding."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import arobust
from arobust.adapters import modules
from arobust.evaluation.engine.slots import DECISIVE_MARGIN
from arobust.models import zoo
from arobust.runs import checkpoint_files
from arobust.runs.directory import RunDirectory

FAILED = "FAILED"

_LOGIT_TOLERANCE = 2e-4
_GRADIENT_TOLERANCE = 5e-2  # Rounding flips ReLUs, and each flip moves a deep network's gradient by about 1e-3.
_DUAL_ORDERS = {"linf": 1, "l2": 2, "l1": np.inf}


def finding(holds: Any, text: str) -> str:
    return f"{'ok' if holds else FAILED}: {text}"


def relative_error(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _random_network(name: str) -> Any:
    """Returns a network with noise on every vector and zero matrix, since a fresh zero head would hide mistakes."""
    with jax.default_device(jax.devices("cpu")[0]):
        model, rng = arobust.create_model(name, num_classes=10, image_size=32), np.random.default_rng(0)
    weights = jax.device_get(modules.get_weights(model, nnx.Param))
    plain = {key: value for key, value in weights.items() if value.ndim == 1 or not value.any()}
    noisy = {key: value + rng.uniform(-0.1, 0.1, value.shape).astype(value.dtype) for key, value in plain.items()}
    modules.set_weights(model, modules.get_weights(model) | noisy)
    return model


def _answer(model: Any, device: jax.Device) -> tuple[np.ndarray, np.ndarray]:
    """Returns the logits of some random images, and the input gradient of a random weighted sum of them."""
    rng = np.random.default_rng(1)
    inputs = modules.as_classifier(model), rng.random((4, 32, 32, 3), np.float32), rng.standard_normal((4, 10), "f")

    def both(classifier: Any, images: jax.Array, mix: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, pull_back = jax.vjp(classifier, images)
        return logits, pull_back(mix)[0]

    precision = "highest" if model.dtype == jnp.float32 else None
    with jax.default_matmul_precision(precision):
        return jax.device_get(jax.jit(both)(*jax.device_put(inputs, device)))


def against_the_cpu(name: str) -> Iterator[str]:
    """Compares a network's logits and gradients with the CPU's, and its fused attention with the plain."""
    model, device = _random_network(name), jax.devices()[0]
    found, expected = _answer(model, device), _answer(model, jax.devices("cpu")[0])
    logits, gradients = map(relative_error, found, expected)
    ties = np.max(np.abs(found[0] - expected[0]).max(1) / np.abs(expected[0]).max(1)) / DECISIVE_MARGIN
    yield finding(
        logits < _LOGIT_TOLERANCE and gradients < _GRADIENT_TOLERANCE,
        f"{name} differs from the CPU by {logits:.0e} in its logits ({ties:.2f} of the tie that `verify` allows) and "
        f"{gradients:.0e} in its gradients",
    )
    model.dtype = jnp.dtype("bfloat16")
    if zoo.uses_fused_attention(model, 32):
        plain = list(map(relative_error, _answer(model, device), expected))
        model.fused_attention = True
        fused = list(map(relative_error, _answer(model, device), expected))
        yield finding(
            all(ours < 2 * theirs + 0.01 for ours, theirs in zip(fused, plain, strict=True)),
            "{} in bfloat16 differs from float32 by {:.0e} and {:.0e} with fused attention, and {:.0e} and {:.0e} "
            "without".format(name, *fused, *plain),
        )


def closed_form_radii(*suites: str) -> Iterator[str]:
    """Attacks a linear model at a radius that some of its images withstand, and compares with the exact answer."""
    rng = np.random.default_rng(0)
    weights, images = rng.standard_normal((108, 5), np.float32), rng.uniform(0.45, 0.55, (64, 6, 6, 3)).astype("f")

    def model(images: Any) -> Any:
        return (images.reshape(len(images), -1) - 0.5) @ weights

    logits = model(images)
    labels, gaps = logits.argmax(-1), logits.max(-1, keepdims=True) - logits
    for norm, dual in _DUAL_ORDERS.items():
        slopes = np.linalg.norm(weights.T[labels, None] - weights.T, dual, axis=-1)
        radii = np.where(slopes > 0, gaps / (slopes + 1e-30), np.inf).min(-1)
        eps = float(np.median(radii))
        is_clear = np.abs(radii / eps - 1) > 0.02
        for suite in suites:
            robust = arobust.evaluate(model, images, labels, eps={norm: eps}, suite=suite).robust
            wrong = int((robust != (radii > eps))[is_clear].sum())
            yield finding(not wrong, f"{suite} in {norm} gets {wrong} of {is_clear.sum()} closed-form verdicts wrong")


def life_of_a_run() -> Iterator[str]:
    """Trains on the digits with worker processes, is killed, resumes, evaluates, and verifies here and on a CPU."""
    with tempfile.TemporaryDirectory() as folder:
        run, command = RunDirectory(Path(folder)), [sys.executable, "-m", "arobust", f"--workdir={folder}"]
        options = {"train.epochs": 6, "train.checkpoint_every_epochs": 1, "train.monitor_every_epochs": 0}
        options |= {"data.workers": 1, "eval.examples": 100}
        flags = ["--config=quickstart", "--config.eval.suite=pgd", *(f"--config.{k}={v}" for k, v in options.items())]
        with subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as first:
            while first.poll() is None and not checkpoint_files.saved_steps(run.checkpoints):
                time.sleep(0.01)
            first.kill()
        yield _outcome("a run that was killed after its first checkpoint carries on", [*command, *flags])
        if results := run.evaluations.read_main():
            clean, robust = results.accuracy["clean"], results.accuracy["pgd_linf"]
            yield finding(0.3 < robust < clean, f"it reaches {clean:.0%} clean and {robust:.0%} under PGD")
            yield _outcome("`verify` passes", [*command, "verify"])
            if not results.devices.endswith("cpu"):  # Asking JAX would claim the device.
                yield _outcome("`verify` passes on the CPU", ["env", "JAX_PLATFORMS=cpu", *command, "verify"])


def _outcome(claim: str, command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    return finding(not done.returncode, claim) + (f"\n{done.stdout}{done.stderr[-3000:]}" if done.returncode else "")
