"""Gives a run its first weights, and notices when their source has changed since the run started."""

import logging
from collections.abc import Sequence

import numpy as np
from flax import nnx

from arobust.adapters import modules
from arobust.config.schema import Settings
from arobust.errors import DamagedError, UserError
from arobust.runs import checkpoint_files
from arobust.runs.directory import RunDirectory
from arobust.runs.provenance import OWN_MODEL
from arobust.weights import loading, networks
from arobust.weights.loading import Origin
from arobust.weights.weight_files import MissingWeightsError

logger = logging.getLogger(__name__)

# Another JAX version draws initial weights that differ by 2e-5. Those read from a file do not differ at all.
_TOLERANCE_OF_DRAWN_WEIGHTS = 1e-3


def start(model: nnx.Module, run: RunDirectory, settings: Settings, class_names: Sequence[str]) -> Origin:
    """Loads `model.weights`, if it is set, into the freshly built `model`.

    It raises if the run has already started from other weights, whose figures would pass for those of the new ones.
    """
    source, is_saved = settings.model.weights, bool(checkpoint_files.saved_steps(run.checkpoints))
    try:
        origin = loading.start_from(model, settings, class_names, offline=is_saved) if source else Origin()
    except MissingWeightsError:
        if not is_saved:
            raise
        logger.warning("%s is not there to be checked, so %s goes on with the weights that it stored.", source, run)
        return Origin()
    if is_saved and _has_changed(model, run, settings, origin):
        what = f"{source} holds" if source else "The network starts with"
        raise UserError(
            f"{what} other weights now than when the run in {run} started, so that run's figures are not theirs.\n"
            "Choose another --workdir for the new weights, or restore the old ones."
        )
    return origin


def _has_changed(model: nnx.Module, run: RunDirectory, settings: Settings, origin: Origin) -> bool:
    try:
        recorded = run.read_metadata().initial_weights_sha256
    except DamagedError:
        recorded = None
    if recorded and origin.sha256:
        return recorded != origin.sha256
    is_users = networks.is_factory(settings.model.name) or settings.model.name == OWN_MODEL
    if settings.train.epochs or not (origin.sha256 or is_users):
        return False
    # Without training, the checkpoint is the first weights. A user's network may have loaded them by itself.
    stored = checkpoint_files.read_newest(run.checkpoints, ["weights"])["weights"]
    fresh = modules.get_weights(model)
    modules.check_fit(fresh, stored, run)
    tolerance = 0 if origin.sha256 else _TOLERANCE_OF_DRAWN_WEIGHTS
    pairs = ((np.asarray(fresh[name], np.float64), np.asarray(stored[name], np.float64)) for name in stored)
    return any(np.linalg.norm(new - old) > tolerance * np.linalg.norm(old) for new, old in pairs)
