"""Records all that produced a figure, and alone decides whether two figures are of the same thing.

`Provenance` is of an evaluation, and `Training` of the run behind it. What an earlier release did not
record is None, and is taken to match any value.
"""

import dataclasses
import functools
import hashlib
import json
from typing import Literal

import numpy as np

from arobust.adapters import output_fingerprint
from arobust.config import keys
from arobust.config.schema import Settings, TrainSettings
from arobust.runs.records import Record

NO_TRAINING = "none"  # The `method` of weights that were evaluated as they were given.
OWN_MODEL = "custom"  # The `model.name` of a network that was passed in as an object.

Part = Literal["weights", "computation", "images", "attacks"]
# The fields of `Provenance` on which a figure depends.
_PARTS: dict[Part, tuple[str, ...]] = {
    "weights": ("weights_sha256",),
    "computation": ("computation",),
    "images": ("examples", "data_sha256", "full_data_sha256", "preprocessing", "test_set"),
    "attacks": ("suite", "suite_revision", "eps", "seed", "search_precision", "targets_sha256"),
}
_MAY_BE_UNKNOWN = ("computation", "full_data_sha256")
# Stored folders are named after these, so they cannot change.
_IN_FOLDER_NAME = ("suite", "suite_revision", "eps", "examples", "seed", "weights_sha256", "data_sha256")
_ARCHITECTURE_TOLERANCES = 1e-3, 0.1  # of logits and of gradients, through which made-up weights magnify rounding


class Architecture(Record, frozen=True):
    """What a network computes with made-up weights, which is the same for every seed of an experiment."""

    logits: list[float]
    gradients: list[float]


class Preprocessing(Record, frozen=True):
    """How the test images were turned into the model's input."""

    image_size: int
    crop_fraction: float
    exif_rotation: bool
    interpolation: str = "bilinear"
    attacked_size: int | None = (
        None  # the side of small images, which are enlarged only after the attack has changed them
    )


class Provenance(Record, frozen=True, kw_only=True):
    """settings.json: which model was attacked, how, and on which images."""

    suite: str
    suite_revision: int
    eps: dict[str, float]  # the radius of each threat
    examples: int
    seed: int
    search_precision: str
    weights_sha256: str
    computation: str | None  # the id of the output fingerprint that is stored beside it
    architecture: Architecture | None  # what a trained network computed, whatever its weights
    data_sha256: str  # a quick hash of the test images, which reads only some of their files
    full_data_sha256: str | None  # a hash that reads all of them
    # Where they were last read from, or None if they were passed as arrays. It is no part of what they are.
    data_dir: str | None
    preprocessing: Preprocessing
    targets_sha256: str | None = None  # a hash of the images' target classes, if only those count as a success
    test_set: str = ""  # the `data.name` of the images, if that is not the run's own

    def differences(self, other: "Provenance") -> list[Part]:
        """Returns the parts in which the two differ. If there are none, they give the same figures."""
        return [part for part, names in _PARTS.items() if any(self._differs(other, name) for name in names)]

    def is_comparable(self, other: "Provenance") -> bool:
        """Returns whether both met the same attacks on the same images, with whatever model and seed."""
        names = {*_PARTS["images"], *_PARTS["attacks"]} - {"seed", "test_set"}
        return not any(self._differs(other, name) for name in names)

    def is_of_same_subject(self, other: "Provenance") -> bool:
        """Returns whether both are of the same weights, images and target classes, under whatever attacks."""
        return self.targets_sha256 == other.targets_sha256 and not {"weights", "images"} & set(self.differences(other))

    @property
    def folder_name(self) -> str:
        """The start of its folder's name. A number follows if another evaluation has that name already."""
        fields = json.dumps({name: getattr(self, name) for name in _IN_FOLDER_NAME}, sort_keys=True)
        suite = "".join(character if character.isalnum() else "_" for character in self.suite)
        return f"{suite}-{hashlib.sha256(fields.encode()).hexdigest()[:10]}"

    def _differs(self, other: "Provenance", name: str) -> bool:
        ours, theirs = getattr(self, name), getattr(other, name)
        return ours != theirs and not (name in _MAY_BE_UNKNOWN and None in (ours, theirs))


class RunMetadata(Record, frozen=True):
    """run.json: what a run knows beyond its config, recorded when it starts."""

    class_names: list[str]
    train_examples: int
    train_data_sha256: str | None
    data_notes: list[str]  # the ways in which the training data, or its preprocessing, is not the usual one
    total_steps: int
    parameters: int  # how many trainable numbers the network has
    versions: dict[str, str]
    devices: str
    training_radii: dict[str, float]  # the radius of each norm that training attacks in
    initial_weights_sha256: str | None = None  # the hash of the tensors that `model.weights` named, if it was set
    objective_sha256: str | None = None  # the hash of the code of a user's own objective, or in format 1 of its file
    optimizer_sha256: str | None = None  # likewise, of a user's own optimizer
    extra_examples: int = 0
    extra_data_sha256: str | None = None
    architecture: Architecture | None = None  # what the network computed when its training began
    is_from_format_1: bool = False  # whether the run was begun in that format


@dataclasses.dataclass(frozen=True, eq=False)
class Training:
    """A run's config.json and run.json. A workdir that holds only evaluations has neither."""

    settings: Settings
    metadata: RunMetadata

    @functools.cached_property
    def _experiment(self) -> tuple[object, ...]:
        stored = self.metadata
        sources = stored.train_data_sha256, stored.extra_data_sha256, stored.initial_weights_sha256
        code = stored.objective_sha256, stored.optimizer_sha256
        return keys.training_values(self.settings), code, stored.parameters, sources


def are_seeds(first: tuple[Training | None, Provenance], second: tuple[Training | None, Provenance]) -> bool:
    """Returns whether two evaluations are of one network, trained alike but for the seed, and so may be averaged."""
    (ours, our_evaluation), (theirs, their_evaluation) = first, second
    # Weights that were only evaluated, or a second run with the same seed, are no new sample.
    if not (ours and theirs and ours.settings.train.epochs) or ours.settings.seed == theirs.settings.seed:
        return False
    return (
        ours._experiment == theirs._experiment
        and may_be_same(ours.metadata.architecture, theirs.metadata.architecture)
        and may_be_same(our_evaluation.architecture, their_evaluation.architecture)
    )


def may_be_same(first: Architecture | None, second: Architecture | None) -> bool:
    if first is None or second is None:
        return True
    pairs = zip(
        (first.logits, first.gradients), (second.logits, second.gradients), _ARCHITECTURE_TOLERANCES, strict=True
    )
    return all(output_fingerprint.agree([ours], [theirs], tolerance) for ours, theirs, tolerance in pairs)


def hash_targets(targets: np.ndarray | None) -> str | None:
    """Returns the `targets_sha256` of these target classes."""
    return None if targets is None else hashlib.sha256(targets.astype("<i4").tobytes()).hexdigest()


def training_method(train: TrainSettings) -> str:
    """Returns the `method` field of a run that has these settings."""
    return train.method if train.epochs else NO_TRAINING
