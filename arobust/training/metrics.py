"""The training log: `metrics.jsonl`, and the same numbers as TensorBoard events."""

import json
from pathlib import Path

from tensorboardX import SummaryWriter

from arobust import files


class MetricsLog:
    def __init__(self, path: Path, events: Path, start_step: int) -> None:
        """Drops the records after `start_step`, which the run is about to write again."""
        kept = [record for record in files.read_json_lines(path) if record["step"] <= start_step]
        files.write_atomically(path, "".join(json.dumps(record) + "\n" for record in kept))
        self._path, self.events = path, events
        self._writer = SummaryWriter(str(events), purge_step=start_step + 1, flush_secs=10)

    def write(self, step: int, epoch: float, values: dict[str, float]) -> None:
        record = {"format_version": files.FORMAT_VERSION, "step": step, "epoch": epoch, **values}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()
