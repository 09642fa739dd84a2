"""The host's half of the driver: it keeps the slots full of the trials that are still open.

It steps from the host, not inside a compiled loop, where XLA on CPU takes many times longer over the
convolutions of a user's own model.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from arobust import devices
from arobust.evaluation import slots as device
from arobust.evaluation.ledger import Ledger
from arobust.evaluation.suites import Stage


class _Programs(NamedTuple):
    predict: Callable
    refill: Callable
    advance: Callable


@functools.cache
def _programs(mesh: Mesh) -> _Programs:
    split = devices.batched(mesh)
    return _Programs(
        jax.jit(lambda classifier, images: classifier(images).astype(jnp.float32), out_shardings=split),
        jax.jit(device.refill, out_shardings=split, donate_argnames="slots"),
        jax.jit(device.advance, out_shardings=split, donate_argnames="slots"),
    )


def choose_batch_size(wanted: int | None, shape: tuple[int, ...], mesh: Mesh) -> int:
    """A multiple of the device count, and no more than the examples need."""
    if wanted is None:
        pixels = 64 * 32 * 32 if devices.is_cpu(mesh) else 1024 * 32 * 32
        wanted = mesh.size * int(np.clip(pixels // (shape[1] * shape[2]), 8, 256))
    return -(-min(wanted, shape[0]) // mesh.size) * mesh.size


class Driver:
    """`images` is anything that gives float pixels for an array of indices."""

    def __init__(
        self, classifier: Partial, images: Any, labels: np.ndarray, *, batch_size: int, seed: int, mesh: Mesh
    ) -> None:
        self.classifier = jax.device_put(classifier, devices.replicated(mesh))
        self.images, self.labels = images, labels
        self.batch_size, self.seed, self.mesh = batch_size, seed, mesh
        self.forward_passes = self.backward_passes = 0
        self._programs = _programs(mesh)

    def pixels(self, examples: np.ndarray) -> np.ndarray:
        return np.asarray(self.images[examples], np.float32)

    def predict(self, pixels: np.ndarray, classifier: Partial | None = None) -> np.ndarray:
        """The logits of at most one batch."""
        padded = np.resize(pixels, (self.batch_size, *pixels.shape[1:]))
        self.forward_passes += self.batch_size
        logits = self._programs.predict(classifier or self.classifier, self._split(padded))
        return np.asarray(logits)[: len(pixels)]

    def run(self, stage: Stage, targets: np.ndarray, ledger: Ledger, on_progress: Callable[[], None]) -> None:
        """Runs the trials of `targets`, a class for each (variant, example), that the ledger shows as open."""
        waiting = ledger.open_trials(stage.name, targets)
        if not waiting.any():
            return
        queue = self._queue(waiting, ledger)
        attack = jax.device_put(stage.attack, devices.replicated(self.mesh))
        # A raw key, since a sharded array of typed keys cannot be donated.
        key = jax.random.fold_in(
            jax.random.PRNGKey(self.seed), zlib.crc32(f"{stage.name} {attack.threat.name}".encode())
        )
        key = jax.device_put(key, devices.replicated(self.mesh))
        orders = self._no_orders()
        slots = jax.tree.map(self._zeros, device.blank(attack, key, orders))
        busy = np.zeros(self.batch_size, bool)
        # Waiting for a few free slots costs less than refilling at every step, and a look at an accelerator
        # stalls it.
        least_refill, steps_per_look = max(self.batch_size // 16, 1), 1 if devices.is_cpu(self.mesh) else 3
        while True:
            free = np.flatnonzero(~busy)
            if len(free) >= least_refill and (trials := list(itertools.islice(queue, len(free)))):
                orders = self._load(orders._replace(keep=busy), free[: len(trials)], trials, targets)
                slots = self._programs.refill(attack, key, slots, self._split(orders))
                busy = busy | orders.load
            if not busy.any():
                return
            for _ in range(steps_per_look):
                slots = self._programs.advance(self.classifier, attack, slots)
            self.forward_passes += steps_per_look * self.batch_size
            self.backward_passes += steps_per_look * self.batch_size * attack.uses_gradient
            closed = np.flatnonzero(busy & ~np.array(slots.status.open))
            if closed.size:
                status = jax.tree.map(np.array, slots.status)
                found = np.array(slots.adversarial) if status.broken[closed].any() else None
                for slot in closed:
                    outcome = device.Status(*(field[slot] for field in status))
                    image = found[slot] if found is not None and outcome.broken else None
                    ledger.record(stage.name, orders.variant[slot], orders.example[slot], outcome, image)
                # Once an example has fallen, its other trials are moot.
                busy = busy & status.open & ledger.standing[orders.example]
                on_progress()

    @staticmethod
    def _queue(waiting: np.ndarray, ledger: Ledger) -> Iterator[tuple[int, int]]:
        """Variant by variant, so that most examples fall before their later trials start."""
        for variant, row in enumerate(waiting):
            for example in np.flatnonzero(row):
                if ledger.standing[example]:
                    yield variant, example

    def _no_orders(self) -> device.Orders:
        no, zero = np.zeros(self.batch_size, bool), np.zeros(self.batch_size, np.int32)
        images = np.zeros((self.batch_size, *self.images.shape[1:]), np.float32)
        return device.Orders(no, no, images, zero, zero, zero, zero)

    def _load(
        self, orders: device.Orders, free: np.ndarray, trials: list[tuple[int, int]], targets: np.ndarray
    ) -> device.Orders:
        # Copies, because a CPU device may still be reading the last orders in place.
        orders = device.Orders(*(field.copy() for field in orders))
        variants, examples = np.array(trials).T
        orders.load[:], orders.load[free] = False, True
        orders.image[free], orders.label[free] = self.pixels(examples), self.labels[examples]
        orders.target[free], orders.example[free], orders.variant[free] = (
            targets[variants, examples],
            examples,
            variants,
        )
        return orders

    def _zeros(self, like: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(like.shape, like.dtype, device=devices.batched(self.mesh))

    def _split(self, batch: Any) -> Any:
        return jax.device_put(batch, devices.batched(self.mesh))
