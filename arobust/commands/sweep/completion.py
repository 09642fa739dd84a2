"""Keeps in each run a record of the settings for which a sweep has finished it.

The record says only that there are results. Whether they still hold is for the run's own process to decide, by their
provenance, as under any other command.
"""

import hashlib
import json

from arobust.config import keys
from arobust.config.schema import Settings
from arobust.runs.directory import RunDirectory
from arobust.runs.results import Results


def write(run: RunDirectory, settings: Settings, results: Results) -> None:
    """Records that the run is finished, and that `results` are what these settings ask for."""
    run.add_completion(_hash(settings), results.evaluation)


def is_finished(run: RunDirectory, settings: Settings) -> bool:
    name = run.read_completions().get(_hash(settings))
    return name is not None and run.evaluations.folder(name).is_finished()


def _hash(settings: Settings) -> str:
    given = keys.without_defaults(keys.values(settings))
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]
