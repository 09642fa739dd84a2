"""The training loop: it feeds the step, and decides when to log, measure and save."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from arobust.errors import DamagedError, UserError
from arobust.runs import checkpoint_choice, checkpoint_files
from arobust.runs.directory import RunDirectory
from arobust.runs.metrics import MetricsLog
from arobust.runs.plain_paths import plain_path
from arobust.runtime import devices, hosts, modules, stopping
from arobust.runtime.progress import progress_bar
from arobust.training.checkpoints import Checkpoints
from arobust.training.plan import TrainingPlan
from arobust.training.step import TrainState, compile_step, initial_state

logger = logging.getLogger(__name__)

# Takes a step, and yields this host's share of every batch from that step on, as (uint8 images, labels).
Batches = Callable[[int], Generator[tuple[np.ndarray, np.ndarray], None, None]]
# Takes the whole log, on the leading host, each time that it has gained a record.
Listener = Callable[[list[dict[str, float]]], None]


class Monitor(NamedTuple):
    """Every so many epochs, and at the end, `measure` takes a copy of the network and returns accuracies to log."""

    every_epochs: int
    measure: Callable[[nnx.Module], dict[str, float]]


@dataclasses.dataclass
class _Window:
    """Sums the metrics since the last log record. It is checkpointed, so that a resumed run logs the same means."""

    steps: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)

    def add(self, metrics: dict[str, float]) -> None:
        self.steps += 1
        self.sums = {name: self.sums.get(name, 0.0) + value for name, value in metrics.items()}

    def take_means(self) -> dict[str, float]:
        means = {name: total / self.steps for name, total in self.sums.items()}
        self.steps, self.sums = 0, {}
        return means


def is_finished(plan: TrainingPlan, run: RunDirectory) -> bool:
    """Returns whether the last step has an undamaged checkpoint and a record in the log."""
    if plan.total_steps not in checkpoint_files.saved_steps(run.checkpoints):
        return False
    try:
        progress = checkpoint_files.read(run.checkpoints, plan.total_steps, ["weights"])["progress"]
    except DamagedError:
        return False
    return "unlogged" not in progress or any(record["step"] == plan.total_steps for record in run.read_metrics())


def fit(
    model: nnx.Module,
    plan: TrainingPlan,
    mesh: Mesh,
    batches: Batches,
    run: RunDirectory,
    monitors: Sequence[Monitor],
    listener: Listener,
) -> None:
    """Trains `model` in place to the plan's last step, starting from the run's newest checkpoint if it has one."""
    checkpoints = Checkpoints(run, plan.train.keep_checkpoints)
    state, progress = checkpoints.restore(initial_state(model, plan, mesh))
    start = checkpoints.latest_step or 0
    if progress:
        logger.info("Resuming from step %d of %d.", start, plan.total_steps)
    # Compiled before signals are deferred, since it can take minutes and there is nothing to save yet.
    train_step = _compile(model, plan, mesh, state, batches) if start < plan.total_steps else None
    unlogged = progress.get("unlogged")
    with (
        stopping.deferred(),
        closing(checkpoints),
        closing(MetricsLog.open(run, start - (unlogged is not None))) as log,
    ):
        trainer = _Trainer(model, plan, monitors, listener, checkpoints, log, _Window(**progress.get("window", {})))
        if unlogged is not None:
            trainer.record(state, start, unlogged)
        if train_step is not None:
            state = trainer.run(train_step, state, start, mesh, batches, run.events)
        elif not progress:
            trainer.save(state, start)
    modules.set_weights(model, _on_this_host(state.weights))


def _compile(
    model: nnx.Module, plan: TrainingPlan, mesh: Mesh, state: TrainState, batches: Batches
) -> jax.stages.Compiled:
    with closing(batches(0)) as stream:
        example = devices.put_shares(next(stream), mesh)
    return compile_step(model, plan, mesh).lower(state, *example).compile()


def _summarize(values: dict[str, float]) -> str:
    """Returns a log record in words, such as "loss 1.234, accuracy 56.7%"."""
    accuracies = [f"{name.replace('_', ' ')} {value:.1%}" for name, value in values.items() if "accuracy" in name]
    return ", ".join([f"loss {values['loss']:.3f}", *accuracies])


def _on_this_host(weights: modules.Weights) -> modules.Weights:
    return jax.device_put(jax.tree.map(np.array, weights))


@dataclasses.dataclass
class _Trainer:
    """Runs the steps, and after each one logs, monitors and saves if that is due."""

    model: nnx.Module
    plan: TrainingPlan
    monitors: Sequence[Monitor]
    listener: Listener
    checkpoints: Checkpoints
    log: MetricsLog
    window: _Window
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    def run(
        self, train_step: Callable, state: TrainState, start: int, mesh: Mesh, batches: Batches, traces: Path
    ) -> TrainState:
        plan = self.plan
        with (
            closing(batches(start)) as stream,
            progress_bar("train", plan.total_steps, "step", start) as bar,
            ExitStack() as profiling,
        ):
            batch = devices.put_shares(next(stream), mesh)
            for step in range(start + 1, plan.total_steps + 1):
                state, on_device = train_step(state, *batch)
                batch = devices.put_shares(next(stream), mesh)  # while the step runs
                metrics = {name: float(value) for name, value in jax.device_get(on_device).items()}
                if step == start + 1 and plan.train.profile_steps and hosts.is_leader():  # skips the first step
                    folder = profiling.enter_context(plain_path(traces))
                    profiling.enter_context(jax.profiler.trace(folder, create_perfetto_trace=True))
                elif step == start + 1 + plan.train.profile_steps:
                    profiling.close()
                self.after_step(state, step, metrics)
                epoch = step / plan.steps_per_epoch
                bar.set_postfix_str(f"epoch {epoch:.1f}, loss {metrics['loss']:.3f}", refresh=False)
                bar.update()
        return state

    def is_due(self, step: int, every_epochs: int) -> bool:
        return every_epochs > 0 and (
            step % (every_epochs * self.plan.steps_per_epoch) == 0 or step == self.plan.total_steps
        )

    def after_step(self, state: TrainState, step: int, metrics: dict[str, float]) -> None:
        settings = self.plan.train
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(metrics[name]):
                raise self.diverged(step, f"the {name.replace('_', ' ')} is {metrics[name]}")
        self.window.add(metrics)
        if step % settings.log_every_steps == 0 or self.is_due(step, 1):
            self.record(state, step, self.window.take_means())
        is_best = self.is_due(step, 1) and checkpoint_choice.best_step(self.log.records, step) == step
        self.checkpoints.check()
        signal = hosts.highest(stopping.received())
        overdue = time.monotonic() - self.saved_at >= 60 * settings.checkpoint_every_minutes
        if signal or overdue or is_best or self.is_due(step, settings.checkpoint_every_epochs):
            self.save(state, step)
        if signal:
            raise stopping.Stopped(signal)

    def record(self, state: TrainState, step: int, means: dict[str, float]) -> None:
        """Writes a log record, with the accuracies of the monitors that are due."""
        measured: dict[str, float] = {}
        for monitor in (each for each in self.monitors if self.is_due(step, each.every_epochs)):
            try:
                measured |= monitor.measure(modules.with_weights(self.model, _on_this_host(state.weights)))
            except (Exception, stopping.Stopped):
                # After a signal or an out-of-memory error, the resumed run measures again and logs the same record.
                if self.checkpoints.latest_step != step:
                    self.save(state, step, unlogged=means)
                raise
        self.log.write(step, step / self.plan.steps_per_epoch, means | measured)
        if self.is_due(step, 1):
            epoch = step // self.plan.steps_per_epoch
            logger.info("Epoch %d of %d: %s", epoch, self.plan.train.epochs, _summarize(means | measured))
        try:
            if hosts.is_leader():
                self.listener(self.log.records)
        except (
            Exception
        ):  # A user's callback may raise in order to stop early, and the log may call this step the best.
            if self.checkpoints.latest_step != step:
                self.save(state, step)
            raise

    def save(self, state: TrainState, step: int, **more: dict[str, float]) -> None:
        if not all(np.isfinite(value).all() for value in jax.device_get(state.weights).values()):
            raise self.diverged(step, "some weights are not finite")
        self.checkpoints.save(step, state, {"window": dataclasses.asdict(self.window), **more}, self.log.records)
        self.saved_at = time.monotonic()

    def diverged(self, step: int, symptom: str) -> UserError:
        saved = self.checkpoints.latest_step
        kept = "No checkpoint had been saved." if saved is None else f"The checkpoint of step {saved} is kept."
        return UserError(
            f"Training diverged to non-finite values at step {step}: {symptom}. {kept}\n"
            "Start a new run with a lower optimizer.learning_rate, or set optimizer.clip_norm."
        )
