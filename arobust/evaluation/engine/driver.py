"""Runs a stage's trials from Python, and keeps the batch's slots (see `slots.py`) full of those still open.

Each round is a separate call, because inside a compiled loop XLA on CPU takes many times longer over the convolutions
of a user's own model. Every host keeps the same ledger, and reads only the images for its own slots.
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from arobust.adapters import mistakes
from arobust.attacks.base import Attack
from arobust.errors import UserError
from arobust.evaluation.engine import slots as device
from arobust.evaluation.engine.ledger import SKIP, Ledger
from arobust.evaluation.engine.stages import Stage
from arobust.runtime import devices

LEAST_BATCH = 8  # even one example has several trials, and the test for dependence on batch mates needs some
_LONG_TRIAL = 1000  # a trial of this many rounds repays compiling for a batch size of its own


class Programs(NamedTuple):
    """Holds the compiled functions through which the driver does all of its work on the devices."""

    predict: Callable
    refill: Callable
    advance: Callable
    respond: Callable


def compile_for(mesh: Mesh, function: Callable, **options: Any) -> Callable:
    """Jits a function of batches. It multiplies at full float32 precision, whatever the caller has set."""
    # GPUs and TPUs multiply at less than float32 precision unless told otherwise.
    precise = jax.default_matmul_precision("highest")(function)
    sharding, compiler_options = devices.batched(mesh), devices.compiler_options(mesh)
    return jax.jit(precise, out_shardings=sharding, compiler_options=compiler_options, **options)


@functools.cache
def programs(mesh: Mesh) -> Programs:
    return Programs(
        compile_for(mesh, lambda classifier, images: classifier(images).astype(jnp.float32)),
        compile_for(mesh, device.refill, donate_argnames="slots"),
        compile_for(mesh, device.advance, donate_argnames="slots"),
        compile_for(mesh, device.respond, donate_argnames="slots"),
    )


def choose_batch_size(wanted: int | None, shape: tuple[int, ...], mesh: Mesh, *, on_cpu: bool | None = None) -> int:
    """Returns a batch size for images of this shape: a multiple of the device count, and no more than they need.

    `on_cpu` says where the model runs, if that is not on the mesh.
    """
    if wanted is None:
        if devices.is_cpu(mesh) if on_cpu is None else on_cpu:
            # A larger batch is a little faster, but idles once few examples are left.
            most = 64 if shape[0] >= 400 else 32
            pixels = most * 32 * 32
        else:
            most, pixels = 256 * mesh.size, 1024 * 32 * 32 * mesh.size
        wanted = int(np.clip(pixels // (shape[1] * shape[2]), LEAST_BATCH, most))
    return -(-min(wanted, max(shape[0], LEAST_BATCH)) // mesh.size) * mesh.size


def equal_waves(trials: int, most: int) -> int:
    """Returns the size of the fewest equal groups, of at most `most`, that hold all the trials."""
    return math.ceil(trials / math.ceil(trials / most))


class Driver:
    """Puts batches through one classifier, to predict or to attack.

    Attributes:
        classifier: The model, whose weights are on the devices.
        images: Anything with a `shape` that gives float pixels for an array of indices.
        labels: The class of each image.
        batch_size: The number of rows in a batch, over all devices.
        seed: The seed of all trials.
        mesh: The devices over which a batch is split.
        predictions: How many images `predict` has put through the model, padding included.
    """

    def __init__(
        self, classifier: Any, images: Any, labels: np.ndarray, *, batch_size: int, seed: int, mesh: Mesh
    ) -> None:
        self.classifier = classifier
        self.images, self.labels = images, labels
        self.batch_size, self.seed, self.mesh = batch_size, seed, mesh
        self.predictions = 0
        self._programs = programs(mesh)

    def batches(self) -> list[np.ndarray]:
        """Returns the indices of all examples, cut into batches."""
        examples = np.arange(len(self.labels))
        return np.split(examples, examples[self.batch_size :: self.batch_size])

    def pixels(self, examples: np.ndarray) -> np.ndarray:
        """Returns the clean images of these examples, in float32."""
        return np.asarray(self.images[examples], np.float32)

    def own_pixels(self, examples: np.ndarray, images: Any = None) -> np.ndarray:
        """Reads one batch from `images`, by default the clean ones. Rows that other hosts classify are left black."""
        images = self.images if images is None else images
        own = devices.is_own(np.arange(len(examples)), self.batch_size, self.mesh)
        pixels = np.zeros((len(examples), *images.shape[1:]), np.float32)
        pixels[own] = images[examples[own]]
        return pixels

    def predict(
        self, pixels: np.ndarray, classifier: Partial | None = None, examples: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the logits of at most one batch of images, from `classifier` or by default the driver's own.

        `examples` says which test images they come from. That matters only for a randomised model.
        """
        padded = np.resize(pixels, (self.batch_size, *pixels.shape[1:]))
        self.predictions += self.batch_size
        model = self.classifier if classifier is None else devices.put(classifier, devices.replicated(self.mesh))
        return devices.fetch(self._programs.predict(model, self._split(padded)))[: len(pixels)]

    def run(self, stage: Stage, ledger: Ledger) -> Iterator[float]:
        """Runs the stage's open trials, and records each in the ledger as it ends.

        It yields every few rounds, so that the caller can save and show progress. The value is the work done on the
        trials that are still in the slots, counted in whole trials.
        """
        queue, targets = _queue(ledger.open_trials(stage.name), ledger), ledger.stages[stage.name].targets
        # A raw key, since a sharded array of typed keys cannot be donated.
        name = zlib.crc32(f"{stage.name} {stage.attack.threat.name}".encode())
        key = jax.random.fold_in(jax.random.PRNGKey(self.seed), np.uint32(name))
        attack, key = devices.put((stage.attack, key), devices.replicated(self.mesh))
        size = self._count_slots(stage, int((targets != SKIP).sum()))
        orders = self._no_orders(size)
        slots = jax.tree.map(self._zeros, device.blank(attack, key, orders))
        busy, age = np.zeros(size, bool), np.zeros(size)
        # A look at the slots stalls the device, and a refill costs as much as a round on a small model.
        most_rounds = min(1 + stage.attack.rounds // (25 if devices.is_cpu(self.mesh) else 10), 25)
        least_refill = max(size // 16, 1)
        while True:
            free = np.flatnonzero(~busy)
            if len(free) >= least_refill and (trials := list(itertools.islice(queue, len(free)))):
                orders = self._load(orders._replace(keep=busy), free[: len(trials)], trials, targets)
                slots = self._programs.refill(attack, key, slots, self._split(orders))
                busy, age[orders.load] = busy | orders.load, 0
            if not busy.any():
                return
            rounds = int(np.clip(stage.attack.rounds - age[busy].max(), 1, most_rounds))
            for _ in range(rounds):
                slots, passes = self._advance(attack, slots)
                ledger.passes += passes
            age += rounds
            still_open = devices.fetch(slots.status.open)
            if (busy & ~still_open).any():
                _record(ledger, stage.name, slots, orders, np.flatnonzero(busy & ~still_open))
                # Once an example is broken, its other trials are given up.
                busy = busy & still_open & ledger.unbroken[orders.example]
            if (age[busy] > 2 * stage.attack.rounds + most_rounds).any():
                raise UserError(
                    f"The attack {type(attack).__name__} has not ended long after its {stage.attack.steps} steps.\n"
                    "Its `update` must add 1 to the state's `step`."
                )
            yield np.minimum(age[busy] / stage.attack.rounds, 1).sum()

    def _advance(self, attack: Attack, slots: device.Slots) -> tuple[device.Slots, np.ndarray]:
        """Runs one round, and returns the slots after it and how many forward and backward passes it took."""
        with mistakes.explained_gradient():
            slots = self._programs.advance(self.classifier, attack, slots)
        return slots, len(slots.adversarial) * np.array([len(attack.queries), sum(attack.queries)])

    def _count_slots(self, stage: Stage, trials: int) -> int:
        """Returns how many slots to use for a stage with this many trials.

        Long trials mostly run to their end, and so start and end together in waves. On a CPU the waves are made equal
        in size, so that the last is not nearly all padding.
        """
        if stage.attack.rounds < _LONG_TRIAL or not devices.is_cpu(self.mesh):
            return self.batch_size
        return math.ceil(equal_waves(trials, self.batch_size) / self.mesh.size) * self.mesh.size

    def _no_orders(self, size: int) -> device.Orders:
        no, zero = np.zeros(size, bool), np.zeros(size, np.int32)
        images = np.zeros((size, *self.images.shape[1:]), np.float32)
        return device.Orders(no, no, images, zero, zero, zero, zero)

    def _load(
        self, orders: device.Orders, free: np.ndarray, trials: list[tuple[int, int]], targets: np.ndarray
    ) -> device.Orders:
        """Returns the orders that start these (variant, example) trials in the `free` slots."""
        # Copies, because a CPU device may still be reading the last orders in place.
        orders = device.Orders(*(field.copy() for field in orders))
        variants, examples = np.array(trials).T
        orders.load[:], orders.load[free] = False, True
        own = devices.is_own(free, len(orders.load), self.mesh)
        orders.image[free[own]] = self.pixels(examples[own])
        orders.label[free], orders.target[free] = self.labels[examples], targets[variants, examples]
        orders.example[free], orders.variant[free] = examples, variants
        return orders

    def _zeros(self, like: jax.ShapeDtypeStruct) -> jax.Array:
        return devices.put(np.zeros(like.shape, like.dtype), devices.batched(self.mesh), may_alias=False)

    def _split(self, batch: Any) -> Any:
        return devices.put(batch, devices.batched(self.mesh))


def _queue(waiting: np.ndarray, ledger: Ledger) -> Iterator[tuple[int, int]]:
    """Yields the waiting (variant, example) trials by variant, so that most examples break before their later ones."""
    for variant, row in enumerate(waiting):
        for example in np.flatnonzero(row):
            if ledger.unbroken[example]:
                yield variant, int(example)


def _record(ledger: Ledger, stage: str, slots: device.Slots, orders: device.Orders, closed: np.ndarray) -> None:
    """Enters the trials of the `closed` slots in the ledger, with any adversarial images that they found."""
    status = devices.fetch(slots.status)
    broken = closed[status.broken[closed]]
    found = dict(zip(broken, devices.fetch(slots.adversarial, broken), strict=True)) if len(broken) else {}
    for slot in closed:
        outcome = device.Status(*(field[slot] for field in status))
        ledger.record(stage, orders.variant[slot], orders.example[slot], outcome, found.get(slot))
