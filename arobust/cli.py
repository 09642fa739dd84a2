"""The command line: flags and commands, nothing else.

Commands import what they need when they run, so that a mistake in the flags is answered at once.
"""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from arobust.errors import UserError, unknown

Overrides = dict[str, str]

_DESCRIPTION = """Adversarial training and robustness evaluation.

  arobust --config=C [--workdir=D]        train, evaluate and write the report; run it again to resume
  arobust train --config=C [--workdir=D]  training only
  arobust eval --workdir=D                evaluate a saved run
  arobust verify --workdir=D              re-check a run's stored adversarial images
  arobust export --workdir=D --output=F   write a run's weights as safetensors
  arobust list [configs|models]           what exists

Any config key can be set, as in --config.train.epochs=10 or --config.attack.eps=4/255.
Start with --config=quickstart."""

_FLAGS = {
    "config": "a config file or a shipped config's name, with optional variations, as in cifar10_pvtv2:trades",
    "workdir": "the run directory (default: under runs/)",
    "output": "the file to write",
}


def _run(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.experiment import jobs

    config, workdir = _config_and_workdir(arguments, overrides)
    _show(jobs.train_and_evaluate(config, workdir), workdir)


def _train(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.experiment import jobs

    config, workdir = _config_and_workdir(arguments, overrides)
    jobs.train(config, workdir)
    print(f"Training is finished. Evaluate it with: arobust eval --workdir={workdir}")


def _eval(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.experiment import jobs

    _show(jobs.evaluate_saved(arguments.workdir, overrides), arguments.workdir)


def _verify(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.experiment.verification import verify

    print("\n".join(verify(arguments.workdir, overrides)))


def _export(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.experiment import weights

    weights.export(arguments.workdir, arguments.output)
    print(f"Weights: {arguments.output}")


def _list(arguments: argparse.Namespace, overrides: Overrides) -> None:
    from arobust.experiment import listing

    listing.show(arguments.subject)


# Each command's function, the flags that it needs, and those that it may take ("config." for overrides).
_COMMANDS = {
    "": (_run, ("config",), ("workdir", "config.")),
    "train": (_train, ("config",), ("workdir", "config.")),
    "eval": (_eval, ("workdir",), ("config.",)),
    "verify": (_verify, ("workdir",), ("config.",)),
    "export": (_export, ("workdir", "output"), ()),
    "list": (_list, (), ("subject",)),
}


def _config_and_workdir(arguments: argparse.Namespace, overrides: Overrides) -> tuple[Any, Path]:
    from arobust.experiment import configs, recipes

    config = recipes.to_config(recipes.to_settings(configs.get_config(arguments.config), overrides))
    name = configs.run_name(arguments.config) + (f"-seed{config.seed}" if config.seed else "")
    return config, Path(arguments.workdir or Path("runs") / name)


def _show(results: dict[str, Any], workdir: str | Path) -> None:
    from arobust.report.tables import print_results

    print_results(results)
    print(f"Results: {Path(workdir, 'evaluations', results['evaluation'], 'results.json')}")
    print(f"Report:  {Path(workdir, 'report.html')}")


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


def _dispatch(words: Sequence[str]) -> None:
    parser = _Parser("arobust", "%(prog)s [COMMAND] [FLAGS]", _DESCRIPTION, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("command", nargs="?", default="", help=argparse.SUPPRESS)
    parser.add_argument("subject", nargs="?", help=argparse.SUPPRESS)
    for flag, meaning in _FLAGS.items():
        parser.add_argument(f"--{flag}", help=meaning)
    rest, overrides = _take_overrides(words)
    arguments = parser.parse_intermixed_args(rest)
    if arguments.command not in _COMMANDS:
        raise unknown("command", arguments.command, filter(None, _COMMANDS))
    command, needed, optional = _COMMANDS[arguments.command]
    given = {name: value for name, value in vars(arguments).items() if value and name != "command"}
    title = f"arobust {arguments.command}".strip()
    for name in needed:
        if name not in given:
            parser.error(f"`{title}` needs --{name}" + (", such as --config=quickstart" if name == "config" else ""))
    for name in [*given, *(["config."] if overrides else [])]:
        if name not in needed + optional:
            parser.error(f"`{title}` does not take " + (repr(given[name]) if name == "subject" else f"--{name}"))
    command(arguments, overrides)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _set_up_process() -> None:
    logger = logging.getLogger("arobust")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax narrates every save
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    _set_up_process()
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted. The same command carries on from what was last saved.", file=sys.stderr)
        return 130
    return 0
