"""Drives attacks on a randomised model: each gradient is a mean over draws, and each verdict comes from a fresh one.

A lucky draw must not break an image, so no trial ends early, and the batch needs no slots. Every example has one draw
that no attack sees. Its clean verdict and its verdict in each column are all taken on that draw.
"""

import functools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from arobust.adapters import mistakes
from arobust.adapters.pytorch import TorchClassifier
from arobust.attacks import losses
from arobust.attacks.base import Attack, Feedback, Trial, choose, example_keys, query
from arobust.attacks.pytrees import in_32_bits
from arobust.evaluation.engine.driver import Driver, compile_for
from arobust.evaluation.engine.progress import Progress
from arobust.evaluation.engine.pytorch_driver import query_pytorch
from arobust.evaluation.engine.slots import Status, is_answer, is_correct
from arobust.evaluation.engine.stages import Stage
from arobust.runtime import devices

DRAWS = 20  # for each gradient, as in AutoAttack's `rand`


class _Best(NamedTuple):
    """Holds a trial's feasible point of highest mean loss, and what the trial has run into.

    `error` is the share of draws that misclassified the point. It compares trials, whose losses may differ in kind.
    """

    point: Any
    loss: Any
    error: Any
    zero_gradient: Any
    nonfinite_gradient: Any


class RandomDriver(Driver):
    """A driver whose `classifier` takes images and a key, or is a `TorchClassifier` that draws for itself."""

    def predict(self, pixels: np.ndarray, classifier: Any = None, examples: np.ndarray | None = None) -> np.ndarray:
        """Returns the logits on the verdict draws of `examples`, which by default are the first ones."""
        examples = np.arange(len(pixels)) if examples is None else examples
        if isinstance(self.classifier, TorchClassifier):
            self.predictions += len(pixels)
            return np.concatenate([self._predict_alone(*pair) for pair in zip(pixels, examples, strict=True)])
        self.predictions += self.batch_size
        keys = self._keys("verdict", np.resize(examples, self.batch_size))
        batch = self._split((np.resize(pixels, (self.batch_size, *pixels.shape[1:])), keys))
        return devices.fetch(self._compiled["draw"](self.classifier, *batch))[: len(pixels)]

    def run(self, stage: Stage, progress: Progress) -> Iterator[float]:
        """Runs every trial of each open example to its end, and judges the one point that looks most harmful."""
        targets, waiting = progress.stages[stage.name].targets, np.flatnonzero(progress.open_trials(stage.name).any(0))
        attack = devices.put(stage.attack, devices.replicated(self.mesh))
        for start in range(0, len(waiting), self.batch_size):
            examples, found = waiting[start : start + self.batch_size], []
            padded = np.resize(examples, self.batch_size)
            for variant, row in enumerate(targets):
                keys = self._keys(f"{stage.name} {attack.threat.name} {variant}", padded)
                trials = Trial(*self._split((self.own_pixels(padded), self.labels[padded], row[padded], keys)))
                states, best = self._compiled["start"](attack, trials)
                for done in range(stage.attack.rounds):
                    totals = self._sum_draws(attack, trials, states.point, done)
                    states, best = self._compiled["step"](attack, trials, states, best, *totals)
                    progress.passes += DRAWS * self.batch_size
                    yield len(examples) * (variant + (done + 1) / stage.attack.rounds)
                found.append(devices.fetch(best))
            self._judge(progress, stage.name, examples, _Best(*map(np.stack, zip(*found, strict=True))))

    def _sum_draws(self, attack: Attack, trials: Trial, points: jax.Array, done: int) -> tuple[Feedback, jax.Array]:
        """Returns the sum of the feedback over the draws, and how many of them misclassified each point."""
        totals = None
        for draw in range(done * DRAWS, (done + 1) * DRAWS):
            if isinstance(self.classifier, TorchClassifier):
                seed = zlib.crc32(np.asarray(trials.key).tobytes(), draw)
                with self.classifier.seeded(seed), self.classifier.at_highest(self.searches_at_highest):
                    feedback = query_pytorch(self.classifier, attack, points, trials, True, np.arange(len(points)))
            else:
                with mistakes.explained_gradient():
                    feedback = self._compiled["query"](self.classifier, attack, points, trials, np.uint32(draw))
            totals = self._compiled["add"](totals, feedback, trials.label)
        # Otherwise the host would queue up a whole trial's work, and its memory.
        return jax.block_until_ready(totals)

    def _judge(self, progress: Progress, stage: str, examples: np.ndarray, found: _Best) -> None:
        """Takes each example's verdict at one of its trials' points. `found` is by (variant, example)."""
        rows = np.arange(len(examples))
        points = found.point[found.error.argmax(0)[rows], rows]
        logits = self.predict(points, examples=examples)
        for row, example in enumerate(examples):
            broken, unknown = not is_correct(logits[row], self.labels[example]), np.full(2, np.nan)
            for variant in range(len(found.point)):
                best = _Best(*(field[variant, row] for field in found))
                symptoms = best.zero_gradient and not broken, best.nonfinite_gradient, not is_answer(logits[row])
                outcome = Status(False, False, broken, best.loss, best.loss, *symptoms, False, unknown)
                progress.record(stage, variant, example, outcome, points[row] if broken else None)

    def _predict_alone(self, image: np.ndarray, example: Any) -> np.ndarray:
        # One image at a time, since PyTorch has one stream of random numbers for a whole batch.
        with (
            self.classifier.seeded(zlib.crc32(f"verdict {self.seed} {example}".encode())),
            self.classifier.at_highest(),
        ):
            return self.classifier.logits(image[None])

    def _keys(self, purpose: str, examples: np.ndarray) -> np.ndarray:
        key = jax.random.fold_in(jax.random.PRNGKey(self.seed), np.uint32(zlib.crc32(purpose.encode())))
        return np.asarray(example_keys(key, jnp.asarray(examples)))

    @functools.cached_property
    def _compiled(self) -> dict[str, Any]:
        """Holds programs for this driver alone, so that none is reused after the model has changed."""
        functions: dict[str, Any] = {"draw": _draw, "start": _start, "query": _query, "add": _add, "step": _step}
        return {
            name: compile_for(
                self.mesh, functools.partial(each), at_highest=name != "query" or self.searches_at_highest
            )
            for name, each in functions.items()
        }


def _draw(classifier: Any, images: jax.Array, keys: jax.Array) -> jax.Array:
    """Classifies each image alone, with its own key, so that its draw does not depend on its place in the batch."""

    def alone(image: jax.Array, key: jax.Array) -> jax.Array:
        return classifier(image[None], jax.random.wrap_key_data(key))[0].astype(jnp.float32)

    return jax.vmap(alone)(images, keys)


def _start(attack: Attack, trials: Trial) -> tuple[Any, _Best]:
    no, lowest = jnp.zeros(len(trials.label), bool), jnp.full(len(trials.label), -jnp.inf, jnp.float32)
    return jax.vmap(in_32_bits(attack).init)(trials), _Best(trials.image, lowest, lowest, no, no)


def _query(classifier: Any, attack: Attack, points: jax.Array, trials: Trial, draw: jax.Array) -> Feedback:
    keys = jax.vmap(lambda key: jax.random.fold_in(jax.random.fold_in(key, 2**31 - 1), draw))(trials.key)
    return query(
        lambda images: _draw(classifier, images, keys), in_32_bits(attack), points, trials, allow_infinity=True
    )


def _add(totals: Any, feedback: Feedback, labels: jax.Array) -> tuple[Feedback, jax.Array]:
    # The small second term breaks ties between points that fail equally often.
    log_odds = jax.vmap(losses.log_odds)(losses.without_infinity(feedback.logits), labels)
    errors = ~is_correct(feedback.logits, labels) + 1e-3 * jnp.nan_to_num(jax.nn.sigmoid(log_odds))
    return (feedback, errors) if totals is None else jax.tree.map(jnp.add, totals, (feedback, errors))


def _step(attack: Attack, trials: Trial, states: Any, best: _Best, total: Feedback, errors: jax.Array) -> Any:
    attack = in_32_bits(attack)

    def step_one(trial: Trial, state: Any, best: _Best, total: Feedback, errors: jax.Array) -> tuple[Any, _Best]:
        mean, size = jax.tree.map(lambda value: value / DRAWS, total), jnp.abs(total.gradient).sum()
        loss = jnp.where(jnp.isnan(mean.loss), jnp.inf, mean.loss)  # Logits that are no answer are a success.
        is_better = attack.threat.contains(state.point, trial.image) & (loss > best.loss)
        best = choose(is_better, best._replace(point=state.point, loss=loss, error=errors / DRAWS), best)
        best = best._replace(
            zero_gradient=best.zero_gradient | ((state.step == 0) & (size == 0)),
            nonfinite_gradient=best.nonfinite_gradient | ~jnp.isfinite(size),
        )
        gradient = jnp.where(jnp.isfinite(mean.gradient), mean.gradient, 0)
        return attack.update(state, trial, mean._replace(gradient=gradient)), best

    return jax.vmap(step_one)(trials, states, best, total, errors)
