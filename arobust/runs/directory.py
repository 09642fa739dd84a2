"""The run directory: where each file lives, and which config it belongs to."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from arobust.config import recipes, validation
from arobust.config.parsing import from_flat, to_flat
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runs import buckets
from arobust.runtime import files, hosts

# Keys that do not shape the weights, and so may change when a run resumes.
_FREE_KEYS = (
    "eval.",
    "data.dir",
    "data.workers",
    "train.log_",
    "train.monitor_",
    "train.checkpoint_",
    "train.keep_",
    "train.profile_",
    "model.rematerialize",
)
_PUBLISH_PROGRESS_SECONDS = 600


def shaping_keys(settings: Settings) -> dict[str, Any]:
    """The part of a config that shapes the weights, but for the seed."""
    return {key: value for key, value in to_flat(settings).items() if not key.startswith((*_FREE_KEYS, "seed"))}


def override(stored: Settings, overrides: Mapping[str, Any], allowed: tuple[str, ...]) -> Settings:
    """A run's settings, with overrides of the keys that start with one of `allowed`."""
    settings = from_flat(to_flat(stored) | dict(overrides))
    for key in overrides:
        if not key.startswith(allowed):
            keys = " and ".join(name + "*" * name.endswith(".") for name in allowed)
            raise UserError(f"{key} is fixed here. Only {keys} may be overridden.")
    validation.check(settings)
    return settings


class EvaluationFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "settings.json"
        self.verdicts = path / "verdicts.npz"
        self.curves = path / "curves.npz"
        self.samples = path / "samples.npz"
        self.results = path / "results.json"
        self.progress = path / "progress"

    def corruptions(self, source: str) -> Path:
        return self.path / f"corruptions_{source.split()[0]}.npz"

    def ledger(self, column: str) -> Path:
        return self.progress / f"{column}.npz"

    def unsorted_images(self, column: str) -> Path:
        return self.progress / f"{column}.npy"

    def images(self, column: str) -> Path:
        return self.path / "adversarial" / f"{column}.npy"

    def examples(self, column: str) -> Path:
        return self.path / "adversarial" / f"{column}_examples.npy"


class RunDirectory:
    """Its paths are local, also for a run in a bucket. In a job of several hosts, only the leader's are used."""

    def __init__(self, place: str | os.PathLike[str], *, weights_only: bool = False) -> None:
        self._copy = buckets.LocalCopy(os.fspath(place)) if buckets.is_bucket(place) else None
        self.path = self._copy.path if self._copy else Path(place).expanduser()
        self._shown = os.fspath(place if self._copy else self.path)
        self.config = self.path / "config.json"
        self.description = self.path / "run.json"
        self.checkpoints = self.path / "checkpoints"
        self.events = self.path / "tensorboard"
        self.metrics = self.path / "metrics.jsonl"
        self.evaluations = self.path / "evaluations"
        self.results = self.path / "results.json"
        self.analysis = self.path / "analysis.json"
        self.sweeps = self.path / "sweeps.json"
        self.report = self.path / "report.html"
        if self._copy and (weights_only or hosts.is_leader()):
            rest = self.metrics, self.evaluations, self.results, self.analysis, self.report
            needed = self.config, self.description, self.checkpoints, *(() if weights_only else rest)
            self._copy.fetch([path.name for path in needed])

    def __str__(self) -> str:
        return self._shown

    def publish(self) -> None:
        """Brings the bucket up to date, if the run is in one."""
        if self._copy and hosts.is_leader():
            self._copy.send()

    def publish_progress(self) -> None:
        """Only now and then, since an evaluation's images are sent whole each time."""
        if self._copy and time.monotonic() - self._copy.sent_at > _PUBLISH_PROGRESS_SECONDS:
            self.publish()

    def settings(self) -> Settings:
        if not self.config.is_file():
            raise UserError(f"{self} is not a run: it has no config.json. Check --workdir.")
        return recipes.to_settings(files.read_json(self.config))

    def settings_with(self, overrides: Mapping[str, Any], allowed: tuple[str, ...]) -> Settings:
        return override(self.settings(), overrides, allowed)

    def facts(self) -> dict[str, Any]:
        """What a run knows beyond its config: its classes, its training data and its length."""
        return files.read_json(self.description)

    def check_belongs(self, settings: Settings) -> None:
        """Refuses a directory that holds another config's run, or files that a run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The workdir {self} is a file. Choose another --workdir.")
        if not self.config.exists():
            for path in (self.checkpoints, self.metrics, self.evaluations, self.results, self.analysis, self.report):
                if path.exists():
                    raise UserError(f"{self} holds {path.name} but is not a run. Choose another --workdir.")
            return
        stored, wanted = to_flat(self.settings()), to_flat(settings)
        differences = [
            f"{key} is {stored[key]!r} there and {value!r} here"
            for key, value in wanted.items()
            if value != stored[key] and not key.startswith(_FREE_KEYS)
        ]
        if differences:
            more = f", and {len(differences) - 3} more keys differ" if len(differences) > 3 else ""
            raise UserError(
                f"The workdir {self} belongs to another config: {'; '.join(differences[:3])}{more}.\n"
                "Choose another --workdir, or resume with that run's settings."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the directory, and keeps other writers out. The lock goes with the process, however it ends."""
        with contextlib.ExitStack() as held:
            hosts.from_leader(lambda: self._acquire(held))
            try:
                yield
            finally:
                self.publish()

    def _acquire(self, held: contextlib.ExitStack) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
        except filelock.Timeout:
            raise UserError(f"Another process is using {self}. Wait for it, or choose another --workdir.") from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {self}: {error.strerror}.\nAllow writing, or copy the run to another --workdir."
            ) from error
        if self._copy:
            held.enter_context(self._copy.leased())

    def claim(self, settings: Settings, facts: dict[str, Any]) -> None:
        """Records a new run, or confirms that this is the stored one."""
        self.check_belongs(settings)
        if not self.config.exists():
            files.write_json(self.description, facts)
        elif any(self.facts()[name] != facts[name] for name in ("class_names", "train_data_sha256")):
            raise UserError(
                f"The run in {self} was started on other training data or classes than it is now given.\n"
                "Check data.dir, or choose another --workdir."
            )
        elif self.results.exists():
            # results.json answers the stored `eval` section. Other evaluations are kept beside it.
            settings = dataclasses.replace(settings, eval=self.settings().eval)
        if not self.config.exists() or settings != self.settings():
            files.write_json(self.config, dataclasses.asdict(settings))
        self.publish()
