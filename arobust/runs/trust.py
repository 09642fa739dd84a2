"""Keeps the code that a run names from being imported, unless this user has named it for that run.

A run may come from anybody, so the record lies outside it: an empty file in the user's data folder, named by a hash of
the run's settings, the code's name, and the place from which it is imported. So a run may move and stay trusted.
"""

import hashlib
import json
import logging
import os
from pathlib import Path

from arobust.config import keys
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runtime import user_code

logger = logging.getLogger(__name__)


def remember(settings: Settings, names: str) -> None:
    """Records that the user has named this network or these suites for the run that has these settings."""
    for name in filter(user_code.is_import_path, names.split(",")):
        try:
            (record := _record(settings, name)).parent.mkdir(parents=True, exist_ok=True)
            record.touch()
        except OSError as error:
            logger.info("Later commands will need --trust_code for %s, since its record failed: %s", name, error)


def check(run: object, settings: Settings, *, suites: str = "") -> None:
    """Raises, and shows what would run, if the user has not named the run's network or one of these suites."""
    options = ", ".join(f"{name}={value!r}" for name, value in settings.model.options.items())
    named = [("network", settings.model.name, options)] + [
        ("attack", name, "") for name in dict.fromkeys(suites.split(","))
    ]
    lines = [
        f"  its {what}, {f'{name}({arguments})'!r}, from {user_code.locate(name) or 'a module that has no file here'}"
        for what, name, arguments in named
        if user_code.is_import_path(name) and not _record(settings, name).exists()
    ]
    if lines:
        advice = "Read that code, and if you trust it, pass --trust_code (in Python, trust_code=True)."
        raise UserError("\n".join([f"{run} names code that you have not chosen, and that would run:", *lines, advice]))


def _record(settings: Settings, name: str) -> Path:
    what = json.dumps(
        [keys.without_defaults(keys.fixed_values(settings)), name, user_code.locate(name)], sort_keys=True
    )
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share", "arobust", "trusted")
    return folder / hashlib.sha256(what.encode()).hexdigest()
