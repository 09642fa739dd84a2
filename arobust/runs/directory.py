"""A run's directory: where each file lives, which config the run belongs to, and who may write to it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import filelock

from arobust.config import keys, parsing
from arobust.config.schema import Settings
from arobust.errors import DamagedError, UserError
from arobust.runs import buckets, checkpoint_files, migrations, records
from arobust.runs.analysis import Analysis
from arobust.runs.evaluation_store import EvaluationStore
from arobust.runs.provenance import RunMetadata, Training
from arobust.runtime import files, hosts, rendezvous, urls

REPORT_NAME = "report.html"
_PUBLISH_PROGRESS_SECONDS = 600


class RunDirectory:
    """Names, reads and writes the files of one run. In a job of several hosts, only the leader uses them.

    The constructor takes a local path and touches nothing. `RunDirectory.open` also takes a `gs://` path.
    """

    def __init__(self, path: Path, bucket: buckets.LocalCopy | None = None) -> None:
        self.path, self._bucket = path, bucket
        self.checkpoints = path / "checkpoints"
        self.events = path / "tensorboard"
        self.metrics = path / "metrics.jsonl"
        self.analysis = path / "analysis.json"
        self.report = path / REPORT_NAME
        self._config = path / "config.json"
        self._metadata = path / "run.json"
        self.evaluations = EvaluationStore(path)
        self._sweeps = path / "sweeps.json"
        self._products = (self.metrics, self.evaluations.path, self.evaluations.main, self.analysis, self.report)

    @classmethod
    def open(cls, place: str | os.PathLike[str], *, weights_only: bool = False) -> Self:
        """Returns the run at `place`, to read. One in a bucket is copied here: whole, or just what its weights need."""
        run = cls._at(place)
        if weights_only or hosts.is_leader():
            run._fetch(weights_only=weights_only)
        return run

    @classmethod
    @contextlib.contextmanager
    def open_to_write(cls, place: str | os.PathLike[str]) -> Iterator[Self]:
        """Provides the run at `place`, which can then be `locked`. Every host must call it.

        A bucket is leased before it is fetched, so that no other process can change it after the copy is made.
        """
        run = cls._at(place)

        def lease_and_fetch() -> None:
            if run._bucket:
                held.enter_context(run._bucket.leased())
                run._fetch(weights_only=False)

        with rendezvous.leaving_together(), contextlib.ExitStack() as held:
            hosts.from_leader(lease_and_fetch)
            yield run

    @classmethod
    def _at(cls, place: str | os.PathLike[str]) -> Self:
        if not buckets.is_bucket(place):
            urls.refuse_url("The run or the source of weights", place)
            return cls(Path(place).expanduser())
        bucket = buckets.LocalCopy.create(os.fspath(place))
        return cls(bucket.path, bucket)

    def _fetch(self, *, weights_only: bool) -> None:
        if self._bucket:
            needed = (
                self._config,
                self._metadata,
                self.checkpoints,
                *((self.metrics,) if weights_only else self._products),
            )
            self._bucket.fetch([path.name for path in needed], self.checkpoints.name)

    def __str__(self) -> str:
        return self._bucket.url if self._bucket else str(self.path)

    def shown(self, path: Path) -> str:
        """Returns one of the run's paths as the user knows it, which for a run in a bucket is its URL."""
        return f"{str(self).rstrip('/')}/{path.relative_to(self.path).as_posix()}" if self._bucket else str(path)

    def is_started(self) -> bool:
        """Returns whether it holds a training run, and not just evaluations from `arobust.evaluate`."""
        return self._config.exists() and not migrations.holds_only_evaluations(self.path)

    def looks_like_a_run(self) -> bool:
        """Tells a workdir, even a damaged one, from another folder that happens to hold a config.json."""
        marks = self._config, self._metadata, self.checkpoints, self.evaluations.path
        has_training = sum(path.exists() for path in marks) > 2 or (self._config.is_file() and self._metadata.is_file())
        return has_training or self.evaluations.exists()

    def read_settings(self) -> Settings:
        if self._holds_only_evaluations():
            raise UserError(
                f"{self} holds only evaluations from `arobust.evaluate`, and no network for the commands to use.\n"
                "Call `arobust.evaluate` again, or compare its figures with `arobust report`."
            )
        if not self._config.is_file():
            raise UserError(f"{self} is not a run: it has no config.json. Check --workdir.")
        try:
            settings = parsing.to_settings(files.read_json(self._config))
        except DamagedError as error:
            raise DamagedError(f"{error}\nRestore it, or choose another --workdir.") from error
        known = self._known_metadata()
        return dataclasses.replace(settings, is_from_format_1=bool(known and known.is_from_format_1))

    def read_metadata(self) -> RunMetadata:
        try:
            return records.read(self._metadata, RunMetadata)
        except DamagedError as error:
            raise DamagedError(
                f"{error} It alone records the classes, and the data that the run was trained on.\nRestore it from a "
                "copy, or start a run in another --workdir from these weights, with model.weights=RUN:STEP."
            ) from error

    def read_training(self) -> Training | None:
        """Returns the config and the metadata, or None if the directory holds only evaluations."""
        return None if self._holds_only_evaluations() else Training(self.read_settings(), self.read_metadata())

    def _holds_only_evaluations(self) -> bool:
        return not self.is_started() and not self.checkpoints.exists() and self.evaluations.exists()

    def known_class_names(self) -> list[str] | None:
        """Returns the run's classes in the order of its logits, or None if it has no readable run.json."""
        return known.class_names if (known := self._known_metadata()) else None

    def _known_metadata(self) -> RunMetadata | None:
        with contextlib.suppress(DamagedError):
            return records.read(self._metadata, RunMetadata)
        return None

    def read_metrics(self) -> list[dict[str, float]]:
        """Returns the training log, a record for each logged step.

        Checkpoints hold a copy of the best step's record, so losing the log does not change which is the best.
        """
        log = files.read_json_lines(self.metrics)
        for step in reversed(checkpoint_files.saved_steps(self.checkpoints)):
            with contextlib.suppress(DamagedError):
                best = checkpoint_files.read(self.checkpoints, step, [])["progress"].get("best")
                is_lost = best and all(record["step"] != best["step"] for record in log)
                return sorted([*log, best], key=lambda record: record["step"]) if is_lost else log
        return log

    def read_analysis(self) -> Analysis | None:
        """Returns the weight analysis, or None if it is missing or damaged. Every evaluation writes it again."""
        with contextlib.suppress(DamagedError):
            return records.read(self.analysis, Analysis)
        return None

    def write_analysis(self, analysis: Analysis) -> None:
        records.write(self.analysis, analysis)

    def read_completions(self) -> dict[str, str]:
        """Maps a hash of a sweep's settings to the name of the evaluation folder that was finished for them."""
        with contextlib.suppress(DamagedError, KeyError, TypeError, ValueError):
            return {key: str(name) for key, name in dict(files.read_json(self._sweeps)["finished"]).items()}
        return {}

    def add_completion(self, settings_hash: str, evaluation: str) -> None:
        files.write_json(self._sweeps, {"finished": self.read_completions() | {settings_hash: evaluation}})

    def check_free(self, *, for_training: bool) -> None:
        """Refuses a directory without a training run if it has files that would be overwritten or mistaken for ours."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The workdir {self} is a file. Choose another --workdir.")
        adds_to_evaluations = not for_training and (self.evaluations.exists() or self.evaluations.read_main())
        for path in (self.checkpoints, self.metrics, *(() if adds_to_evaluations else self._products)):
            if path.is_file() or any(each.is_file() for each in path.rglob("[!.]*")):
                raise UserError(f"{self} holds {path.name} but is not a run. Choose another --workdir.")

    def write_start(self, settings: Settings, metadata: RunMetadata | None) -> None:
        """Stores the config, and the metadata if it is given. The caller has checked that they belong here."""
        stored = self.read_settings() if self.is_started() else None
        if stored and self.evaluations.main.exists():
            main = self.evaluations.read_main()
            if main is None or main.eps == stored.eval.radii:
                # The top results.json answers the stored `eval` section, so that section stays.
                settings = dataclasses.replace(settings, eval=stored.eval)
        if metadata:
            records.write(self._metadata, metadata)
        if settings != stored:
            if stored and stored.is_from_format_1:
                self.evaluations.upgrade()  # They take parts of their provenance from the config.
            files.write_json(self._config, keys.nested(settings))
        self.publish()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the directory and keeps other writers out. The lock is freed however the process ends."""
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

    def publish(self) -> None:
        """Uploads what has changed, if the run is in a bucket."""
        if self._bucket and hosts.is_leader():
            self._bucket.send()

    def publish_progress(self) -> None:
        """Calls `publish` at most every ten minutes, since an evaluation's images are uploaded whole each time."""
        if self._bucket and time.monotonic() - self._bucket.sent_at > _PUBLISH_PROGRESS_SECONDS:
            self.publish()
