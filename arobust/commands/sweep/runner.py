"""Runs a sweep. Each run gets a process of its own, so that its memory is freed and its crash ends no other run.

Several copies of a sweep share the work through a file lock for each run. This process must never use a device, or it
would keep the GPU or TPU from its runs.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import filelock

from arobust import data
from arobust.commands.sweep import completion, worker
from arobust.config.schema import Settings
from arobust.errors import DamagedError, UserError
from arobust.models import zoo
from arobust.runs import buckets, resuming
from arobust.runs.directory import REPORT_NAME, RunDirectory
from arobust.runtime import files
from arobust.training import objectives
from arobust.weights import networks
from arobust.workflows import job as jobs
from arobust.workflows import reporting

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """How a sweep ended: why each failed run failed, which runs other copies still hold, and which have results."""

    failed: dict[str, str]
    elsewhere: list[str]
    evaluated: list[str]


class Sweep:
    """The runs of a sweep, each in a folder of `path`.

    Attributes:
        rounds: For each evaluation that the runs get, the settings of each run by its folder's name. The first trains.
        refused: Why some of the runs cannot start.
    """

    def __init__(self, path: Path, rounds: list[dict[str, Settings]], refused: dict[str, str]) -> None:
        self.path, self.rounds, self.refused = path, rounds, refused
        self.names = list(rounds[0])
        self._claims = path / ".sweep"

    @classmethod
    def check(cls, workdir: str | os.PathLike[str], rounds: list[dict[str, Settings]], *, needs_data: bool) -> Self:
        """Checks the workdir and every run's settings, and returns the sweep. It raises if no run can start."""
        buckets.refuse_bucket(workdir, "A sweep's --workdir")
        path = Path(workdir).expanduser()
        if path.is_file() or RunDirectory(path).is_started():
            raise UserError(f"{path} is a file or a single run. Give the sweep a --workdir of its own.")
        reporting.check_output(path / REPORT_NAME)
        refused: dict[str, str] = {}
        for runs in rounds:
            for name, settings in runs.items():
                if name not in refused and (why := _refusal(RunDirectory(path / name), settings, needs_data)):
                    refused[name] = why
        if len(refused) == len(rounds[0]):
            raise UserError(next(iter(refused.values())))
        for name, why in refused.items():
            logger.warning("%s cannot run: %s", name, why)
        return cls(path, rounds, refused)

    def status(self, name: str) -> str:
        """Returns "refused", "new", "started" or "finished", from the run's files alone."""
        if name in self.refused:
            return "refused"
        if all(self._is_done(name, runs[name]) for runs in self.rounds):
            return "finished"
        return "started" if RunDirectory(self.path / name).is_started() else "new"

    def run(self) -> Outcome:
        """Does or checks every run that no other copy of the sweep holds."""
        self._claims.mkdir(parents=True, exist_ok=True)
        allowed = {name: settings for name, settings in self.rounds[0].items() if name not in self.refused}
        failed, elsewhere = self._run_round(allowed)
        trained = [name for name, settings in allowed.items() if self._is_done(name, settings)]
        for runs in self.rounds[1:]:
            failed_now, elsewhere_now = self._run_round({name: runs[name] for name in trained})
            failed |= failed_now
            elsewhere = sorted({*(name for name in elsewhere if self.status(name) != "finished"), *elsewhere_now})
        return Outcome(self.refused | failed, elsewhere, trained)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Lets one copy write the report at a time, so that the last report to be written has seen every run."""
        with filelock.FileLock(self._claims / "report.lock"):
            yield

    def _run_round(self, runs: dict[str, Settings]) -> tuple[dict[str, str], list[str]]:
        """Gives the runs one evaluation. Returns why each failed run failed, and which runs other copies hold."""
        failed, earlier = {}, {name: self._failure(name) for name in runs}
        waiting = [name for name, settings in runs.items() if not self._is_done(name, settings)]
        logger.info("%d of %d runs remain.", len(waiting), len(self.names))
        if finished := [name for name in runs if name not in waiting]:
            logger.info("%d finished runs are checked, in case their code, weights or data changed.", len(finished))
        waiting += finished
        # Another pass takes over from a copy that has died meanwhile.
        while True:
            elsewhere = []
            for name in waiting:
                with self._claim(name) as claimed:
                    if not claimed:
                        elsewhere.append(name)
                    elif name in finished or not self._is_done(name, runs[name]):
                        # A failure from before this sweep began is tried again. Another copy's fresh one is not.
                        if self._failure(name) == earlier[name]:
                            self._run_one(name, runs[name])
                        if failure := self._failure(name):
                            failed[name] = failure["reason"]
            if elsewhere == waiting or not elsewhere:
                return failed, elsewhere
            waiting = elsewhere

    def _is_done(self, name: str, settings: Settings) -> bool:
        return completion.is_finished(RunDirectory(self.path / name), settings)

    @contextlib.contextmanager
    def _claim(self, name: str) -> Iterator[bool]:
        """Tries to lock a run without waiting, and yields whether it could."""
        lock = filelock.FileLock(self._claims / f"{name}.lock")
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def _run_one(self, name: str, settings: Settings) -> None:
        logger.info("\nRun %d of %d: %s", self.names.index(name) + 1, len(self.names), name)
        record = self._claims / f"{name}.failure.json"
        if reason := worker.run_in_new_process(self.path / name, settings):
            logger.warning("%s failed: %s", name, reason)
            files.write_json(record, {"reason": reason, "attempt": os.urandom(8).hex()})
        else:
            record.unlink(missing_ok=True)

    def _failure(self, name: str) -> dict[str, str] | None:
        """Returns the record of the run's last attempt, if that failed."""
        try:
            return files.read_json(self._claims / f"{name}.failure.json")
        except DamagedError:
            return None


def _refusal(run: RunDirectory, settings: Settings, needs_data: bool) -> str | None:
    """Returns why a run cannot start, if that shows without a device."""
    try:
        jobs.check_settings(settings)
        if not networks.is_factory(settings.model.name):  # Importing a factory could use a device.
            networks.check_name(settings.model.name)
            zoo.resolve_options(settings.model.name, settings.model.options)
        if settings.train.method in objectives.OBJECTIVES:
            objectives.build(settings.train, settings.data.image_size)
        if settings.data.dir and needs_data:
            data.resolve_directory(settings.data.dir, downloads=False)
        resuming.as_begun(run, jobs.with_absolute_paths(settings))
    except UserError as error:
        return str(error)
    return None
