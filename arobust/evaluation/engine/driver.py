"""Runs a stage's trials from Python, and keeps the batch's slots (see `slots.py`) full of those still open.

Each round is a separate call, because inside a compiled loop XLA on CPU takes many times longer over the convolutions
of a user's own model. Every host takes the same decisions, and reads only the images for its own slots.
"""

import contextlib
import functools
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from arobust.adapters import inputs, mistakes, modules
from arobust.adapters.classifier import Classifier
from arobust.attacks.base import Attack, batch_loss
from arobust.attacks.pytrees import in_32_bits
from arobust.attacks.threats.base import with_slack
from arobust.errors import UserError
from arobust.evaluation.engine import batch_size as batch_sizes
from arobust.evaluation.engine import eot, rows
from arobust.evaluation.engine import slots as device
from arobust.evaluation.engine.progress import SKIP, Outcome
from arobust.evaluation.engine.slots import Assignments, Goal, Slots, Status, Witness
from arobust.evaluation.engine.stages import Stage
from arobust.runtime import devices

# By how much a point on the decision boundary is moved outwards, in turn, until it holds at full precision.
_LENGTHENINGS = (1.001, 1.004, 1.016, 1.064, 1.256, 2.0)


class Programs(NamedTuple):
    """Holds the compiled functions of `slots.py`."""

    refill: jax.stages.Wrapped
    advance: jax.stages.Wrapped
    respond: jax.stages.Wrapped
    respond_in_parts: jax.stages.Wrapped


@functools.cache
def programs(mesh: Mesh, goal: Goal, searches_at_highest: bool, built_in: bool) -> Programs:
    """Returns the programs for a mesh. With `built_in`, they are only for models that `modules.is_built_in` accepts."""
    advance = functools.partial(device.advance, goal)
    in_parts = functools.partial(device.respond_in_parts, goal, devices.is_cpu(mesh))
    return Programs(
        devices.compile_for(mesh, device.refill, is_minor=True, donate_argnames="slots"),
        devices.compile_for(mesh, advance, at_highest=searches_at_highest, built_in=built_in, donate_argnames="slots"),
        devices.compile_for(mesh, functools.partial(device.respond, goal)),
        devices.compile_for(mesh, in_parts, is_minor=True, donate_argnames="slots"),
    )


class Search(NamedTuple):
    """Holds, by example, what trials are told in a search for the nearest point. See `Trial`."""

    nearest: np.ndarray
    partners: np.ndarray  # as indices of test images


class Driver:
    """Puts batches through one classifier, to predict or to attack.

    Attributes:
        classifier: The model.
        images: Anything with a `shape` that gives float pixels for an array of indices.
        labels: The class of each image.
        batch_size: The number of rows in a batch, over all devices. If None is given, it is chosen.
        seed: The seed of all trials.
        required: The class that an attack must reach on each image, or None if any wrong one counts.
        passes: How many images have been put through the model, padding included, and how many of them backwards.
    """

    def __init__(
        self,
        classifier: Classifier,
        images: Any,
        labels: np.ndarray,
        batch_size: int | None,
        seed: int,
        required: np.ndarray | None = None,
    ) -> None:
        self.classifier, self.images, self.labels, self.mesh = classifier, images, labels, classifier.mesh
        memory = None if batch_size else classifier.memory()
        # A randomised module's draws depend on the batch, so another size would change its stored figures.
        skips_idle = not classifier.has_fixed_batch and not classifier.randomised
        self.batch_size = batch_sizes.choose(batch_size, images.shape, self.mesh.size, memory, skips_idle=skips_idle)
        self.seed, self.required, self.passes = seed, required, np.zeros(2, np.int64)
        # A pass without a gradient keeps no activations, and on a CPU costs a sixth less for each image at 64 than 32.
        self._most_forward_slots = batch_size or 3 * self.batch_size
        self._slot_counts: dict[tuple[type, str], set[int]] = {}  # those for which each kind of attack is compiled

    def variant(self, classifier: Classifier, batch_size: int) -> "Driver":
        """Returns a driver of the same images, whose passes count as this one's."""
        other = Driver(classifier, self.images, self.labels, batch_size, self.seed)
        other.passes = self.passes
        return other

    def batches(self) -> list[np.ndarray]:
        """Returns the indices of all examples, cut into batches."""
        examples = np.arange(len(self.labels))
        return np.split(examples, examples[self.batch_size :: self.batch_size])

    def pixels(self, examples: np.ndarray) -> np.ndarray:
        """Returns the clean images of these examples, in float32."""
        return inputs.as_pixels(self.images[examples])

    def own_pixels(self, examples: np.ndarray) -> np.ndarray:
        """Reads and checks one batch of clean images. Rows that other hosts classify are left black."""
        own = devices.is_own(np.arange(len(examples)), self.batch_size, self.mesh)
        pixels = np.zeros((len(examples), *self.images.shape[1:]), np.float32)
        pixels[own] = self.images[examples[own]]
        inputs.check_pixels(pixels)
        return inputs.as_pixels(pixels)

    def predict(self, pixels: np.ndarray, examples: np.ndarray | None = None) -> np.ndarray:
        """Returns the images' logits. `examples` are the test images they come from, which choose a random draw."""
        examples, parts = np.arange(len(pixels)) if examples is None else examples, []
        for part in np.split(np.arange(len(pixels)), range(self.batch_size, len(pixels), self.batch_size)):
            padded = np.resize(part, self.batch_size) if self.classifier.has_fixed_batch else part
            parts.append(self.classifier.logits(pixels[padded], examples[padded])[: len(part)])
            self.passes[0] += len(padded)
        return np.concatenate(parts)

    def withstands(self, points: np.ndarray, examples: np.ndarray) -> np.ndarray:
        """Returns, at full precision, whether each point fails to break the example that it was made from."""
        required = None if self.required is None else self.required[examples]
        return device.withstands(self.predict(points, examples), self.labels[examples], required)

    def run(
        self, stage: Stage, targets: np.ndarray, waiting: np.ndarray, search: Search | None = None
    ) -> Iterator[tuple[list[Outcome], float]]:
        """Runs the `waiting` trials of a stage. That and `targets` are by (variant, example).

        Every few rounds it yields the trials that have ended, and the work done on those still in the slots, counted in
        whole trials. A first success makes it give up that example's other trials. With `search`, points are measured.
        """
        model, size = self.classifier, self._count_slots(stage, int((targets != SKIP).sum()))
        compiled = programs(self.mesh, stage.goal, model.searches_at_highest, modules.is_built_in(model.model))
        attack, keys = devices.put(in_32_bits(stage.attack), devices.replicated(self.mesh)), self._keys(stage, targets)
        images = jax.ShapeDtypeStruct((size, *self.images.shape[1:]), jnp.float32)
        has_targets = self.required is not None
        slots = jax.tree.map(self._zeros, device.blank(attack, images, has_targets=has_targets))
        assignments = Assignments.idle(size, has_targets=has_targets)
        busy, resumed, age = np.zeros(size, bool), np.zeros(size, bool), np.zeros(size)
        is_done, candidates = np.zeros(len(self.labels), bool), defaultdict[int, list[Outcome]](list)
        queue = (trial for trial in _in_order(waiting, stage.goal) if not is_done[trial[1]])
        # A look at the slots stalls the device, and a refill costs as much as a round on a small model.
        most_rounds = min(1 + stage.attack.rounds // (25 if devices.is_cpu(self.mesh) else 10), 25)
        most_rounds, least_refill = 1 if model.randomised else most_rounds, max(size // 16, 1)
        while True:
            free = np.flatnonzero(~busy)
            trials = list(itertools.islice(queue, len(free))) if len(free) >= least_refill else []
            if trials or resumed.any():
                assignments = self._assign(assignments._replace(keep=busy), free[: len(trials)], trials, targets, keys)
                if search:
                    assignments.nearest[:] = search.nearest[assignments.example]
                split = devices.put(assignments, devices.batched(self.mesh))
                slots = self._with_images(slots, assignments, search)
                with contextlib.nullcontext() if age.any() else self._compiling_advance(compiled, attack, slots):
                    slots = compiled.refill(attack, slots, split)
                busy, age[assignments.load] = busy | assignments.load, 0
            if not busy.any():
                return
            # A trial whose success was not confirmed is at the boundary, and will soon wait to be judged again.
            rounds = 1 if resumed.any() else int(np.clip(stage.attack.rounds - age[busy].max(), 1, most_rounds))
            with mistakes.explained_gradient():
                for done in range(rounds):
                    slots = self._advance(compiled, attack, slots, age + done)
            status = devices.fetch(slots.status)
            closed = np.flatnonzero(busy & ~status.open)
            found = self._confirmed(stage, slots, status, assignments.example, closed, measures=bool(search))
            ended, resumed = _settle(status, assignments, closed, found)
            if stage.goal == "highest_loss":
                ended = self._judge_candidates(ended, candidates, waiting)
            is_done[[outcome.example for outcome in ended if outcome.witness]] = stage.goal != "smallest"
            busy = busy & (status.open | resumed) & ~is_done[assignments.example]
            age += np.where(resumed, 1, rounds)
            if (age[busy] > 2 * stage.attack.rounds + most_rounds).any():
                raise UserError(
                    f"The attack {type(attack).__name__} has not ended long after its {stage.attack.steps} steps.\n"
                    "Its `update` must add 1 to the state's `step`."
                )
            yield ended, np.minimum(age[busy] / stage.attack.rounds, 1).sum()

    @contextlib.contextmanager
    def _compiling_advance(self, compiled: Programs, attack: Attack, slots: Slots) -> Iterator[None]:
        """Compiles a round on another core meanwhile. For a small model, compiling is a third of an evaluation."""
        with ThreadPoolExecutor(1) as pool, mistakes.explained_gradient():
            if self.classifier.function is not None and devices.is_cpu(self.mesh):
                pool.submit(compiled.advance.lower(self.classifier.function, attack, slots).compile)
            yield

    def _advance(self, compiled: Programs, attack: Attack, slots: Slots, age: np.ndarray) -> Slots:
        """Runs one round: as a single program if the model can be part of it, and otherwise query by query."""
        model, passes = self.classifier, np.array([len(attack.queries), sum(attack.queries)])
        if model.function is not None:
            self.passes += len(age) * passes
            return compiled.advance(model.function, attack, slots)
        live = np.flatnonzero(is_open := devices.fetch(slots.status.open))
        respond, was_open = (
            (compiled.respond, slots.status.open) if model.has_fixed_batch else (compiled.respond_in_parts, is_open)
        )
        for with_gradient in attack.queries if len(live) else ():
            if model.randomised:
                slots = respond(attack, slots, was_open, *eot.mean_feedback(model, attack, slots, live, age))
            else:
                feedback = model.query(batch_loss(attack, slots.trial), slots.state.point, with_gradient, live)
                slots = respond(attack, slots, was_open, feedback)
        self.passes += len(age if model.has_fixed_batch else live) * passes * (eot.SAMPLES if model.randomised else 1)
        return slots

    def _count_slots(self, stage: Stage, trials: int) -> int:
        """Returns how many slots to use for a stage with this many trials."""
        attack, pixels = stage.attack, self.images.shape[1] * self.images.shape[2]
        if not self.classifier.has_fixed_batch and not any(attack.queries):
            return batch_sizes.equal_waves(trials, self._most_forward_slots)
        # Here fewer slots save little, and another size would be compiled again.
        if not self.classifier.has_fixed_batch or self.classifier.randomised or not devices.is_cpu(self.mesh):
            return self.batch_size
        used = self._slot_counts.setdefault((type(attack), attack.threat.name), set())
        used.add(size := batch_sizes.slots_on_cpu(trials, attack.rounds, pixels, self.batch_size, self.mesh.size, used))
        return size

    def _keys(self, stage: Stage, targets: np.ndarray) -> np.ndarray:
        """Returns the random key of each variant. A suite's figures depend on exactly how these are derived."""

        def named(name: str) -> jax.Array:
            return jax.random.fold_in(jax.random.PRNGKey(self.seed), np.uint32(zlib.crc32(name.encode())))

        name, variants = f"{stage.name} {stage.attack.threat.name}", range(len(targets))
        with jax.default_device(self.mesh.local_devices[0]):
            if self.classifier.randomised:
                return np.array([named(f"{name} {variant}") for variant in variants])
            return np.array([jax.random.fold_in(named(name), variant) for variant in variants])

    def _assign(
        self, earlier: Assignments, free: np.ndarray, trials: list[np.ndarray], targets: np.ndarray, keys: np.ndarray
    ) -> Assignments:
        """Returns the assignments that start these (variant, example) trials in the `free` slots."""
        new = jax.tree.map(np.copy, earlier)  # A CPU device may still be reading the earlier ones.
        variants, examples = np.array(trials, int).reshape(-1, 2).T
        new.load[:], new.load[free] = False, True
        new.label[free], new.target[free] = self.labels[examples], targets[variants, examples]
        new.example[free], new.variant[free], new.key[free] = examples, variants, keys[variants]
        if self.required is not None:
            new.required[free] = self.required[examples]
        return new

    def _with_images(self, slots: Slots, assignments: Assignments, search: Search | None) -> Slots:
        """Sends each slot that is to start a trial its clean image, and any partner."""
        starting, examples, trial = np.flatnonzero(assignments.load), assignments.example, slots.trial
        trial = trial._replace(image=rows.write(trial.image, starting, lambda at: self.pixels(examples[at])))
        if search and trial.partner is not None:
            partners = search.partners[examples]
            trial = trial._replace(partner=rows.write(trial.partner, starting, lambda at: self.pixels(partners[at])))
        return slots._replace(trial=trial)

    def _confirmed(
        self, stage: Stage, slots: Slots, status: Status, examples: np.ndarray, closed: np.ndarray, *, measures: bool
    ) -> dict[int, tuple[Witness, float | None]]:
        """Returns, by `closed` slot, the point that meets the goal and its distance. It judges successes again."""
        is_success, threat = stage.goal in ("first_success", "smallest"), stage.attack.threat
        claimed = closed[status.broken[closed]] if is_success else closed
        if not len(claimed):
            return {}
        points, parameters = jax.tree.map(lambda batch: rows.read(batch, claimed), slots.found)
        images = rows.read(slots.trial.image, claimed) if measures else points
        fails = self.withstands(points, examples[claimed]) if is_success else np.zeros(len(claimed), bool)
        changes = points - images
        for factor in _LENGTHENINGS if stage.goal == "smallest" else ():
            if fails.any():
                points[fails] = np.clip(images[fails] + factor * changes[fails], 0, 1)
                fails[fails] = self.withstands(points[fails], examples[claimed[fails]])

        def distance(at: int) -> float:
            size = threat.measure(points[at], images[at])
            return min(size, threat.eps) if size <= with_slack(threat.eps) else size  # as the verdict at eps has it

        return {
            claimed[at]: (
                Witness(points[at], None if parameters is None else parameters[at]),
                distance(at) if measures else None,
            )
            for at in np.flatnonzero(~fails).tolist()
        }

    def _judge_candidates(
        self, ended: list[Outcome], candidates: dict[int, list[Outcome]], waiting: np.ndarray
    ) -> list[Outcome]:
        """Holds outcomes back in `candidates` until all of an example's are there, and then judges its best point.

        A lucky draw must not break an image, so that verdict is taken once, on a draw that no attack has seen.
        """
        for outcome in ended:
            candidates[outcome.example].append(outcome)
        complete = [example for example, found in candidates.items() if len(found) == waiting[:, example].sum()]
        if not complete:
            return []
        best = [max(candidates[each], key=lambda o: (o.status.error_rate, -o.variant)) for each in complete]
        logits, judged = self.predict(np.array([each.witness.point for each in best]), np.array(complete)), []
        for (_, example, _, witness, _), its_logits in zip(best, logits, strict=True):
            required = None if self.required is None else self.required[example]
            survives = device.withstands(its_logits, self.labels[example], required)
            for variant, _, status, *_ in candidates.pop(example):
                status = status._replace(zero_gradient=status.zero_gradient and survives)
                status = status._replace(nonfinite_logits=not device.is_answer(its_logits))
                judged.append(Outcome(variant, example, status, None if survives else witness))
        return judged

    def _zeros(self, like: jax.ShapeDtypeStruct) -> jax.Array:
        return devices.put(np.zeros(like.shape, like.dtype), devices.batched(self.mesh), may_alias=False)


def _settle(
    status: Status, assignments: Assignments, closed: np.ndarray, found: Mapping[int, tuple[Witness, float | None]]
) -> tuple[list[Outcome], np.ndarray]:
    """Returns the outcomes of the `closed` slots, and a mask of those whose trials go on instead.

    A trial goes on if its point is not misclassified after all at full precision, and it has steps left.
    """
    ended, resumed = [], np.zeros_like(status.open)
    for slot in closed:
        if status.has_steps[slot] and slot not in found:
            resumed[slot] = True
        else:
            its_status = Status(*(field[slot] for field in status))
            ended.append(
                Outcome(assignments.variant[slot], assignments.example[slot], its_status, *found.get(slot, ()))
            )
    return ended, resumed


def _in_order(waiting: np.ndarray, goal: Goal) -> np.ndarray:
    """Returns the (variant, example) of each waiting trial.

    If a success ends the search, variants come in turn, so that most examples break before their later ones. Otherwise
    an example's trials come together, so that few outcomes wait for each other.
    """
    return np.argwhere(waiting) if goal == "first_success" else np.argwhere(waiting.T)[:, ::-1]
