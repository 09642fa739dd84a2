"""Tells which runs a sweep can skip, without building their networks. Each finished run keeps a receipt for that."""

import hashlib
import json
import logging
from collections.abc import Callable

from arobust.config import datasets, keys
from arobust.config.schema import DataSettings, Settings
from arobust.data.corruptions import REGENERATED
from arobust.data.split import SplitName
from arobust.errors import UserError
from arobust.evaluation import suites
from arobust.runs.directory import RunDirectory
from arobust.runs.records import Results
from arobust.runtime.user_code import is_import_path

logger = logging.getLogger(__name__)

_LATER_KEYS = (
    *("model.options", "data.test_list", "data.exif_rotation", "data.validation_examples", "data.extra"),
    *("data.extra_fraction", "train.options", "train.awp_gamma", "train.awp_start_epoch", "train.label_smoothing"),
    *("train.cutmix", "optimizer.schedule", "optimizer.drops", "optimizer.decay_norms_and_biases"),
    *("optimizer.peak_momentum", "optimizer.nesterov", "eval.search_precision"),
)

DataHash = Callable[..., str]  # `hash_data`, behind a cache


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


def needs_another_look(run: RunDirectory, settings: Settings, data_hash: DataHash) -> bool:
    """Returns whether a finished run's figures may be outdated, or one of its derived files is damaged.

    If so, the run is started again, and repeats only what it must. A run with user code, `model.weights`, extra
    images or corruption files is always started again, since only its own process can check those.
    """
    results = finished_results(run, settings)
    if (
        results is None
        or any(map(is_import_path, (settings.model.name, settings.train.method, settings.eval.suite)))
        or settings.model.weights
        or settings.data.extra
    ):
        return True
    if results.corruptions and results.corruptions.source != REGENERATED:
        return True
    revisions = (
        [(each.suite, each.suite_revision) for each in (results.curves or {}).values()] if settings.eval.curves else []
    )
    if any(
        suites.find(name).revision != number for name, number in [*revisions, (results.suite, results.suite_revision)]
    ):
        return True
    try:
        metadata = run.read_metadata()
        (folder := run.evaluation(results.evaluation)).read_verdicts(results)
        if run.read_analysis() is None or run.read_main_results() is None:
            return True
    except UserError:
        return True
    classes = tuple(metadata.class_names)
    signature = folder.read_signature()
    try:
        test = data_hash(settings.data, "test", classes, settings.eval.examples, in_full=bool(signature))
        train = (
            data_hash(settings.data, "train", classes, settings.data.train_examples) if settings.train.epochs else None
        )
    except UserError as error:
        logger.warning("%s counts as finished, but its data cannot be checked: %s", run.path.name, error)
        return False
    return (train, test) != (metadata.train_data_sha256, (signature or results).data_sha256)


def hash_data(
    options: DataSettings, split: SplitName, classes: tuple[str, ...], examples: int | None, in_full: bool = False
) -> str:
    """Returns the hash of a split's first `examples` as they are now. Callers cache it, since runs share their data."""
    whole = datasets.load_split(options, split, classes)
    subset = (whole.hold_out(options.validation_examples)[0] if split == "train" else whole).first(examples or 0)
    return subset.full_fingerprint() if in_full else subset.fingerprint()


def _hash(settings: Settings) -> str:
    # Later keys count only where they are set, so that the receipts which arobust 0.1 wrote still hold.
    defaults = keys.values(Settings())
    given = {
        key: value for key, value in keys.values(settings).items() if key not in _LATER_KEYS or value != defaults[key]
    }
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]
