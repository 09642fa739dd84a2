"""Runs a stage's trials from Python, and keeps the batch's slots (see `slots.py`) full of those still open.

Each round is a separate call, because inside a compiled loop XLA on CPU takes many times longer over the convolutions
of a user's own model. Every host keeps the same progress, and reads only the images for its own slots.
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

from arobust.adapters import mistakes
from arobust.attacks.base import Attack
from arobust.errors import UserError
from arobust.evaluation.engine import batch_size, rows
from arobust.evaluation.engine import slots as device
from arobust.evaluation.engine.progress import SKIP, Progress
from arobust.evaluation.engine.stages import Stage
from arobust.runtime import devices


class Programs(NamedTuple):
    """Holds the compiled functions through which the driver does all of its work on the devices."""

    predict: jax.stages.Wrapped
    refill: jax.stages.Wrapped
    advance: jax.stages.Wrapped


def compile_for(
    mesh: Mesh, function: Callable, *, at_highest: bool = True, built_in: bool = False, **options: Any
) -> jax.stages.Wrapped:
    """Jits a function of batches. With `at_highest`, it multiplies at full float32 precision whatever is set.

    Without, a GPU multiplies in TF32 and a TPU in bfloat16, which is several times faster.
    """
    function = jax.default_matmul_precision("highest")(function) if at_highest else function
    sharding, compiler_options = devices.batched(mesh), devices.compiler_options(mesh, alone=True, built_in=built_in)
    return jax.jit(function, out_shardings=sharding, compiler_options=compiler_options, **options)


@functools.cache
def programs(mesh: Mesh, searches_at_highest: bool = False, built_in: bool = False) -> Programs:
    """Returns the programs for a mesh. With `built_in`, they are only for models that `modules.is_built_in` accepts."""
    return Programs(
        compile_for(mesh, lambda classifier, images: classifier(images).astype(jnp.float32), built_in=built_in),
        compile_for(mesh, device.refill, donate_argnames="slots"),
        compile_for(mesh, device.advance, at_highest=searches_at_highest, built_in=built_in, donate_argnames="slots"),
    )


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
        searches_at_highest: Whether attacks multiply at full float32 precision, as every verdict does.
        is_built_in: Whether the model has only arobust's own layers, which a GPU's compiler may optimise further.
    """

    searches_at_highest = is_built_in = False

    def __init__(
        self, classifier: Any, images: Any, labels: np.ndarray, *, batch_size: int, seed: int, mesh: Mesh
    ) -> None:
        self.classifier = classifier
        self.images, self.labels = images, labels
        self.batch_size, self.seed, self.mesh = batch_size, seed, mesh
        self.predictions = 0
        self._slot_counts: dict[tuple[type, str], set[int]] = {}  # those for which each kind of attack is compiled

    @property
    def _programs(self) -> Programs:
        return programs(self.mesh, self.searches_at_highest, self.is_built_in)

    def batches(self) -> list[np.ndarray]:
        """Returns the indices of all examples, cut into batches."""
        examples = np.arange(len(self.labels))
        return np.split(examples, examples[self.batch_size :: self.batch_size])

    def pixels(self, examples: np.ndarray) -> np.ndarray:
        """Returns the clean images of these examples, in float32."""
        return np.asarray(self.images[examples], np.float32)

    def own_pixels(self, examples: np.ndarray) -> np.ndarray:
        """Reads one batch of clean images. Rows that other hosts classify are left black."""
        own = devices.is_own(np.arange(len(examples)), self.batch_size, self.mesh)
        pixels = np.zeros((len(examples), *self.images.shape[1:]), np.float32)
        pixels[own] = self.images[examples[own]]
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

    def run(self, stage: Stage, progress: Progress) -> Iterator[float]:
        """Runs the stage's open trials, and records each in the progress as it ends.

        It yields every few rounds, so that the caller can save and show progress. The value is the work done on the
        trials that are still in the slots, counted in whole trials.
        """
        queue, targets = _queue(progress.open_trials(stage.name), progress), progress.stages[stage.name].targets
        # A raw key, since a sharded array of typed keys cannot be donated.
        name = zlib.crc32(f"{stage.name} {stage.attack.threat.name}".encode())
        key = jax.random.fold_in(jax.random.PRNGKey(self.seed), np.uint32(name))
        attack, key = devices.put((stage.attack, key), devices.replicated(self.mesh))
        size = self._count_slots(stage, int((targets != SKIP).sum()))
        assignments = device.Assignments(*np.zeros((2, size), bool), *np.zeros((4, size), np.int32))
        images = jax.ShapeDtypeStruct((size, *self.images.shape[1:]), jnp.float32)
        slots = jax.tree.map(self._zeros, device.blank(attack, key, assignments, images))
        busy, resumed, age = np.zeros(size, bool), np.zeros(size, bool), np.zeros(size)
        # A look at the slots stalls the device, and a refill costs as much as a round on a small model.
        most_rounds = min(1 + stage.attack.rounds // (25 if devices.is_cpu(self.mesh) else 10), 25)
        least_refill = max(size // 16, 1)
        while True:
            free = np.flatnonzero(~busy)
            trials = list(itertools.islice(queue, len(free))) if len(free) >= least_refill else []
            if trials or resumed.any():
                assignments = self._assign(assignments._replace(keep=busy), free[: len(trials)], trials, targets)
                slots = self._programs.refill(
                    attack, key, self._with_images(slots, assignments), self._split(assignments)
                )
                busy, age[assignments.load] = busy | assignments.load, 0
            if not busy.any():
                return
            # A trial whose success was not confirmed is at the boundary, and will soon wait to be judged again.
            rounds = 1 if resumed.any() else int(np.clip(stage.attack.rounds - age[busy].max(), 1, most_rounds))
            for _ in range(rounds):
                slots, passes = self._advance(attack, slots)
                progress.passes += passes
            status = devices.fetch(slots.status)
            resumed = self._settle(
                progress, stage.name, slots, status, assignments, np.flatnonzero(busy & ~status.open)
            )
            # Once an example is broken, its other trials are given up.
            busy = busy & (status.open | resumed) & progress.unbroken[assignments.example]
            age += np.where(resumed, 1, rounds)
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
        """Returns how many slots to use for a stage with this many trials. Only on a CPU does padding cost time."""
        if not devices.is_cpu(self.mesh):
            return self.batch_size
        attack, pixels = stage.attack, self.images.shape[1] * self.images.shape[2]
        used = self._slot_counts.setdefault((type(attack), attack.threat.name), set())
        used.add(size := batch_size.slots_on_cpu(trials, attack.rounds, pixels, self.batch_size, self.mesh.size, used))
        return size

    def _assign(
        self, assignments: device.Assignments, free: np.ndarray, trials: list[tuple[int, int]], targets: np.ndarray
    ) -> device.Assignments:
        """Returns the assignments that start these (variant, example) trials in the `free` slots."""
        # Copies, because a CPU device may still be reading the last assignments in place.
        assignments = device.Assignments(*(field.copy() for field in assignments))
        variants, examples = np.array(trials, int).reshape(-1, 2).T
        assignments.load[:], assignments.load[free] = False, True
        assignments.label[free], assignments.target[free] = self.labels[examples], targets[variants, examples]
        assignments.example[free], assignments.variant[free] = examples, variants
        return assignments

    def _with_images(self, slots: device.Slots, assignments: device.Assignments) -> device.Slots:
        """Sends each slot that is to start a trial its clean image."""
        images = rows.write(
            slots.trial.image, np.flatnonzero(assignments.load), lambda at: self.pixels(assignments.example[at])
        )
        return slots._replace(trial=slots.trial._replace(image=images))

    def _settle(
        self,
        progress: Progress,
        stage: str,
        slots: device.Slots,
        status: device.Status,
        assignments: device.Assignments,
        closed: np.ndarray,
    ) -> np.ndarray:
        """Enters the trials of the `closed` slots in the progress, and returns a mask of those that go on instead.

        A trial goes on if its point is not misclassified after all at full precision, and it has steps left.
        """
        claimed, found = closed[status.broken[closed]], {}
        if len(claimed):
            points = rows.read(slots.adversarial, claimed)
            holds = self._confirm(points, assignments.label[claimed], progress)
            found = dict(zip(claimed[holds], points[holds], strict=True))
        resumed = np.zeros_like(status.open)
        for slot in closed:
            if status.has_steps[slot] and slot not in found:
                resumed[slot] = True
            else:
                outcome = device.Status(*(field[slot] for field in status))
                progress.record(stage, assignments.variant[slot], assignments.example[slot], outcome, found.get(slot))
        return resumed

    def _confirm(self, points: np.ndarray, labels: np.ndarray, progress: Progress) -> np.ndarray:
        """Returns whether each of the search's successes is misclassified at full precision."""
        before, starts = self.predictions, range(0, len(points), self.batch_size)
        logits = np.concatenate([self.predict(points[start : start + self.batch_size]) for start in starts])
        progress.passes[0] += self.predictions - before
        self.predictions = before  # The progress's count is the one that a resumed evaluation keeps.
        return ~device.is_correct(logits, labels)

    def _zeros(self, like: jax.ShapeDtypeStruct) -> jax.Array:
        return devices.put(np.zeros(like.shape, like.dtype), devices.batched(self.mesh), may_alias=False)

    def _split(self, batch: Any) -> Any:
        return devices.put(batch, devices.batched(self.mesh))


def _queue(waiting: np.ndarray, progress: Progress) -> Iterator[tuple[int, int]]:
    """Yields the waiting (variant, example) trials by variant, so that most examples break before their later ones."""
    for variant, row in enumerate(waiting):
        for example in np.flatnonzero(row):
            if progress.unbroken[example]:
                yield variant, int(example)
