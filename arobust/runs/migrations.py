"""Upgrades what earlier releases stored, in memory and as it is read, so that all other code knows only today's format.

Format 1 is that of arobust 0.1 and 0.2. Nothing here writes, since `report` and `verify` must leave a run as it is.
A change that a new field's default cannot express needs a higher `files.FORMAT_VERSION`, and a step here.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from arobust.errors import DamagedError
from arobust.runtime import files

Fields = dict[str, Any]

_COLUMNS_1 = {
    "pgd": ("PGD-20", "upper_bound"),
    "dense_pgd": ("Dense PGD-20 (weak)", "weak"),
    "autoattack": ("AutoAttack", "standard"),
    "fast": ("Fast", "standard"),
    "rand": ("APGD with 20 EOT samples", "standard"),
}
# The values that a default or a shipped config had in format 1, and has now. A run that was begun with them keeps them.
DEFAULTS_CHANGED_SINCE_1: list[tuple[Fields, Fields]] = [
    ({"eval.suite": "paper"}, {"eval.suite": "paper,fast"}),
    ({"eval.suite": "paper_pgd"}, {"eval.suite": "paper_pgd,fast"}),
    ({"eval.suite": "pgd"}, {"eval.suite": "fast"}),
    ({"eval.checkpoint": "last"}, {"eval.checkpoint": "best"}),
    ({"data.augmentation": ("pad_crop", "flip")}, {"data.augmentation": ("reflect_pad_crop", "flip")}),
    (
        {"model.name": "preactresnet18_cifar", "model.options": {}},
        {"model.name": "preactresnet_cifar", "model.options": {"shortcut": "raw"}},
    ),
]
# Words of format 1's warnings about a model that is now refused, or attacked in another way.
_INVALID_1 = {
    "logits vary between calls": "the model is randomised, and the suite was not 'rand'",
    "depend on its place in the batch": "an image's logits depend on its place in the batch",
    "depend on its batch mates": "an image's logits depend on its batch mates",
    "returns probabilities": "the model returns probabilities, which were attacked as if they were logits",
}


def read_json(path: Path) -> Fields:
    """Returns the fields of one of a run's JSON files, in today's format."""
    version, fields = files.read_versioned(path)
    try:
        if version == 1 and path.name == "run.json":
            return _metadata_1(fields, path.parent)
        if version == 1 and path.name in ("settings.json", "results.json"):
            return _evaluation_1(fields, path)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DamagedError(f"{path} is damaged: it does not have the fields of format 1.") from error
    return fields


def holds_only_evaluations(run: Path) -> bool:
    """Returns whether a folder's config.json is the stand-in that `evaluate(workdir=...)` wrote in format 1."""
    version, config = _json(run / "config.json")
    has_no_network = config.get("model", {}).get("name") == "custom" and config.get("train", {}).get("epochs") == 0
    return version == 1 and has_no_network and not any(run.glob("checkpoints/[0-9]*"))


def upgrade_progress(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Upgrades a column's saved progress. Such a file has no version, but only format 1 has the array `standing`."""
    if "standing" not in arrays:
        return arrays
    count = len(unbroken := arrays["standing"])
    later = {"infeasible_point": np.zeros(count, bool), "gradient_errors": np.full((count, 2), np.nan, np.float32)}
    return later | arrays | {"unbroken": unbroken}


@contextlib.contextmanager
def checkpoint_table(folder: Path, version: int) -> Iterator[Path]:
    """Yields a folder from which Orbax can read one table of a checkpoint.

    Under a path with brackets, arobust 0.1 saved the arrays of its one process but not the index that Orbax merges
    from them. That process's own index serves as well.
    """
    parts = list(folder.glob("ocdbt.process_*"))
    if version > 1 or (folder / "manifest.ocdbt").exists() or len(parts) != 1:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="arobust-") as scratch:
        for path in (folder / "_METADATA", *parts[0].iterdir()):
            Path(scratch, path.name).symlink_to(path.resolve())
        yield Path(scratch)


def _metadata_1(fields: Fields, run: Path) -> Fields:
    fields = fields | {"is_from_format_1": True}
    if "training_radii" in fields:
        return fields
    config = files.read_json(run / "config.json")
    radii = {} if config["train"]["method"] == "vanilla" else {config["attack"]["norm"]: config["attack"]["eps"]}
    return fields | {"training_radii": radii}


def _evaluation_1(fields: Fields, path: Path) -> Fields:
    """Fills in the provenance from the output fingerprint and the config, where format 1 kept those parts."""
    is_top = path.name == "results.json" and (path.parent / "config.json").exists()
    folder = path.parent / "evaluations" / fields["evaluation"] if is_top else path.parent
    run = folder.parents[2 if folder.parent.name == "outdated" else 1]
    config, fingerprint = files.read_json(run / "config.json"), folder / "signature.npz"
    data = config["data"]
    is_main = _json(run / "results.json")[1].get("evaluation") == folder.name
    added: Fields = {"computation": None, "architecture": None, "full_data_sha256": None}
    added["data_dir"] = data["dir"] if is_main else None
    if fingerprint.exists():
        added["computation"] = files.short_sha256(fingerprint)
        with contextlib.suppress(DamagedError):  # That shows when the fingerprint itself is needed.
            arrays = files.read_arrays(fingerprint)
            place, data["image_size"] = str(arrays["data_dir"]), arrays["images"].shape[1]
            added["data_dir"] = None if place.startswith("in memory: ") else place
            added["full_data_sha256"] = str(arrays["data_sha256"])
    precision = config["eval"].get("search_precision", "default")
    preprocessing = {"image_size": data["image_size"], "crop_fraction": data["test_crop_fraction"]}
    preprocessing["exif_rotation"] = data.get("exif_rotation", True)
    fields = fields | added | {"search_precision": precision, "preprocessing": preprocessing}
    return _results_1(fields, run) if path.name == "results.json" else fields


def _results_1(fields: Fields, run: Path) -> Fields:
    accuracy, columns, stored = fields["accuracy"], {}, {}
    for name in (name for name in accuracy if name not in ("clean", "worst_case")):
        attack, _, norm = name.rpartition("_")
        title, strength = _COLUMNS_1.get(attack, (attack, "upper_bound"))
        strength = "upper_bound" if name == "rand_l1" else strength
        columns[name] = {"attack": attack, "norm": norm, "title": title, "strength": strength}
        columns[name] |= fields.get("columns", {}).get(name, {})
    for name, entry in fields["stored"].items():
        broken = round((accuracy["clean"] - accuracy[name]) * fields["examples"])
        stored[name] = {"omitted": broken - entry["images"]} | entry
    method, parameters = fields["method"] if fields["step"] else "none", _json(run / "run.json")[1].get("parameters", 0)
    if not columns:
        for name in ("accuracy", "intervals"):
            fields[name] = {"clean": fields[name]["clean"]}
    is_named = fields["dataset"] != "custom" and ":" not in fields["dataset"] and fields["data_dir"] is not None
    fields["is_public"] = is_named and not any("official" in note for note in fields["data_notes"])
    warned = " ".join(fields["warnings"])
    fields["invalid"] = next((why for words, why in _INVALID_1.items() if words in warned), "")
    return fields | {"columns": columns, "stored": stored, "method": method, "parameters": parameters}


def _json(path: Path) -> tuple[int, Fields]:
    """Returns a file's version and its fields as they are stored, or no fields if it is damaged."""
    with contextlib.suppress(DamagedError):
        return files.read_versioned(path)
    return 0, {}
