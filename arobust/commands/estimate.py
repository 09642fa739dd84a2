"""The `estimate` command: predicts the time and the memory of a run or a sweep, and writes no run."""

import json
import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from arobust.commands import train
from arobust.commands.sweep import selection
from arobust.config import parsing
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.report.render import terminal
from arobust.report.tables import Cell, Table
from arobust.runtime import files, processes
from arobust.workflows import estimating
from arobust.workflows import job as jobs
from arobust.workflows.estimating import Estimate

logger = logging.getLogger(__name__)


def main(
    config: str | None,
    configs: str | None,
    study: str | None,
    methods: str | None,
    seeds: str | None,
    grid: list[str] | None,
    output: str | None,
    overrides: Mapping[str, str],
) -> None:
    if [bool(config), bool(configs), bool(study)].count(True) != 1:
        raise UserError("`arobust estimate` needs one of --config, --configs and --study, as in --config=quickstart.")
    file = Path(output).expanduser() if output else None
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise UserError(f"Cannot write {file}. Give --output the name of a file, in a folder that exists.")
    if config and not (methods or seeds or grid):
        settings, workdir = train.resolve(config, None, overrides)
        runs = {Path(workdir).name: [settings]}
    else:
        with tempfile.TemporaryDirectory() as empty:
            flags = {"patterns": config or configs, "study": study, "methods": methods, "seeds": seeds}
            rounds = selection.select_runs(
                **flags, overrides=overrides, grid=selection.parse_grid(grid or ()), workdir=Path(empty)
            )
        runs = {name: [each[name] for each in rounds] for name in rounds[0]}
    found = _estimate(runs)
    total = _total(list(found.values()))
    terminal.print_table(_table(found, total), [])
    print("Evaluation's time grows in step with the share of images that survive, here from none to all.")
    for name, each in found.items():
        if each.accumulation_steps != runs[name][0].train.accumulation_steps:
            print(
                f"The batch of {name} does not fit in memory. It does with "
                f"--config.train.accumulation_steps={each.accumulation_steps}, which these figures are for."
            )
    if file:
        content = total._asdict() | {"runs": {name: each._asdict() for name, each in found.items()}}
        files.write_atomically(file, json.dumps(content, indent=2) + "\n")


def _estimate(runs: dict[str, list[Settings]]) -> dict[str, Estimate]:
    """Times each distinct network once. Several get a process each, as in a sweep, so that each has its own peak."""
    groups, found = defaultdict(list), dict[str, Estimate]()
    for name, rounds in runs.items():
        for settings in rounds:
            jobs.check_settings(settings)
        groups[estimating.network_of(rounds[0])].append(name)
    for number, names in enumerate(groups.values(), start=1):
        logger.info("Timing network %d of %d: %s", number, len(groups), names[0])
        if len(groups) == 1:
            estimates = estimating.estimate([runs[name] for name in names])
        else:
            texts = [list(map(parsing.to_text, runs[name])) for name in names]
            estimates = list(map(Estimate._make, processes.call(estimating.estimate_from_text, texts)))
        found |= dict(zip(names, estimates, strict=True))
    return {name: found[name] for name in runs}


def _total(found: list[Estimate]) -> Estimate:
    seconds, ranges, peaks, parts, devices = zip(*found, strict=True)
    least, most = map(sum, zip(*ranges, strict=True))
    return Estimate(sum(seconds), (least, most), max(peaks), max(parts), devices[0])


def _table(found: dict[str, Estimate], total: Estimate) -> Table:
    rows = [
        [
            name,
            _duration(each.train_seconds),
            " to ".join(map(_duration, each.eval_seconds)),
            f"{each.peak_bytes / 2**30:.1f} GiB",
        ]
        for name, each in [*found.items(), *[("Total", total)] * (len(found) > 1)]
    ]
    headers = list(map(Cell, ("Run", "Training", "Evaluation", "Peak memory")))
    return Table(f"Estimated on {total.devices}", headers, [list(map(Cell, row)) for row in rows], [])


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
