"""Lets a sweep skip its finished runs without building their networks. Each run keeps a receipt for that."""

import hashlib
import json

from arobust.config import keys
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runs.directory import RunDirectory
from arobust.runs.records import Results


def write(run: RunDirectory, settings: Settings, results: Results) -> None:
    """Records that the run is finished, and that `results` are what these settings ask for."""
    run.add_sweep_receipt(_hash(settings), results.evaluation)


def finished_results(run: RunDirectory, settings: Settings) -> Results | None:
    """Returns the results that a receipt for these settings names, or None if there are none that can be read."""
    try:
        name = run.read_sweep_receipts().get(_hash(settings))
        return run.evaluation(name).read_results() if name else None
    except UserError:  # The run's own process will rebuild the file, or say what is wrong with it.
        return None


def _hash(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(keys.values(settings), sort_keys=True).encode()).hexdigest()[:16]
