"""The run directory: where each file lives, and which config it belongs to."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from arobust import files
from arobust.errors import UserError
from arobust.experiment import recipes, validation
from arobust.experiment.parsing import from_flat, to_flat
from arobust.experiment.settings import Settings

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


def shaping_keys(settings: Settings) -> dict[str, Any]:
    """The part of a config that shapes the weights, but for the seed."""
    return {key: value for key, value in to_flat(settings).items() if not key.startswith((*_FREE_KEYS, "seed"))}


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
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

    def settings(self) -> Settings:
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run: it has no config.json. Check --workdir.")
        return recipes.to_settings(files.read_json(self.config))

    def settings_with(self, overrides: Mapping[str, Any], allowed: tuple[str, ...]) -> Settings:
        """The stored settings, with overrides of the keys that start with one of `allowed`."""
        settings = from_flat(to_flat(self.settings()) | dict(overrides))
        for key in overrides:
            if not key.startswith(allowed):
                keys = " and ".join(name + "*" * name.endswith(".") for name in allowed)
                raise UserError(f"{key} is fixed here. Only {keys} may be overridden.")
        validation.check(settings)
        return settings

    def facts(self) -> dict[str, Any]:
        """What a run knows beyond its config: its classes, its training data and its length."""
        return files.read_json(self.description)

    def check_belongs(self, settings: Settings) -> None:
        """Refuses a directory that holds another config's run, or files that a run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The workdir {self.path} is a file. Choose another --workdir.")
        if not self.config.exists():
            for path in (self.checkpoints, self.metrics, self.evaluations, self.results, self.analysis, self.report):
                if path.exists():
                    raise UserError(f"{self.path} holds {path.name} but is not a run. Choose another --workdir.")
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
                f"The workdir {self.path} belongs to another config: {'; '.join(differences[:3])}{more}.\n"
                "Choose another --workdir, or resume with that run's settings."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the directory, and keeps other writers out. The lock goes with the process, however it ends."""
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another process is using {self.path}. Wait for it, or choose another --workdir."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --workdir.") from error
        try:
            yield
        finally:
            lock.release()

    def claim(self, settings: Settings, facts: dict[str, Any]) -> None:
        """Records a new run, or confirms that this is the stored one."""
        self.check_belongs(settings)
        if not self.config.exists():
            files.write_json(self.description, facts)
        elif any(self.facts()[name] != facts[name] for name in ("class_names", "train_data_sha256")):
            raise UserError(
                f"The run in {self.path} was started on other training data or classes than it is now given.\n"
                "Check data.dir, or choose another --workdir."
            )
        elif self.results.exists():
            # results.json answers the stored `eval` section. Other evaluations are kept beside it.
            settings = dataclasses.replace(settings, eval=self.settings().eval)
        if not self.config.exists() or settings != self.settings():
            files.write_json(self.config, dataclasses.asdict(settings))
