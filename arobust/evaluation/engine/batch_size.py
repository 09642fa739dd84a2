"""Chooses how many images an evaluation puts through the model at a time."""

import math
from collections.abc import Collection

import numpy as np

from arobust.adapters.classifier import Memory

LEAST_BATCH = 8  # even one example has several trials, and the test for dependence on batch mates needs some
# On each accelerator. These fill the largest, and more slots would only idle once few examples are left.
_MOST_IMAGES, _MOST_PIXELS = 512, 128 * 224 * 224
# The rest is for weights, workspaces and the backward pass's own arrays, and for training's state under a monitor.
_SHARE_OF_MEMORY = 1 / 3
_IMAGES_IN_A_SLOT = 16  # an attack's state, before and after a round
_LONG_TRIAL = 1000  # a trial of this many rounds repays compiling for a batch size of its own
_COST_IN_A_SMALL_BATCH = 1.2  # of an image, as a multiple of its cost in a full one
_PIXELS_OF_COMPILING = 2**20  # Compiling a model takes about as long as attacking this many pixels for one round.


def choose(
    wanted: int | None, shape: tuple[int, ...], device_count: int, memory: Memory | None, *, skips_idle: bool = False
) -> int:
    """Returns a batch size for images of this shape: a multiple of the device count, and no more than they need.

    Unless a size is `wanted`, it follows from the accelerator's `memory`, which is None on a CPU. With
    `skips_idle`, the model is not run on slots without a trial.
    """
    pixels = shape[1] * shape[2]
    if wanted is None and memory is None:
        # A larger batch is a little faster, but idles once few examples are left.
        most = 64 if shape[0] >= 400 or skips_idle else 32
        wanted = int(np.clip(most * 32 * 32 // pixels, LEAST_BATCH, most))
    elif wanted is None and memory is not None:
        fitting = _SHARE_OF_MEMORY * memory.total / (memory.per_image + _IMAGES_IN_A_SLOT * 4 * math.prod(shape[1:]))
        wanted = device_count * 2 ** int(math.log2(max(min(fitting, _MOST_IMAGES, _MOST_PIXELS / pixels), 1)))
    return -(-min(wanted or 1, max(shape[0], LEAST_BATCH)) // device_count) * device_count


def slots_on_cpu(
    trials: int, rounds: int, pixels: int, batch_size: int, device_count: int, compiled: Collection[int]
) -> int:
    """Returns how many slots a stage with so many trials, of so many rounds each, should use.

    Trials that run to their end start and end together, in waves, and the last wave may be nearly all padding. The
    longest get equal waves. Others get the whole batch or one small size, whichever is quicker, given the sizes for
    which their attack is already `compiled`.
    """
    if rounds >= _LONG_TRIAL:
        return math.ceil(equal_waves(trials, batch_size) / device_count) * device_count

    def cost(size: int) -> float:
        work = math.ceil(trials / size) * size * rounds * pixels * (_COST_IN_A_SMALL_BATCH if size < batch_size else 1)
        return work + _PIXELS_OF_COMPILING * (size not in compiled)

    return min(batch_size, min(math.ceil(LEAST_BATCH / device_count) * device_count, batch_size), key=cost)


def equal_waves(trials: int, most: int) -> int:
    """Returns the size of the fewest equal groups, of at most `most`, that hold all the trials."""
    return math.ceil(trials / math.ceil(trials / most))
