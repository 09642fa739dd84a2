"""How reports and the terminal name and phrase things: attacks, radii, titles and one-line summaries."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from arobust.attacks.threats import format_radius
from arobust.config.schema import Settings, TrainSettings
from arobust.runs.records import (
    NO_TRAINING,
    Certificate,
    CorruptionScores,
    Results,
    RunMetadata,
    WeightMeasures,
    training_method,
    training_radii,
)
from arobust.runtime.user_code import is_import_path

NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}
ATTACKS = {
    "pgd": "PGD-20",
    "dense_pgd": "Dense PGD-20 (weak)",
    "autoattack": "AutoAttack",
    "fast": "Fast",
    "rand": "APGD over 20 draws",
}
# Those that are not written in capitals.
METHODS = {"vanilla": "Vanilla", "eat": "E-AT", NO_TRAINING: "Not trained here"}
KINDS = {"attention": "Attention", "mlp": "MLP", "convolution": "Convolution", "dense": "Other dense"}
MEASURES = ("Weights", "Gini", "Hoyer", "Near zero", "L1 norm", "Spectral norm")


class AccuracyLine(NamedTuple):
    """One line of a run's table of results: an accuracy, its interval, and the attack and radius in words."""

    column: str
    title: str
    radius: str
    accuracy: float
    low: float
    high: float


def method_key(train: TrainSettings) -> str:
    """Returns the method as it is typed, such as "trades+awp"."""
    return train.method + "+awp" * bool(train.awp_gamma)


def method_name(train: TrainSettings) -> str:
    """Returns a name such as "TRADES + AWP". A user's own objective goes by that of its class."""
    method = training_method(train)
    name = method.partition(":")[2] if is_import_path(method) else METHODS.get(method, method.upper())
    return name + " + AWP" * bool(train.awp_gamma and train.epochs)


def describe_training(settings: Settings, metadata: RunMetadata) -> str:
    """Returns a phrase such as "9 epochs of PGD training on 50,000 images, against Linf attacks of radius 8/255"."""
    if not settings.train.epochs:
        return "evaluated without training"
    text = f"{settings.train.epochs} epochs of {method_name(settings.train)} training on {metadata.train_examples:,} images"
    if metadata.extra_examples:
        text += f" and {metadata.extra_examples:,} extra ones"
    attacks = [
        f"{NORMS[norm]} attacks of radius {format_radius(norm, eps)}"
        for norm, eps in training_radii(settings, metadata).items()
    ]
    return f"{text}, against {' and '.join(attacks)}" if attacks else text


def describe_column(column: str, results: Results) -> tuple[str, str]:
    """Returns a column's title and radius, such as ("PGD-20, Linf", "8/255"). "clean" has no radius."""
    if (info := results.columns.get(column)) is None:
        return column.replace("_", " ").capitalize(), ""
    title = f"{ATTACKS.get(info.attack, info.attack)}, {NORMS[info.norm]}"
    return title, format_radius(info.norm, results.eps[info.norm])


def accuracy_lines(results: Results) -> list[AccuracyLine]:
    """Returns a line for each accuracy. With no attack there is no worst case to show."""
    return [
        AccuracyLine(column, *describe_column(column, results), accuracy, *results.intervals[column])
        for column, accuracy in results.accuracy.items()
        if results.columns or column == "clean"
    ]


def distinct_titles(evaluations: Sequence[tuple[Results, Settings]]) -> list[str]:
    """Returns a title for each evaluation. Where two would be the same, both also say what tells them apart."""
    details: list[Callable[[Results, Settings], str]] = [
        lambda results, settings: f"at {settings.data.image_size} px",
        lambda results, settings: f"crop fraction {settings.data.test_crop_fraction:g}",
        lambda results, settings: "EXIF rotation" if settings.data.exif_rotation else "no EXIF rotation",
        lambda results, settings: f"suite revision {results.suite_revision}",
        lambda results, settings: f"images {results.data_sha256[:8]}",
    ]
    titles = []
    for each in evaluations:
        alike = [other for other in evaluations if _title(other[0]) == _title(each[0])]
        telling = [detail(*each) for detail in details if len({detail(*other) for other in alike}) > 1]
        titles.append(_title(each[0]) + (f" ({', '.join(telling)})" if telling else ""))
    return titles


def _title(results: Results) -> str:
    radii = ", ".join(f"{NORMS[norm]} {format_radius(norm, eps)}" for norm, eps in results.eps.items())
    attacks = f"the {results.suite} suite at {radii}" if radii else "no attack"
    return f"{results.dataset}, {results.examples:,} test images: {attacks}"


def upper_bound_notes(results: Results) -> list[str]:
    """Returns a caution if PGD or a user's own attack is the only one in some norm, and otherwise nothing."""
    stronger = {info.norm for info in results.columns.values() if info.attack in ("autoattack", "fast", "rand")}
    if not (norms := [NORMS[norm] for norm in results.eps if norm not in stronger]):
        return []
    attack = "your own" if is_import_path(results.suite) else "PGD"
    listed = " and ".join(filter(None, [", ".join(norms[:-1]), norms[-1]]))
    return [
        f"In {listed} the only attack is {attack}, so that accuracy and the worst case are upper bounds: a stronger "
        "attack usually finds less. For a sound figure, evaluate with --config.eval.suite=fast."
    ]


def measures(name: str, of: WeightMeasures) -> list[str]:
    """Returns a table's cells for a layer or a kind of layers: `name`, and then each of MEASURES."""
    indices = [f"{index:.3f}" for index in (of.gini, of.hoyer, of.near_zero)]
    return [name, f"{of.weights:,}", *indices, f"{of.l1_norm:,.1f}", f"{of.spectral_norm:.2f}"]


def describe_corruptions(scores: CorruptionScores) -> str:
    relative = "" if scores.normalized_mce is None else f", mCE over AlexNet's {scores.normalized_mce:.1%}"
    return (
        f"Common corruptions ({scores.source}, {scores.edition} px edition): accuracy "
        f"{scores.mean_accuracy:.1%}, plain mean error {scores.mean_error:.1%}{relative}."
    )


def describe_theorem(found: Certificate) -> str:
    return (
        f"Theorem 1, at Linf radius {format_radius('linf', found.eps)}: {found.certified_accuracy:.1%} of "
        f"{found.examples:,} test images are certified. The complexity term is {found.complexity:.3g}, "
        "which compares models and guarantees nothing."
    )
