"""What the `sweep` command does, from its flags to its report."""

from collections.abc import Mapping
from pathlib import Path

from arobust.commands import report
from arobust.commands.sweep import selection
from arobust.commands.sweep.runner import Sweep
from arobust.errors import UserError


def main(
    configs: str | None,
    study: str | None,
    methods: str | None,
    seeds: str | None,
    grid: list[str] | None,
    workdir: str | None,
    dry_run: bool,
    overrides: Mapping[str, str],
) -> None:
    path, axes = Path(workdir or Path("runs", study or "sweep")).expanduser(), selection.parse_grid(grid or ())
    rounds, overridden = selection.select_runs(
        patterns=configs, study=study, methods=methods, seeds=seeds, overrides=overrides, grid=axes, workdir=path
    )
    runs = rounds[0]
    sweep = Sweep.check(workdir or path, runs, needs_data=not dry_run)

    def status(name: str) -> str:
        statuses = (Sweep(path, each, sweep.refused).status(name) for each in rounds)
        return next((each for each in statuses if each != "finished"), "finished")

    if dry_run:
        print("\n".join(f"{status(name):10}{path / name}" for name in runs))
        return
    failed, elsewhere, finished = sweep.run(overridden)
    for later in rounds[1:]:
        outcome = Sweep(path, {name: later[name] for name in finished}, {}).run(overridden)
        failed |= outcome.failed
        elsewhere = sorted({*(name for name in elsewhere if status(name) != "finished"), *outcome.elsewhere})
    if finished:
        with sweep.reporting():
            report.compare_and_show([sweep.path], sweep.path)
    if elsewhere:
        print(f"Other copies are still running {', '.join(elsewhere)}. The last to end completes the report.")
    if failed:
        reasons = "".join(f"\n  {name}: {' '.join(reason.split())}" for name, reason in failed.items())
        raise UserError(f"{len(failed)} of {len(runs)} runs failed. The same command tries them again.{reasons}")
