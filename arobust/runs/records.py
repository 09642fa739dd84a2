"""What a run's JSON files hold, as typed records: run.json, results.json and analysis.json.

docs/runs.md describes the same fields for users. A field that is added needs a default, since stored runs lack it.
"""

import hashlib
import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

import arobust
from arobust.config.schema import Settings, TrainSettings
from arobust.errors import DamagedError
from arobust.runtime import files, hosts

NO_TRAINING = "none"  # The `method` of a run with no epochs, which evaluates the weights that it was given.


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A frozen record. A field that has its default value is left out of the file."""


class RunMetadata(Record, frozen=True):
    """run.json: what a run knows beyond its config, recorded when it starts.

    Attributes:
        data_notes: The ways in which the training data, or its preprocessing, is not the usual one.
        parameters: How many trainable numbers the network has.
        initial_weights_sha256: The hash of the tensors that `model.weights` named, if it was set.
        training_radii: The radius of each norm that training attacks in. Runs from arobust 0.1 lack it.
        objective_sha256: The hash of the file that holds a user's own objective.
    """

    class_names: list[str]
    train_examples: int
    train_data_sha256: str | None
    data_notes: list[str]
    total_steps: int
    parameters: int
    versions: dict[str, str]
    devices: str
    initial_weights_sha256: str | None = None
    training_radii: dict[str, float] | None = None
    objective_sha256: str | None = None
    extra_examples: int = 0
    extra_data_sha256: str | None = None


class EvaluationInputs(Record, frozen=True):
    """settings.json: which weights were attacked, how, and on which images. `eps` is the radius of each norm."""

    suite: str
    suite_revision: int
    eps: dict[str, float]
    examples: int
    seed: int
    weights_sha256: str
    data_sha256: str

    @property
    def folder_name(self) -> str:
        """A name that differs whenever one of these fields does. Stored runs are found by it, so it cannot change."""
        fields = {name: getattr(self, name) for name in EvaluationInputs.__struct_fields__}
        suite = "".join(character if character.isalnum() else "_" for character in self.suite)
        return f"{suite}-{hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:10]}"


class ColumnInfo(Record, frozen=True):
    """The attack and the norm behind one column of results."""

    attack: str
    norm: str


class StoredImages(Record, frozen=True):
    """How many of a column's adversarial images are in its file, and how many `eval.store_megabytes` kept out."""

    images: int
    sha256: str
    omitted: int | None = None


class RadiusCurve(Record, frozen=True):
    """The accuracy at each of several radii in one norm, and the suite that measured it."""

    eps: list[float]
    accuracy: list[float]
    suite: str
    suite_revision: int
    warnings: list[str] = []


class CorruptionScores(Record, frozen=True):
    """Accuracy on the common corruptions.

    Attributes:
        source: Whether the images were the official files or were regenerated.
        edition: The image size, 32 or 224, whose severity levels were used.
        accuracy: For each corruption, the accuracy at the five severities.
        normalized_mce: On ImageNet, the mean of each corruption's error over AlexNet's.
    """

    source: str
    edition: int
    accuracy: dict[str, list[float]]
    mean_accuracy: float
    mean_error: float
    normalized_mce: float | None = None


class Results(EvaluationInputs, frozen=True):
    """results.json: the figures of one evaluation. It also has the fields of `EvaluationInputs`.

    Attributes:
        evaluation: The name of its folder under evaluations/.
        method: How the weights were trained, or NO_TRAINING.
        step: The training step whose weights were evaluated.
        data_notes: The ways in which the data, or its preprocessing, is not the usual one.
        accuracy: For "clean", each column and "worst_case", the share of images that were classified correctly.
        intervals: The 95% interval of each accuracy.
        warnings: Reasons to doubt the figures.
        stored: The adversarial images of each column.
        forward_passes: How many images were put through the model, padding included.
        backward_passes: For how many of those the gradient was taken.
        columns: The attack and norm of each column.
        curves: If asked for, the curve of each norm.
        corruptions: If asked for, the scores on the common corruptions.
    """

    evaluation: str
    model: str
    dataset: str
    method: str
    step: int
    data_notes: list[str]
    accuracy: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    warnings: list[str]
    stored: dict[str, StoredImages]
    forward_passes: int
    backward_passes: int
    versions: dict[str, str]
    devices: str
    columns: dict[str, ColumnInfo] = {}
    curves: dict[str, RadiusCurve] | None = None
    corruptions: CorruptionScores | None = None

    def radius(self, column: str) -> float | None:
        """Returns the radius at which a column was attacked, or None for "clean" and "worst_case"."""
        return self.eps[self.columns[column].norm] if column in self.columns else None

    @property
    def all_warnings(self) -> list[str]:
        """The warnings of the main figures, and then those of the curves."""
        return [*self.warnings, *(text for curve in (self.curves or {}).values() for text in curve.warnings)]


class WeightMeasures(Record, frozen=True):
    """The number, sparsity and norms of some weights. docs/studies.md defines each measure."""

    weights: int
    gini: float
    hoyer: float
    near_zero: float
    l1_norm: float
    spectral_norm: float


class LayerMeasures(WeightMeasures, frozen=True):
    """The measures of one layer. Its `kind` is "attention", "mlp", "convolution" or "dense"."""

    name: str
    kind: str


class KindMeasures(WeightMeasures, frozen=True):
    """The measures of all `layers` of one kind, or of the whole network."""

    layers: int


class Histogram(Record, frozen=True):
    """For each kind of layer, how many weights fall into each of the equal bins from -`limit` to `limit`."""

    limit: float
    counts: dict[str, list[int]]


class Certificate(Record, frozen=True):
    """The paper's Theorem 1, applied to `examples` test images at the Linf radius `eps`."""

    eps: float
    examples: int
    complexity: float
    certified_accuracy: float
    certified_radii: list[float]


class Analysis(Record, frozen=True):
    """analysis.json: the measures of the weights of one step. `summary` is by kind of layer, and for "all"."""

    weights_sha256: str
    step: int
    summary: dict[str, KindMeasures]
    histogram: Histogram | None
    layers: list[LayerMeasures]
    theorem1: Certificate | None = None


R = TypeVar("R", bound=Record)

replace = msgspec.structs.replace
as_fields = msgspec.structs.asdict
as_json = msgspec.to_builtins


def training_method(train: TrainSettings) -> str:
    """Returns the `method` field of a run that has these settings."""
    return train.method if train.epochs else NO_TRAINING


def training_radii(settings: Settings, metadata: RunMetadata) -> dict[str, float]:
    """Returns the radii that a run trains against, also for one that has not recorded them."""
    if metadata.training_radii is not None:
        return metadata.training_radii
    return {} if settings.train.method == "vanilla" else {settings.attack.norm: settings.attack.eps}


def library_versions() -> dict[str, str]:
    """Returns the `versions` field: those of the libraries that can change a figure."""
    libraries = {name: version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    return {"arobust": arobust.__version__, **libraries}


def from_leader(read_record: Callable[[], R], kind: type[R]) -> R:
    """Calls `read_record` on the leading host, and gives its record to every host. Every host must call it."""
    return msgspec.convert(json.loads(hosts.from_leader(lambda: json.dumps(as_json(read_record())))), kind)


def write(path: Path, record: Record) -> None:
    files.write_json(path, as_json(record))


def read(path: Path, kind: type[R]) -> R:
    """Returns the record in a file. Raises DamagedError if a field is missing or has the wrong type."""
    try:
        return msgspec.convert(files.read_json(path), kind)
    except msgspec.ValidationError as error:
        raise DamagedError(f"{path} is damaged: {error}.") from error


def read_results(path: Path) -> Results:
    """Returns the results in a file, with the fields that its release did not write filled in."""
    results = read(path, Results)
    attacked = [name for name in results.accuracy if name not in ("clean", "worst_case")]
    # Without `columns`, the names are those of the built-in suites, which are all "<attack>_<norm>".
    columns = results.columns or {name: ColumnInfo(*name.rpartition("_")[::2]) for name in attacked}
    agrees = list(columns) == attacked and results.intervals.keys() == results.accuracy.keys()
    if not agrees or any(info.norm not in results.eps for info in columns.values()):
        raise DamagedError(f"{path} is damaged: its columns, radii, accuracies and intervals do not match.")
    return replace(results, columns=columns, method=results.method if results.step else NO_TRAINING)


class Transfer(NamedTuple):
    """Holds the verdicts of `transfer`.

    Attributes:
        names: The runs, in the order of each axis.
        eps: The Linf radius.
        clean: By (network, example), whether the clean image is classified correctly.
        correct: By (source, target, example), whether the target is right on the image that was made for the source.
        gradient_faults: By source, for how many images its gradient was zero or not finite.
    """

    names: list[str]
    eps: float
    clean: np.ndarray
    correct: np.ndarray
    gradient_faults: list[int]
