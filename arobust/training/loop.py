"""The training loop: it feeds the step, and decides when to log, measure and save."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from arobust import devices, modules
from arobust.errors import UserError
from arobust.progress import progress_bar
from arobust.training.checkpoints import Checkpoints
from arobust.training.metrics import MetricsLog
from arobust.training.settings import Plan
from arobust.training.step import TrainState, compile_step, initial_state

logger = logging.getLogger(__name__)

# Gives the endless stream of (uint8 images, labels) from a step on.
Batches = Callable[[int], Generator[tuple[np.ndarray, np.ndarray], None, None]]
Monitor = Callable[[nnx.Module], dict[str, float]]


class Outputs(NamedTuple):
    checkpoints: Path
    metrics: Path
    events: Path


@dataclasses.dataclass
class _Window:
    """The steps since the last record. It is checkpointed, so that a resumed run logs the same means."""

    steps: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)

    def add(self, metrics: dict[str, float]) -> None:
        self.steps += 1
        self.sums = {name: self.sums.get(name, 0.0) + value for name, value in metrics.items()}

    def take_means(self) -> dict[str, float]:
        means = {name: total / self.steps for name, total in self.sums.items()}
        self.steps, self.sums = 0, {}
        return means


def fit(model: nnx.Module, plan: Plan, mesh: Mesh, batches: Batches, monitor: Monitor, outputs: Outputs) -> None:
    """Trains `model` in place to the plan's last step, from the newest checkpoint if there is one."""
    state, window = initial_state(model, plan, mesh), _Window()
    with closing(Checkpoints(outputs.checkpoints, plan.train.keep_checkpoints)) as checkpoints:
        start = checkpoints.latest_step()
        if start is not None:
            state, progress = checkpoints.restore(start, state)
            window = _Window(**progress["window"])
            logger.info("Resuming from step %d of %d.", start, plan.total_steps)
        start = start or 0
        with closing(MetricsLog(outputs.metrics, outputs.events, start)) as log:
            trainer = _Trainer(model, plan, monitor, checkpoints, log, window)
            if start < plan.total_steps:
                state = trainer.run(state, start, mesh, batches)
            elif checkpoints.latest_step() is None:
                trainer.save(state, start)
    modules.set_weights(model, jax.device_put(jax.device_get(state.weights)))


@dataclasses.dataclass
class _Trainer:
    model: nnx.Module
    plan: Plan
    monitor: Monitor
    checkpoints: Checkpoints
    log: MetricsLog
    window: _Window
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    def run(self, state: TrainState, start: int, mesh: Mesh, batches: Batches) -> TrainState:
        plan, train_step, sharding = (
            self.plan,
            compile_step(self.model, self.plan, mesh),
            devices.batched(mesh),
        )
        with (
            closing(batches(start)) as stream,
            progress_bar("train", plan.total_steps, "step", start) as bar,
            ExitStack() as profiling,
        ):
            batch = jax.device_put(next(stream), sharding)
            for step in range(start + 1, plan.total_steps + 1):
                state, on_device = train_step(state, *batch)
                batch = jax.device_put(next(stream), sharding)  # while the step runs
                metrics = {name: float(value) for name, value in jax.device_get(on_device).items()}
                if step == start + 1 and plan.train.profile_steps:  # now that compiling is over
                    profiling.enter_context(jax.profiler.trace(self.log.events, create_perfetto_trace=True))
                elif step == start + 1 + plan.train.profile_steps:
                    profiling.close()
                self.after_step(state, step, metrics)
                epoch = step / plan.steps_per_epoch
                bar.set_postfix_str(f"epoch {epoch:.1f}, loss {metrics['loss']:.3f}", refresh=False)
                bar.update()
        return state

    def after_step(self, state: TrainState, step: int, metrics: dict[str, float]) -> None:
        settings, epoch = self.plan.train, step / self.plan.steps_per_epoch

        def due(every_epochs: int) -> bool:
            return every_epochs > 0 and (epoch % every_epochs == 0 or step == self.plan.total_steps)

        for name in ("loss", "gradient_norm"):
            if not math.isfinite(metrics[name]):
                raise self.diverged(step, f"the {name.replace('_', ' ')} is {metrics[name]}")
        self.window.add(metrics)
        record = self.window.take_means() if step % settings.log_every_steps == 0 or due(1) else {}
        if due(settings.monitor_every_epochs):
            record |= self.monitor(modules.with_weights(self.model, state.weights))
        if record:
            self.log.write(step, epoch, record)
        overdue = time.monotonic() - self.saved_at >= 60 * settings.checkpoint_every_minutes
        if overdue or due(settings.checkpoint_every_epochs):
            self.save(state, step)

    def save(self, state: TrainState, step: int) -> None:
        if not all(np.isfinite(value).all() for value in jax.device_get(state.weights).values()):
            raise self.diverged(step, "some weights are not finite")
        self.checkpoints.save(step, state, {"window": dataclasses.asdict(self.window)})
        self.saved_at = time.monotonic()

    def diverged(self, step: int, symptom: str) -> UserError:
        saved = self.checkpoints.latest_step()
        kept = "No checkpoint had been saved." if saved is None else f"The checkpoint of step {saved} is kept."
        return UserError(
            f"Training diverged to non-finite values at step {step}: {symptom}. {kept}\n"
            "Start a new run with a lower optimizer.learning_rate, or set optimizer.clip_norm."
        )
