"""Times a few real training steps, and finds out how many accumulation steps the batch needs to fit in memory."""

import dataclasses
import math
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from arobust.errors import UserError
from arobust.runtime import devices, failures, memory
from arobust.training.loop import Batches
from arobust.training.plan import TrainingPlan
from arobust.training.step import TrainState, compile_step, initial_state

_TIMED_SECONDS, _LEAST_STEPS = 4.0, 3
_SHARE_OF_MEMORY = 0.9


class StepCost(NamedTuple):
    """Holds what was measured of a training step."""

    seconds: float
    first_seconds: float  # at the start of the attack's warm-up, when it takes fewer steps
    compiling: float
    accumulation_steps: int  # the plan's own or, if its batch does not fit, the fewest that were found to

    def of_training(self, plan: TrainingPlan) -> float:
        """Returns the seconds of all of the plan's steps, compiling included."""
        warm_up = max(plan.attack.warmup_epochs * plan.steps_per_epoch, 1)
        within = min(warm_up, plan.total_steps)
        saved = (self.seconds - self.first_seconds) * within * (1 - within / warm_up / 2)
        return self.compiling + self.seconds * plan.total_steps - saved


def measure(model: nnx.Module, plan: TrainingPlan, mesh: Mesh, batches: Batches) -> StepCost:
    """Compiles the step and times it on real batches, with more accumulation steps if it needs them."""
    share, least = plan.train.batch_size // mesh.size, plan.train.accumulation_steps
    with closing(batches(0)) as stream:
        for parts in (parts for parts in range(least, share + 1) if share % parts == 0):
            if parts < least:
                continue
            tried, begun = (
                dataclasses.replace(plan, train=dataclasses.replace(plan.train, accumulation_steps=parts)),
                time.monotonic(),
            )
            try:
                state, batch = initial_state(model, tried, mesh), devices.put_shares(next(stream), mesh)
                step = compile_step(model, tried, mesh).lower(state, *batch).compile()
                if (excess := _share_of_free_memory(step, mesh)) > 1:
                    least = min(math.ceil(parts * excess), share)  # At best, memory falls in proportion.
                    continue
                state = jax.block_until_ready(step(state, *batch))[0]
                compiling = time.monotonic() - begun
                seconds, state = _time(
                    step, state, math.ceil(plan.attack.warmup_epochs * plan.steps_per_epoch), stream, mesh
                )
                warms_up = plan.attack.warmup_epochs and plan.attack.steps > 1 and plan.radii
                first = _time(step, state, 0, stream, mesh)[0] if warms_up else seconds
                return StepCost(seconds, first, max(compiling - first, 0), parts)
            except Exception as error:
                if not failures.is_out_of_memory(error):
                    raise
                least = min(2 * parts, share)
    raise UserError(
        "A training step does not fit in memory, even with one image at a time on each device.\n"
        "Set model.rematerialize or model.dtype=bfloat16, or choose a smaller network."
    )


def _share_of_free_memory(step: jax.stages.Compiled, mesh: Mesh) -> float:
    """Returns how much of the memory the step would take. Asking first matters on a CPU, where running out kills."""
    sizes = step.memory_analysis()
    if sizes is None:
        return 0
    if devices.is_cpu(mesh):
        return mesh.size * sizes.temp_size_in_bytes / (_SHARE_OF_MEMORY * memory.free_on_host())
    free = _SHARE_OF_MEMORY * devices.least_memory(mesh) - sizes.argument_size_in_bytes
    return sizes.temp_size_in_bytes / max(free, 1)


def _time(
    step: jax.stages.Compiled, state: TrainState, at: int, stream: Iterator, mesh: Mesh
) -> tuple[float, TrainState]:
    """Returns the mean seconds of step number `at`, with its input. As in training, the host stays a step ahead."""
    begun, count, earlier = time.monotonic(), 0, None
    while count < _LEAST_STEPS or time.monotonic() - begun < _TIMED_SECONDS:
        state = state._replace(step=devices.put(np.int32(at), devices.replicated(mesh), may_alias=False))
        state, metrics = step(state, *devices.put_shares(next(stream), mesh))
        jax.block_until_ready(earlier)
        earlier, count = metrics["loss"], count + 1
    jax.block_until_ready(earlier)
    return (time.monotonic() - begun) / count, state
