"""The training log: `metrics.jsonl`, and the same numbers as TensorBoard events. The leading host keeps it."""

import json
import time
from pathlib import Path
from typing import Any

# Not `SummaryWriter`, whose thread dies on a full disk and leaves training waiting for it for ever.
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from arobust.runtime import files, hosts


def last_logged_step(path: Path) -> int:
    return max((record["step"] for record in files.read_json_lines(path)), default=0)


class MetricsLog:
    def __init__(self, path: Path, events: Path, start_step: int) -> None:
        """Drops the records after `start_step`, which the run is about to write again."""
        self._path, self._writer = path, None
        if hosts.is_leader():
            kept = [record for record in files.read_json_lines(path) if record["step"] <= start_step]
            files.write_atomically(path, "".join(json.dumps(record) + "\n" for record in kept))
            events.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(events / "events"))
            self._add_event(start_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, epoch: float, values: dict[str, float]) -> None:
        if self._writer is None:
            return
        record = {"format_version": files.FORMAT_VERSION, "step": step, "epoch": epoch, **dict(sorted(values.items()))}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        for name, value in values.items():
            self._add_event(step, summary=scalar(name, value))

    def _add_event(self, step: int, **content: Any) -> None:
        assert self._writer is not None
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
