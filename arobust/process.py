"""Settings for a process that is arobust's own. Calls from users' Python leave all of these alone."""

import logging
import os

INTERRUPTED = 130  # the exit status after Ctrl-C


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def set_up() -> None:
    logger = logging.getLogger("arobust")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax narrates every save
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
