"""Running a sweep. Each run gets a process of its own, so that it takes its memory, or its crash, with it.

Copies of a sweep share work through a lock for each run, which goes with its holder, however that ends. This process
must never touch a device: it would keep the GPU or TPU from its runs.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from arobust.commands import report
from arobust.commands.sweep import worker
from arobust.config import validation
from arobust.config.schema import Settings
from arobust.data import sources
from arobust.errors import UserError
from arobust.runs import buckets
from arobust.runs.directory import RunDirectory
from arobust.runtime import files
from arobust.weights import networks

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    failed: dict[str, str]  # why, by run
    elsewhere: list[str]  # the runs that other copies hold
    finished: list[str]


class Sweep:
    def __init__(self, workdir: str | os.PathLike[str], runs: dict[str, Settings], *, dry: bool) -> None:
        """A `dry` sweep only tells the status of its runs, and so needs no data."""
        buckets.refuse_bucket(workdir, "A sweep's --workdir")
        self.path, self.runs = Path(workdir).expanduser(), runs
        self._claims = self.path / ".sweep"
        if self.path.is_file() or RunDirectory(self.path).config.exists():
            raise UserError(f"{self.path} is a file or a single run. Give the sweep a --workdir of its own.")
        report.check_output(self.path / "report.html")
        self.refused = {name: fault for name in runs if (fault := self._check(name, dry))}
        if len(self.refused) == len(runs):
            raise UserError(next(iter(self.refused.values())))
        for name, fault in self.refused.items():
            logger.warning("%s cannot run: %s", name, fault)

    def status(self, name: str) -> str:
        run = RunDirectory(self.path / name)
        if name in self.refused:
            return "refused"
        if worker.is_finished(run, self.runs[name]):
            return "finished"
        return "started" if run.config.exists() else "new"

    def run(self) -> Outcome:
        self._claims.mkdir(parents=True, exist_ok=True)
        failed, earlier = dict(self.refused), {name: self._failure(name) for name in self.runs}
        waiting = [name for name in self.runs if self.status(name) in ("new", "started")]
        logger.info("%d of %d runs remain.", len(waiting), len(self.runs))
        # Another pass takes over from a copy that has died meanwhile.
        while True:
            elsewhere = []
            for name in waiting:
                with self._claim(name) as claimed:
                    if not claimed:
                        elsewhere.append(name)
                    elif self.status(name) != "finished":
                        # A failure from before this sweep began is tried again. Another copy's fresh one is not.
                        if self._failure(name) == earlier[name]:
                            self._run_one(name)
                        if failure := self._failure(name):
                            failed[name] = failure["reason"]
            if elsewhere == waiting or not elsewhere:
                return Outcome(failed, elsewhere, [name for name in self.runs if self.status(name) == "finished"])
            waiting = elsewhere

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """One copy at a time, so that the last report to be written has seen every run."""
        with filelock.FileLock(self._claims / "report.lock"):
            yield

    def _check(self, name: str, dry: bool) -> str | None:
        settings = self.runs[name]
        try:
            validation.check(settings)
            if not networks.is_factory(settings.model.name):  # importing a factory could touch a device
                networks.check_name(settings.model.name)
            if settings.data.dir and not dry:
                sources.resolve_directory(settings.data.dir, downloads=False)
            RunDirectory(self.path / name).check_belongs(settings)
        except UserError as error:
            return str(error)
        return None

    @contextlib.contextmanager
    def _claim(self, name: str) -> Iterator[bool]:
        lock = filelock.FileLock(self._claims / f"{name}.lock")
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def _run_one(self, name: str) -> None:
        logger.info("\nRun %d of %d: %s", list(self.runs).index(name) + 1, len(self.runs), name)
        record = self._claims / f"{name}.failure.json"
        if reason := worker.run_in_new_process(self.path / name, self.runs[name]):
            logger.warning("%s failed: %s", name, reason)
            files.write_json(record, {"reason": reason, "attempt": os.urandom(8).hex()})
        else:
            record.unlink(missing_ok=True)

    def _failure(self, name: str) -> dict[str, str] | None:
        try:
            return files.read_json(self._claims / f"{name}.failure.json")
        except FileNotFoundError:
            return None
