"""How the commands print their log. In a user's own program, arobust leaves logging as it finds it."""

import io
import logging
import os
import sys

from tqdm import tqdm

_LEVELS = {-3: logging.CRITICAL, -2: logging.ERROR, -1: logging.WARNING, 0: logging.INFO, 1: logging.DEBUG}


class _Handler(logging.Handler):
    """Prints each record as a plain line on standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print_error(prefix + self.format(record))


def set_up(verbosity: int) -> None:
    """Sends the package's log to standard error. As in absl, -1 shows only warnings, 0 progress too, and 1 all."""
    logger = logging.getLogger("arobust")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(_LEVELS[min(max(verbosity, min(_LEVELS)), max(_LEVELS))])
    # Orbax narrates every save through absl, and logs the errors that it also raises.
    libraries = logging.getLogger("absl")
    libraries.handlers, libraries.propagate = logger.handlers, False
    libraries.setLevel(logging.INFO if verbosity > 0 else logging.CRITICAL)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A file's name may hold any bytes.


def print_error(text: str) -> None:
    """Prints on standard error. It never raises, since a closed pipe or a full log file must not end a run."""
    try:
        tqdm.write(text, file=sys.stderr)
    except OSError:
        discard_output(sys.stderr.fileno())


def verbosity() -> int:
    """Returns the verbosity that `set_up` was given, for passing on to another process."""
    level = logging.getLogger("arobust").level
    return next((number for number, known in _LEVELS.items() if known == level), 0)


def is_piped() -> bool:
    """Returns whether a command's log goes to a file or a pipe, such as Slurm's, and not to a terminal."""
    return any(isinstance(each, _Handler) for each in logging.getLogger("arobust").handlers) and not sys.stderr.isatty()


def discard_output(descriptor: int) -> None:
    """Redirects a stream whose reader has gone, so that later writes and the flush at exit do not fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
