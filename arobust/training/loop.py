"""The training loop: it feeds the step, and decides when to log, measure and save."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from arobust.adapters import modules
from arobust.errors import DamagedError, UserError
from arobust.runs import checkpoint_choice, checkpoint_files, log_terms
from arobust.runs.columns import AT_MOST
from arobust.runs.directory import RunDirectory
from arobust.runs.metrics import MetricsLog
from arobust.runs.plain_paths import plain_path
from arobust.runtime import devices, hosts, stopping
from arobust.runtime.progress import progress_bar
from arobust.runtime.rendezvous import Rendezvous, StoppedTogether
from arobust.training.checkpoints import Checkpoints
from arobust.training.gradients import Metrics
from arobust.training.plan import TrainingPlan
from arobust.training.step import TrainState, compile_step, initial_state
from arobust.training.window import InputWait, NotFiniteError, Window

logger = logging.getLogger(__name__)

# Takes a step, and yields this host's share of every batch from that step on, as (uint8 images, labels).
Batches = Callable[[int], Generator[tuple[np.ndarray, np.ndarray], None, None]]
# Takes the whole log, on the leading host, each time that it has gained a record.
Listener = Callable[[list[dict[str, float]]], None]


class Monitor(NamedTuple):
    """Every so many epochs, and at the end, `measure` takes a copy of the network and returns accuracies to log."""

    every_epochs: int
    measure: Callable[[nnx.Module], dict[str, float]]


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
    checkpoints = Checkpoints(run, plan.train.keep_checkpoints, plan.routine_checkpoints)
    state, progress = checkpoints.restore(initial_state(model, plan, mesh))
    start = checkpoints.latest_step or 0
    if progress:
        logger.info("Resuming from step %d of %d.", start, plan.total_steps)
    unlogged, is_unfinished = progress.get("unlogged"), start < plan.total_steps
    with ExitStack() as running:
        # Before signals are deferred, since compiling can take minutes and there is nothing to save yet.
        if is_unfinished:
            first = next(stream := running.enter_context(closing(batches(start))))
            train_step = compile_step(model, plan, mesh).lower(state, *devices.put_shares(first, mesh)).compile()
        with (
            stopping.deferred(),
            closing(checkpoints),
            closing(MetricsLog.open(run, start - (unlogged is not None))) as log,
        ):
            trainer = _Trainer(model, plan, monitors, listener, checkpoints, log, Window(**progress.get("window", {})))
            if unlogged is not None:
                trainer.record(state, start, unlogged)
            if is_unfinished:
                state = trainer.run(train_step, state, start, mesh, itertools.chain([first], stream), run.events)
            elif not progress:
                trainer.save(state, start)
            hosts.from_leader(lambda: checkpoints.check(wait=True))
            if signal := Rendezvous().all_reduce()[0]:
                raise StoppedTogether(signal)
    modules.set_weights(model, _on_this_host(state.weights))


def _summarize(values: dict[str, float]) -> str:
    """Returns a log record in words, such as "loss 1.234, accuracy 56.7%"."""
    accuracies = [
        f"{name.replace('_', ' ')} {AT_MOST * ('robust' in name)}{value:.1%}"
        for name, value in values.items()
        if "accuracy" in name and name in log_terms.BUILT_IN
    ]
    terms = [f"{name} {values[name]:.4g}" for name in log_terms.of_objective([values])]
    return ", ".join([f"loss {values['loss']:.3f}", *terms, *accuracies])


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
    window: Window
    saved_at: float = dataclasses.field(default_factory=time.monotonic)
    input_wait: InputWait = dataclasses.field(default_factory=InputWait)
    logged_loss: str = ""

    def __post_init__(self) -> None:
        self.rendezvous = Rendezvous(min(1, 60 * self.plan.train.checkpoint_every_minutes))

    def run(
        self, train_step: Callable, state: TrainState, start: int, mesh: Mesh, stream: Iterator, traces: Path
    ) -> TrainState:
        plan, earlier = self.plan, None
        with progress_bar("train", plan.total_steps, "step", start) as bar, ExitStack() as profiling:
            for step in range(start + 1, plan.total_steps + 1):
                with self.input_wait.measured(running=earlier):
                    batch = devices.put_shares(next(stream), mesh)
                state, metrics = train_step(state, *batch)
                # One step ahead keeps the device busy. Any more would delay the response to a signal.
                jax.block_until_ready(earlier)
                earlier = metrics["loss"]
                if step == start + 1 and plan.train.profile_steps and hosts.is_leader():
                    earlier.block_until_ready()  # The profile leaves out the first step.
                    folder = profiling.enter_context(plain_path(traces))
                    profiling.enter_context(jax.profiler.trace(folder, create_perfetto_trace=True))
                elif step == start + 1 + plan.train.profile_steps:
                    earlier.block_until_ready()
                    profiling.close()
                try:
                    self.after_step(state, step, metrics)
                except NotFiniteError as error:
                    raise self.diverged(error) from None
                bar.set_postfix_str(f"epoch {step / plan.steps_per_epoch:.1f}{self.logged_loss}", refresh=False)
                bar.update()
        return state

    def is_due(self, step: int, every_epochs: int) -> bool:
        interval = every_epochs * self.plan.steps_per_epoch
        return interval > 0 and (step % interval == 0 or step == self.plan.total_steps)

    def after_step(self, state: TrainState, step: int, metrics: Metrics) -> None:
        settings = self.plan.train
        self.window.add(step, metrics)
        if is_logged := step % settings.log_every_steps == 0 or self.is_due(step, 1):
            self.record(state, step, self.window.take_means())
        is_best = self.is_due(step, 1) and checkpoint_choice.best_step(self.log.records, step) == step
        self.checkpoints.check()
        is_overdue = time.monotonic() - self.saved_at >= 60 * settings.checkpoint_every_minutes
        signal, is_overdue = self.rendezvous.all_reduce(is_overdue and hosts.is_leader(), now=is_logged)
        # With short epochs, waiting for each upload would set the pace of training.
        is_routine = self.is_due(step, settings.checkpoint_every_epochs) and not self.checkpoints.is_behind
        if signal or is_overdue or is_best or is_routine or step == self.plan.total_steps:
            self.save(state, step)
        if signal:
            raise StoppedTogether(signal)

    def record(self, state: TrainState, step: int, means: dict[str, float]) -> None:
        """Writes a log record, with the accuracies of the monitors that are due."""
        measured: dict[str, float] = {}
        # After a signal or an out-of-memory error, the resumed run measures again and logs the same record.
        with self.saving_on_error(state, step, unlogged=means):
            for monitor in (each for each in self.monitors if self.is_due(step, each.every_epochs)):
                measured |= monitor.measure(modules.with_weights(self.model, _on_this_host(state.weights)))
        self.log.write(step, step / self.plan.steps_per_epoch, means | measured)
        self.logged_loss = f", loss {means['loss']:.3f}"
        if self.is_due(step, 1):
            epoch, waited = step // self.plan.steps_per_epoch, self.input_wait.take_share()
            self.log.write_timing(step, "input_wait_share", waited)
            summary = f"{_summarize(means | measured)}, waiting for input {waited:.0%} of the time"
            logger.info("Epoch %d of %d: %s", epoch, self.plan.train.epochs, summary)
        # A user's callback may raise in order to stop early, and the log may already rank this step as the best.
        with self.saving_on_error(state, step):
            if hosts.is_leader():
                self.listener(self.log.records)

    @contextmanager
    def saving_on_error(self, state: TrainState, step: int, **more: dict[str, float]) -> Iterator[None]:
        try:
            yield
        except (Exception, stopping.Stopped):
            if self.checkpoints.latest_step != step:
                self.save(state, step, **more)
            raise

    def save(self, state: TrainState, step: int, **more: dict[str, float]) -> None:
        progress = {"window": self.window.for_checkpoint(), **more}
        if not all(np.isfinite(value).all() for value in jax.device_get(state.weights).values()):
            raise self.diverged(NotFiniteError(step, "some weights are not finite"))
        self.checkpoints.save(step, state, progress, self.log.records)
        self.saved_at = time.monotonic()

    def diverged(self, error: NotFiniteError) -> UserError:
        saved = self.checkpoints.latest_step
        kept = "No checkpoint had been saved." if saved is None else f"The checkpoint of step {saved} is kept."
        return UserError(
            f"Training diverged to non-finite values at step {error.step}: {error}. {kept}\n"
            "Start a new run with a lower optimizer.learning_rate, or set optimizer.clip_norm."
        )
