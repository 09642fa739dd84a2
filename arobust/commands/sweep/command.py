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
    rounds = selection.select_runs(
        patterns=configs, study=study, methods=methods, seeds=seeds, overrides=overrides, grid=axes, workdir=path
    )
    sweep = Sweep.check(workdir or path, rounds, needs_data=not dry_run)
    if dry_run:
        print("\n".join(f"{sweep.status(name):10}{path / name}" for name in sweep.names))
        return
    failed, elsewhere, evaluated = sweep.run()
    if evaluated:
        with sweep.reporting():
            report.compare_and_show([sweep.path], sweep.path)
    if elsewhere:
        print(f"Other copies are still running {', '.join(elsewhere)}. The last to end completes the report.")
    if failed:
        reasons = "".join(f"\n  {name}: {' '.join(reason.split())}" for name, reason in failed.items())
        raise UserError(f"{len(failed)} of {len(sweep.names)} runs failed. The same command tries them again.{reasons}")
