"""Gives a run its first weights, and notices when their source has changed since the run started."""

import logging

import numpy as np
from flax import nnx

from arobust import data
from arobust.adapters import modules
from arobust.config import parsing
from arobust.config.schema import Settings
from arobust.errors import DamagedError, UserError
from arobust.runs import checkpoint_files
from arobust.runs.directory import RunDirectory
from arobust.runs.provenance import OWN_MODEL
from arobust.runs.resuming import KEYS_FROM_WEIGHTS
from arobust.weights import loading, networks, preprocessing, sources
from arobust.weights.downloads import MissingWeightsError
from arobust.weights.loading import Origin

logger = logging.getLogger(__name__)

# Another JAX version draws initial weights that differ by 2e-5. Those read from a file do not differ at all.
_TOLERANCE_OF_DRAWN_WEIGHTS = 1e-3


def as_recorded(settings: Settings) -> Settings:
    """Returns a new run's settings with what `model.weights` records, for each key that the user has not chosen.

    Fine-tuning takes only the network's options, since it may well be for other images.
    """
    about, values = sources.about(settings.model.weights) if settings.model.weights else {}, {}
    if not settings.train.epochs:
        values = {key: about[name] for key in KEYS_FROM_WEIGHTS if (name := key.removeprefix("data.")) in about}
    if about.get("model") == settings.model.name and not networks.is_factory(settings.model.name):
        values["model.options"] = about.get("options", {}) | settings.model.options
    return parsing.override(
        settings, {key: value for key, value in values.items() if key not in settings.chosen - {"model.options"}}
    )


def start(model: nnx.Module, run: RunDirectory, settings: Settings, test: data.Split) -> Origin:
    """Loads `model.weights`, if it is set, into the freshly built `model`.

    It raises if a new run would have to guess how they are run, or if the run has already started from other weights,
    whose figures would pass for those of the new ones.
    """
    source, is_saved = settings.model.weights, bool(checkpoint_files.saved_steps(run.checkpoints))
    try:
        origin = loading.start_from(model, settings, test.class_names, again=is_saved) if source else Origin()
    except MissingWeightsError:
        if not is_saved:
            raise
        logger.info("%s is not there to be checked, so %s goes on with the weights that it stored.", source, run)
        return Origin()
    if not run.is_started():
        _refuse_to_guess(model, settings, test, origin)
    if origin.is_foreign and not (is_saved or settings.train.epochs or sources.about(source)):
        origin = origin._replace(notes=(*origin.notes, *preprocessing.resizing_notes(settings, test)))
    if is_saved and _has_changed(model, run, settings, origin):
        what = f"{source} holds" if source else "The network starts with"
        raise UserError(
            f"{what} other weights now than when the run in {run} started, so that run's figures are not theirs.\n"
            "Choose another --workdir for the new weights, or restore the old ones."
        )
    return origin


def _refuse_to_guess(model: nnx.Module, settings: Settings, test: data.Split, origin: Origin) -> None:
    name, classes = settings.model.name, len(test.class_names)
    is_loaded_by_user = (networks.is_factory(name) or name == OWN_MODEL) and not settings.train.epochs
    keeps_their_labels = not origin.has_new_head if origin.is_foreign else is_loaded_by_user and not origin.sha256
    if keeps_their_labels and settings.data.class_order is None and test.order_is_ambiguous:
        raise UserError(
            "The class folders are numbers, and the weights do not record in which order they were trained on them.\n"
            "Set data.class_order=alphabetical (0, 1, 10, 11, 2, as torchvision's ImageFolder has them) or numeric."
        )
    reaches = name != OWN_MODEL and "data.mean" not in networks.unused_keys(model, settings, is_given=False)
    asks_pixels = origin.is_foreign and not origin.has_normalisation and reaches

    def load(chosen: Settings) -> nnx.Module:
        loading.start_from(other := networks.build(chosen, classes), chosen, test.class_names, again=True)
        return other

    if choices := preprocessing.open_choices(
        settings, classes, origin.family if origin.is_foreign else None, asks_pixels
    ):
        raise preprocessing.refusal(settings, choices, load, None if origin.has_new_head else test)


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
