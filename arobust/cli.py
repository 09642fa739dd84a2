"""The command line: flags and commands, nothing else.

Commands import what they need when they run, so that a mistake in the flags is answered at once.
"""

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from arobust.errors import UserError, unknown
from arobust.runtime import failures, stopping, tuning

Overrides = dict[str, str]

_DESCRIPTION = """Adversarial training and robustness evaluation.

  arobust --config=C [--workdir=D]        train, evaluate, analyse and report; run it again to resume
  arobust train --config=C [--workdir=D]  training only
  arobust eval --workdir=D                evaluate a saved run
  arobust analyze --workdir=D             weight sparsity and norms of a saved run
  arobust verify --workdir=D              re-check a run's stored adversarial images
  arobust export --workdir=D --output=F   write a run's weights as safetensors
  arobust sweep --configs=P --workdir=D   many runs and their joint report; or --study=NAME
  arobust report D... [--output=O]        tables and plots over runs
  arobust list [configs|models]           what exists

Any config key can be set, as in --config.train.epochs=10 or --config.attack.eps=4/255.
Start with --config=quickstart."""

_FLAGS = {
    "config": "a config file or a shipped config's name, with optional variations, as in cifar10_pvtv2:trades",
    "workdir": "the run directory (default: under runs/)",
    "output": "the file to write; for report, a folder will do",
    "configs": "for sweep: config names, files or patterns, as in 'cifar100_*,cifar10_vit:nodecay'",
    "study": "for sweep: table1 to table8, figure1 or quickstart",
    "methods": "for sweep: any of pgd,trades,vanilla (default: each config's own)",
    "seeds": "for sweep: as in 0,1 or 0-4 (default: each config's own)",
    "coordinator_address": "for several hosts: the first one and a free port, as in node0:1234",
    "num_processes": "for several hosts: how many processes there are",
    "process_id": "for several hosts: which one this is, from 0",
    "cluster": "for several hosts: find those three out from slurm, gcetpu or gketpu",
}
_HOST_FLAGS = ("coordinator_address", "num_processes", "process_id", "cluster")


def _run(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.commands import jobs

    config, workdir = _config_and_workdir(arguments, overrides)
    _show(jobs.train_and_evaluate(config, workdir), workdir)


def _train(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.commands import jobs

    config, workdir = _config_and_workdir(arguments, overrides)
    jobs.train(config, workdir)
    if _is_leader():
        print(f"Training is finished. Evaluate it with: arobust eval --workdir={workdir}")


def _eval(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.commands import jobs

    _show(jobs.evaluate_saved(arguments.workdir, overrides), arguments.workdir)


def _analyze(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.commands import jobs
    from arobust.report.render.terminal import print_analysis

    print_analysis(jobs.analyze_saved(arguments.workdir, overrides))
    print("Layer by layer:", _within(arguments.workdir, "analysis.json"), "and report.html beside it")


def _sweep(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.commands.sweep import runner, selection

    flags = {name: getattr(arguments, name) for name in ("study", "methods", "seeds")}
    runs = selection.select_runs(patterns=arguments.configs, overrides=overrides, **flags)
    sweep = runner.Sweep(arguments.workdir or Path("runs", arguments.study or "sweep"), runs, dry=arguments.dry_run)
    if arguments.dry_run:
        print("\n".join(f"{sweep.status(name):10}{sweep.path / name}" for name in runs))
        return
    failed, elsewhere, finished = sweep.run()
    if finished:
        with sweep.reporting():
            _compare([sweep.path], sweep.path)
    if elsewhere:
        print(f"Other copies are still running {', '.join(elsewhere)}. The last to end completes the report.")
    if failed:
        reasons = "".join(f"\n  {name}: {' '.join(reason.split())}" for name, reason in failed.items())
        raise UserError(f"{len(failed)} of {len(runs)} runs failed. The same command tries them again.{reasons}")


def _report(arguments: argparse.Namespace, overrides: Overrides) -> None:
    folders = [*arguments.subjects, *filter(None, [arguments.workdir])]
    if not folders:
        raise UserError(
            "`arobust report` needs run directories, or folders that hold them, as in `arobust report runs`."
        )
    _compare(folders, arguments.output)


def _compare(folders: Sequence[str | Path], output: str | Path | None) -> None:
    from arobust.commands.report import write_report
    from arobust.report.render.terminal import print_comparison

    page, comparisons = write_report(folders, output)
    for comparison in comparisons:
        print_comparison(comparison)
    print(f"\nReport: {page}, with Markdown, LaTeX and CSV tables beside it")


def _verify(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.commands.verify import verify

    print("\n".join(verify(arguments.workdir, overrides)))


def _export(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.weights import loading

    loading.export(arguments.workdir, arguments.output)
    print(f"Weights: {arguments.output}")


def _list(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.commands import listing

    listing.show(arguments.subjects)


# Each command's function, the flags that it needs, and those that it may take ("config." for overrides).
_COMMANDS = {
    "": (_run, ("config",), ("workdir", "config.", *_HOST_FLAGS)),
    "train": (_train, ("config",), ("workdir", "config.", *_HOST_FLAGS)),
    "eval": (_eval, ("workdir",), ("config.", *_HOST_FLAGS)),
    "analyze": (_analyze, ("workdir",), ("config.",)),
    "verify": (_verify, ("workdir",), ("config.",)),
    "export": (_export, ("workdir", "output"), ()),
    "sweep": (_sweep, (), ("configs", "study", "methods", "seeds", "workdir", "dry_run", "config.")),
    "report": (_report, (), ("subjects", "workdir", "output")),
    "list": (_list, (), ("subjects",)),
}


def _config_and_workdir(arguments: argparse.Namespace, overrides: Overrides) -> tuple[Any, str]:
    from arobust.config import config_files, recipes

    config = recipes.to_config(recipes.to_settings(config_files.get_config(arguments.config), overrides))
    name = "-".join(config_files.name_parts(arguments.config)) + (f"-seed{config.seed}" if config.seed else "")
    return config, arguments.workdir or _within("runs", name)


def _show(results: dict[str, Any], workdir: str) -> None:
    from arobust.report.render.terminal import print_results

    if _is_leader():
        print_results(results)
        print("Results:", _within(workdir, "evaluations", results["evaluation"], "results.json"))
        print("Report: ", _within(workdir, "report.html"))


def _within(folder: str, *names: str) -> str:
    return os.path.join(folder, *names)  # noqa: PTH118 (Path would turn gs:// into gs:/)


def _is_leader() -> bool:
    from arobust.runtime import hosts

    return hosts.is_leader()


@contextlib.contextmanager
def _with_other_hosts(arguments: argparse.Namespace) -> Iterator[None]:
    from arobust.runtime import hosts

    hosts.join(
        cluster=arguments.cluster,
        address=arguments.coordinator_address,
        processes=arguments.num_processes,
        process_id=arguments.process_id,
    )
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        status = _report_failure(error)
        if status is None:
            traceback.print_exc()
        hosts.leave(status or 1)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.\n`arobust --help` shows the commands and flags.")


def _take_overrides(words: Sequence[str]) -> tuple[list[str], Overrides]:
    """Splits off `--config.key=value`, `--config.key value`, and the switches `--config.key`, `--noconfig.key`."""
    rest, overrides, waiting = [], {}, list(words)
    while waiting:
        word = waiting.pop(0)
        flag, equals, value = word.partition("=")
        if flag.startswith("--noconfig.") and not equals:
            overrides[flag.removeprefix("--noconfig.")] = "false"
        elif flag.startswith("--config."):
            if not equals:
                value = waiting.pop(0) if waiting and not waiting[0].startswith("--") else "true"
            overrides[flag.removeprefix("--config.")] = value
        else:
            rest.append(word)
    return rest, overrides


def _is_given(value: object) -> bool:
    return bool(value) or type(value) is int  # a process_id may be 0


def _dispatch(words: Sequence[str]) -> None:
    parser = _Parser("arobust", "%(prog)s [COMMAND] [FLAGS]", _DESCRIPTION, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("command", nargs="?", default="", help=argparse.SUPPRESS)
    parser.add_argument("subjects", nargs="*", help=argparse.SUPPRESS)
    for flag, meaning in _FLAGS.items():
        parser.add_argument(f"--{flag}", help=meaning, type=int if flag in ("num_processes", "process_id") else str)
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help="for sweep: only list the runs")
    rest, overrides = _take_overrides(words)
    arguments = parser.parse_intermixed_args(rest)
    if arguments.command not in _COMMANDS:
        raise unknown("command", arguments.command, filter(None, _COMMANDS))
    command, needed, optional = _COMMANDS[arguments.command]
    given = {name: value for name, value in vars(arguments).items() if _is_given(value) and name != "command"}
    title = f"arobust {arguments.command}".strip()
    for name in needed:
        if name not in given:
            parser.error(f"`{title}` needs --{name}" + (", such as --config=quickstart" if name == "config" else ""))
    for name in [*given, *(["config."] if overrides else [])]:
        if name not in needed + optional:
            parser.error(f"`{title}` does not take " + (repr(given[name][0]) if name == "subjects" else f"--{name}"))
    with _with_other_hosts(arguments) if given.keys() & _HOST_FLAGS else contextlib.nullcontext():
        command(arguments, overrides)


def _report_failure(error: BaseException) -> int | None:
    """Prints the message and returns the exit status, unless the error is unforeseen."""
    if isinstance(error, KeyboardInterrupt):
        print(f"\n{stopping.MESSAGE}", file=sys.stderr)
        return stopping.exit_status(error)
    if (message := failures.explain(error)) is None:
        return None
    print(f"Error: {message}", file=sys.stderr)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    if argv is None:
        tuning.restart_with_huge_pages()
    tuning.set_up()
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
    except (Exception, KeyboardInterrupt) as error:
        if (status := _report_failure(error)) is None:
            raise
        return status
    return 0
