"""What is timed of arobust: the very programs that training runs. Each function gives a call that blocks until done."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from arobust.adapters import modules
from arobust.adapters.feedback import query
from arobust.adapters.microbatches import count_microbatches, in_microbatches
from arobust.attacks.base import Trial, batch_loss, example_keys, run_steps
from arobust.attacks.projected_gradient import Pgd
from arobust.attacks.threats import Linf
from arobust.config.schema import AttackSettings, OptimizerSettings, TrainSettings
from arobust.kernels.loops import for_attack
from arobust.runtime import devices
from arobust.training import step
from arobust.training.plan import TrainingPlan

EPS = 8 / 255
Work = Callable[[], object]


def _mesh() -> Any:
    """The whole CPU, or one accelerator."""
    return devices.data_mesh(jax.devices()[: None if jax.default_backend() == "cpu" else 1])


def _inputs(model: Any, images: np.ndarray, labels: np.ndarray, steps: int) -> Any:
    keys = example_keys(jax.random.key(0), jnp.arange(len(images)))
    shared = jax.device_put(
        (modules.as_classifier(model), Pgd(Linf(EPS), steps, EPS / 10)), devices.replicated(_mesh())
    )
    return *shared, *jax.device_put((images, labels, keys), devices.batched(_mesh()))


def attack(model: Any, images: np.ndarray, labels: np.ndarray, steps: int) -> Work:
    inputs, microbatches = _inputs(model, images, labels, steps), count_microbatches(images.shape, _mesh())

    def perturb(classifier: Any, rule: Pgd, images: jax.Array, labels: jax.Array, keys: jax.Array) -> jax.Array:
        fast = for_attack(classifier, images, _mesh())
        return in_microbatches(partial(run_steps, fast, rule), Trial(images, labels, labels, keys), microbatches)

    compiled = jax.jit(perturb, compiler_options=devices.compiler_options(_mesh()))
    return lambda: compiled(*inputs).block_until_ready()


def attack_from_host(model: Any, images: np.ndarray, labels: np.ndarray, steps: int) -> tuple[Work, float]:
    """The same iterations outside any compiled loop, and XLA's count of the operations in one of them."""
    microbatches = count_microbatches(images.shape, _mesh())
    classifier, rule, part, targets, keys = _inputs(model, images[::microbatches], labels[::microbatches], steps)
    trials = Trial(part, targets, targets, keys)

    def iterate(classifier: Any, rule: Pgd, trials: Trial, states: Any) -> Any:
        return jax.vmap(rule.update)(states, trials, query(classifier, batch_loss(rule, trials), states.point))

    start = jax.device_put(jax.vmap(rule.init)(trials), devices.batched(_mesh()))
    lowered: Any = jax.jit(iterate, out_shardings=devices.batched(_mesh())).lower(classifier, rule, trials, start)
    compiled = lowered.compile(devices.compiler_options(_mesh()))

    def work() -> object:
        states = start
        for _ in range(microbatches * steps):
            states = compiled(classifier, rule, trials, states)
        return jax.block_until_ready(states)

    return work, microbatches * float(lowered.cost_analysis()["flops"])


def training_step(
    model: Any, images: np.ndarray, labels: np.ndarray, method: Any, most_steps: int
) -> tuple[Callable[[int], object], float]:
    """A whole step with any number of attack iterations, and the seconds that tracing and compiling it took.

    Warm-up adds one iteration with each training step, so the step counter chooses their number without compiling.
    """
    train = TrainSettings(method, batch_size=len(images))
    warming_up = AttackSettings(steps=most_steps, warmup_epochs=most_steps)
    plan = TrainingPlan(0, 1, train, OptimizerSettings(), warming_up, image_size=images.shape[1], classes=10)
    state = step.initial_state(model, plan, _mesh())
    batch = jax.device_put(((255 * images).astype(np.uint8), labels), devices.batched(_mesh()))
    start = time.perf_counter()
    compiled = step.compile_step(model, plan, _mesh()).lower(state, *batch).compile()

    def work(steps: int) -> object:
        nonlocal state
        counter = jax.device_put(np.int32(steps - 1), devices.replicated(_mesh()))
        state, metrics = compiled(state._replace(step=counter), *batch)
        assert metrics["attack_steps"] == steps
        return jax.block_until_ready(state)

    return work, time.perf_counter() - start


def fixed_step(model: Any, images: np.ndarray, labels: np.ndarray, steps: int) -> Work:
    """A whole PGD step without warm-up, whose attack an accelerator runs without waiting for the host."""
    sections = TrainSettings(batch_size=len(images)), OptimizerSettings(), AttackSettings(steps=steps)
    plan = TrainingPlan(0, 1, *sections, image_size=images.shape[1], classes=10)
    state, compiled = step.initial_state(model, plan, _mesh()), step.compile_step(model, plan, _mesh())
    batch = jax.device_put(((255 * images).astype(np.uint8), labels), devices.batched(_mesh()))

    def work() -> object:
        nonlocal state
        state, _ = compiled(state, *batch)
        return jax.block_until_ready(state)

    return work


def matrix_product_rate() -> float:
    """In float32 operations per second, at best."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    product, matrix, best = jax.jit(jnp.matmul), jnp.ones((side, side)), np.inf
    for _ in range(12):
        start = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best
