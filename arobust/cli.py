"""The command line: parses the flags with absl, runs a command, and turns its failure into an exit status."""

import contextlib
import importlib
import logging
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

import arobust
from arobust.commands import usage
from arobust.commands.usage import COMMANDS, HOST_FLAGS, OVERRIDES, SUBJECTS
from arobust.errors import UserError, unknown
from arobust.runtime import failures, logs, stopping, text_files, tuning

logger = logging.getLogger(__name__)

_CLOSED_PIPE_STATUS = 141  # as shells report SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status.

    Without `argv`, this is the console entry point: it reads `sys.argv`, and applies the settings of `tuning`.
    """
    if argv is None:
        tuning.restart_with_huge_pages()
    try:
        _dispatch(sys.argv[1:] if argv is None else argv, is_console=argv is None)
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        if (status := _report_failure(error)) is None:
            raise
        return status
    return 0


def _dispatch(arguments: Sequence[str], *, is_console: bool) -> None:
    parsed, (name, *subjects), overrides = _parse(arguments)
    logs.set_up(parsed.verbosity)
    if name not in COMMANDS:
        raise unknown("command", name, filter(None, COMMANDS))
    if parsed.version:
        print("arobust", arobust.__version__)
    elif parsed.help or parsed.helpshort or parsed.helpfull:
        print(usage.help_text(name, parsed, full=parsed.helpfull))
    else:
        values = parsed.flag_values_dict() | {SUBJECTS: subjects, OVERRIDES: overrides}
        _check_flags(name, values)
        if is_console and not parsed.dry_run:
            tuning.turn_on(on_cpu=not COMMANDS[name].computes)
        joins_hosts = any(_is_given(values[flag]) for flag in HOST_FLAGS) and not parsed.dry_run
        with _with_other_hosts(parsed) if joins_hosts else contextlib.nullcontext():
            _run(COMMANDS[name], values)


def _run(command: usage.Command, values: dict[str, Any]) -> None:
    # Imported only now, since JAX takes seconds to import and must find the process already tuned.
    module = importlib.import_module(f"arobust.commands.{command.module}")
    module.main(**{flag: values[flag] for flag in command.needs + command.takes if flag not in HOST_FLAGS})


def _parse(arguments: Sequence[str]) -> tuple[flags.FlagValues, list[str], dict[str, str]]:
    """Returns the flags, the command's name followed by the other positional arguments, and the config overrides."""
    parsed = usage.define_flags()
    try:
        rest, overrides = take_overrides(list(_with_flagfiles(arguments)))
        positional = parsed(["arobust", *rest])[1:]
    except flags.UnrecognizedFlagError as error:
        known = [f"--{flag}" for flag in parsed if len(flag) > 1]
        raise unknown("flag", f"--{error.flagname}", known, listing=usage.SEE_HELP) from error
    except flags.Error as error:
        raise UserError(f"{str(error).removeprefix('ERROR:: ').rstrip('.')}.\n{usage.SEE_HELP}") from error
    for flag, value in parsed.flag_values_dict().items():
        if isinstance(value, str) and value in rest and value.startswith("--"):  # absl would take a flag as the value
            raise UserError(f"--{flag} needs a value, but {value} follows it.\n{usage.SEE_HELP}")
    return parsed, positional or [""], overrides


def _with_flagfiles(arguments: Sequence[str], parents: tuple[str, ...] = ()) -> Iterator[str]:
    """Replaces each --flagfile by the flags in it. absl's own reader would misread a file with a byte-order mark."""
    for argument in (remaining := iter(arguments)):
        flag, equals, path = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile") or not (path := path if equals else next(remaining, "")):
            yield argument
        elif path in parents:
            raise UserError(f"The flagfile {path} includes itself. Remove that line from {parents[-1]}.")
        else:
            lines = text_files.read_lines(path, "the flagfile")
            flags_in_file = [line for line in lines if line and not line.startswith(("#", "//"))]
            yield from _with_flagfiles(flags_in_file, (*parents, path))


def take_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Splits off `--config.key=value`, `--config.key value`, and the switches `--config.key` and `--noconfig.key`."""
    rest, overrides, remaining = [], {}, list(arguments)
    while remaining:
        argument = remaining.pop(0)
        flag, equals, value = argument.partition("=")
        if flag.startswith("--noconfig.") and not equals:
            overrides[flag.removeprefix("--noconfig.")] = "false"
        elif flag.startswith("--config."):
            if not equals:
                has_value = remaining and not re.fullmatch(r"--.*|-h|-v(=.*)?", remaining[0], re.DOTALL)
                value = remaining.pop(0) if has_value else "true"
            overrides[flag.removeprefix("--config.")] = value
        else:
            rest.append(argument)
    return rest, overrides


def _is_given(value: object) -> bool:
    return bool(value) or type(value) is int  # A process_id may be 0.


def _check_flags(name: str, values: dict[str, Any]) -> None:
    """Raises if the command lacks a flag that it needs, or was given one that it would ignore."""
    command, title = COMMANDS[name], f"arobust {name}".strip()
    advice = f"`{title} --help` shows what it takes."
    for flag in command.needs:
        if not _is_given(values[flag]):
            example = ", such as --config=quickstart" if flag == "config" else ""
            raise UserError(f"`{title}` needs --{flag}{example}.\n{advice}")
    for flag in usage.COMMAND_FLAGS:
        if _is_given(values[flag]) and flag not in command.needs + command.takes:
            spelt = {SUBJECTS: repr(" ".join(values[SUBJECTS])), OVERRIDES: "--config.* overrides"}
            raise UserError(f"`{title}` does not take {spelt.get(flag, f'--{flag}')}.\n{advice}")


@contextlib.contextmanager
def _with_other_hosts(parsed: flags.FlagValues) -> Iterator[None]:
    from arobust.runtime import hosts

    hosts.join(
        cluster=parsed.cluster,
        address=parsed.coordinator_address,
        processes=parsed.num_processes,
        process_id=parsed.process_id,
    )
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        status = _report_failure(error, several_hosts=hosts.count() > 1)
        if status is None:
            traceback.print_exc()
        hosts.leave(status or 1)


def _report_failure(error: BaseException, *, several_hosts: bool = False) -> int | None:
    """Prints the error's message and returns the exit status. Returns None for an unforeseen error."""
    if isinstance(error, BrokenPipeError):  # as in `arobust list | head`
        logs.discard_output(sys.stdout.fileno())
        return _CLOSED_PIPE_STATUS
    if isinstance(error, KeyboardInterrupt):
        logs.print_error(f"\n{stopping.MESSAGE}")
        return stopping.exit_status(error)
    if (message := failures.explain(error, several_hosts=several_hosts)) is None:
        return None
    logger.debug("The error below came from here:", exc_info=error)
    logs.print_error(f"Error: {message}")
    return 2
