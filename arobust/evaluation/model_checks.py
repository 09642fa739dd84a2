"""Refuses a model for which an evaluation's figures would not be valid."""

from typing import Literal

import jax.numpy as jnp
import numpy as np

from arobust.adapters.ends import LEAST_PROBABILITY
from arobust.errors import UserError
from arobust.evaluation.engine.driver import Driver

_ROUNDING, _HALF_PRECISION_ROUNDING = 1e-4, 3e-2  # of logits, relative to their size
_LEAST_IMAGES_TO_REFUSE = 20


class UnfitModelError(UserError):
    """The model works, but cannot be evaluated as it is."""


def check_deterministic(driver: Driver) -> None:
    """Raises if the model is randomised, or mixes the images of a batch."""
    pixels = driver.own_pixels(np.arange(driver.batch_size) % len(driver.labels))
    logits = driver.predict(pixels)
    if _differ(logits, driver.variant(driver.classifier.redrawn(), driver.batch_size).predict(pixels)):
        raise UnfitModelError(
            "The model is randomised: its logits vary between calls, so an attack's verdicts would be luck.\n"
            "Turn off its dropout or noise, or if that is its defence, use the suite 'rand' (eval.suite=rand)."
        )
    if driver.batch_size < 2:
        driver = driver.variant(driver.classifier, 2)
    copies = driver.predict(driver.pixels(np.zeros(1, int)).repeat(driver.batch_size, 0))
    if _differ(copies, np.roll(copies, 1, 0)):
        raise UnfitModelError(
            "An image's logits depend on its place in the batch, so the figures would change with the batch size.\n"
            "If the model draws noise from a fixed key, take the key as an argument and use the suite 'rand'."
        )
    # Every second image gets darker, inverted mates. Inverting alone would leave gray as it is.
    mixed = np.where(np.arange(len(pixels))[:, None, None, None] % 2, (1 - pixels) / 2, pixels)
    if _differ(logits[::2], driver.predict(mixed)[::2]):
        raise UnfitModelError(
            "An image's logits depend on its batch mates, so the figures would change with the batch size.\n"
            "Put batch norm in evaluation mode, and remove anything else that mixes images."
        )


def is_random(driver: Driver) -> bool:
    """Returns whether a model that is evaluated as a randomised one answers differently on different draws."""
    examples = np.arange(driver.batch_size)
    pixels = driver.own_pixels(examples % len(driver.labels))
    first = driver.predict(pixels, examples=examples)
    # Several draws, since a model that rarely makes a random choice may well repeat itself.
    draws = range(1, 1 + -(-64 // len(examples)))
    return any(_differ(first, driver.predict(pixels, examples=examples + draw * len(examples))) for draw in draws)


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether any image's finite logits differ by more than rounding between these two batches."""
    finite = np.isfinite(first) & np.isfinite(second)
    first, second = (np.where(finite, logits, 0) for logits in (first, second))
    is_half = any(np.array_equal(first, first.clip(-6e4, 6e4).astype(half)) for half in (jnp.bfloat16, np.float16))
    first, second = first.astype(np.float64), second.astype(np.float64)
    allowed = (_HALF_PRECISION_ROUNDING if is_half else _ROUNDING) * np.linalg.norm(first, axis=-1)
    return bool((np.linalg.norm(first - second, axis=-1) > allowed).any())


def summarise(outputs: np.ndarray) -> np.ndarray:
    """Returns what `find_last_layer` needs of each image's outputs: the least, the largest, the first, the sum."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.stack([outputs.min(-1), outputs.max(-1), outputs[:, 0], outputs.sum(-1)])


def noise_batch(driver: Driver) -> np.ndarray:
    """Returns a batch of random images, from dark to light."""
    rng, shape = np.random.default_rng(0), (driver.batch_size, *driver.images.shape[1:])
    return (rng.random(shape, np.float32) ** np.exp(rng.uniform(-3, 3, (shape[0], 1, 1, 1)))).astype(np.float32)


def find_last_layer(summary: np.ndarray, driver: Driver) -> Literal["softmax", "sigmoid"] | None:
    """Returns the layer by which the model turns its logits into probabilities, if any. It raises if that saturates."""
    least, largest, first, total = summary
    if not ((least >= 0) & (largest <= 1)).all():
        return None
    # On a few images, logits such as (1, 0) can look like probabilities by chance.
    on_noise, labels, classes = driver.predict(noise_batch(driver)), driver.labels, driver.classifier.classes
    if ((on_noise < 0) | (on_noise > 1)).any():
        return None
    is_softmax = (np.abs(total - 1) < 1e-2).all() and not (np.abs(on_noise.sum(-1) - 1) > 1e-2).any()
    if not is_softmax and classes == 2 and not first.any():  # One output z has become the logits (0, z).
        if total.min() < 0.5 < total.max() and not labels.all():
            raise UnfitModelError(
                "The model's single output lies in [0, 1] for every image, as a probability does. Read as a logit, it "
                "always means class 1.\nRemove the final sigmoid, and return the logit."
            )
        return None
    if not (is_softmax or (least.min() < 0.01 and largest.max() > 0.99)):
        return None
    layer: Literal["softmax", "sigmoid"] = "softmax" if is_softmax else "sigmoid"
    if saturated := int(((least < LEAST_PROBABILITY) | ((largest == 1) & ~is_softmax)).sum()):
        raise UnfitModelError(
            f"The model returns probabilities, and for {saturated} of the images they are saturated. Those have no "
            f"gradient, so it would look robust.\nRemove the final {layer}, and return the logits."
        )
    return layer


def of_classes(answers: np.ndarray, labels: np.ndarray, classes: int) -> list[str]:
    """Raises if the model's outputs stand for other classes than the labels, or warns if few images only suggest it."""
    used = int(labels.max()) + 1
    if classes < 2 * used or (answers >= used).mean() < 0.75:
        return []
    text = (
        f"The model has {classes:,} classes and the labels end at {used - 1}, but it gives a higher class for "
        f"{(answers >= used).sum()} of the {len(labels)} images, so its outputs seem to mean other classes."
    )
    advice = "Number the labels as the model does, or return only the logits of their classes."
    if len(labels) >= _LEAST_IMAGES_TO_REFUSE and len(np.unique(labels)) == used > 1:
        raise UnfitModelError(f"{text}\n{advice}")
    return [f"{text} {advice}"]


def against_the_leaderboard(correct: np.ndarray, name: str, published: float) -> None:
    """Raises if the clean accuracy is over two points from the published one, and chance cannot explain that."""
    from scipy import stats  # It takes a second to import.

    if abs(correct.mean() - published) > 0.02 and stats.binomtest(correct.sum(), len(correct), published).pvalue < 1e-4:
        raise UnfitModelError(
            f"{name} classifies {correct.mean():.1%} of these {len(correct):,} images correctly, and RobustBench has "
            f"published {published:.1%}. So this is not that model, or not its test set.\nCheck data.dir, and leave "
            "the network's options and the image size as they were. To fetch its file again, remove it."
        )
