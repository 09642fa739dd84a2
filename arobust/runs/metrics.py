"""Writes the training log: metrics.jsonl, and the same numbers as TensorBoard events. Evaluations add theirs."""

import contextlib
import json
import time
import zlib
from pathlib import Path
from typing import Any, Self

# Not `SummaryWriter`, whose thread dies on a full disk and leaves training waiting for it for ever.
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from arobust.runs import records
from arobust.runs.directory import RunDirectory
from arobust.runs.results import Results
from arobust.runtime import files, hosts


class MetricsLog:
    """An open training log. On every host but the leader, it has no writer and no `records`, and does nothing."""

    def __init__(self, path: Path, writer: EventsWriter | None, records: list[dict[str, float]]) -> None:
        self._path, self._writer, self.records = path, writer, records

    @classmethod
    def open(cls, run: RunDirectory, start_step: int) -> Self:
        """Opens the run's log, and drops the records after `start_step`, which training is about to write again."""
        if not hosts.is_leader():
            return cls(run.metrics, None, [])
        kept = [record for record in run.read_metrics() if record["step"] <= start_step]
        files.write_atomically(run.metrics, "".join(json.dumps(record) + "\n" for record in kept))
        run.events.mkdir(exist_ok=True)
        # Absolute, since tensorboardX takes a relative path such as "s3:run" for a URL.
        log = cls(run.metrics, EventsWriter(str(run.events.absolute() / "events")), kept)
        log._add_event(start_step + 1, session_log=SessionLog(status=SessionLog.START))
        return log

    def write(self, step: int, epoch: float, values: dict[str, float]) -> None:
        if self._writer is None:
            return
        record = {"format_version": files.FORMAT_VERSION, "step": step, "epoch": epoch, **dict(sorted(values.items()))}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        self.records.append(record)
        for name, value in values.items():
            self._add_event(step, summary=scalar(name, value))

    def write_timing(self, step: int, name: str, value: float) -> None:
        """Writes a figure to TensorBoard alone, since metrics.jsonl comes out the same in every run of a config."""
        if self._writer is not None:
            self._add_event(step, summary=scalar(name, value))

    def _add_event(self, step: int, **content: Any) -> None:
        assert self._writer is not None
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def write_evaluation(run: RunDirectory, results: Results, *, is_own: bool) -> None:
    """Adds an evaluation's accuracies to TensorBoard at its step, once.

    They go under eval/ if it `is_own`, as the run's config asks for. Others get a group for each setting.
    """
    ending = f".{results.evaluation}-{zlib.crc32(json.dumps(results.accuracy).encode()):08x}"
    if any(run.events.glob(f"*{ending}")):
        return
    setting = records.replace(results, weights_sha256="").folder_name
    run.events.mkdir(exist_ok=True)
    with contextlib.closing(EventsWriter(str(run.events.absolute() / "events"), ending)) as writer:
        for column, accuracy in results.accuracy.items():
            summary = scalar(f"eval{'' if is_own else f'_{setting}'}/{column}", accuracy)
            writer.write_event(Event(wall_time=time.time(), step=results.step, summary=summary))
