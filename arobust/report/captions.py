"""How reports and the terminal name and phrase things: attacks, radii, titles and one-line summaries."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from arobust.attacks.threats import format_radius, norm_title
from arobust.models.baselines import Baseline
from arobust.report.stored_run import StoredEvaluation, StoredRun
from arobust.runs import columns, figures
from arobust.runs.analysis import Certificate, WeightMeasures
from arobust.runs.provenance import Training
from arobust.runs.results import CorruptionScores, Results
from arobust.runtime.user_code import is_import_path

# The methods whose name is not simply their key in capitals.
METHODS = {"vanilla": "Vanilla", "eat": "E-AT", "": "Not trained here"}
_TITLES = {"clean": "Clean", "worst_case": "Worst case", "paper_worst_case": "The paper's attacks together"}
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
    bound: str  # "at most " for an upper bound, and otherwise empty


def method_key(training: Training | None) -> str:
    """Returns the method as it is typed, such as "trades+awp", or nothing if the weights were not trained here."""
    if not training or not (train := training.settings.train).epochs:
        return ""
    return train.method + "+awp" * bool(train.awp_gamma)


def method_name(training: Training | None) -> str:
    """Returns a name such as "TRADES + AWP". A user's own objective goes by that of its class."""
    method, _, awp = method_key(training).partition("+")
    name = method.partition(":")[2] if is_import_path(method) else METHODS.get(method, method.upper())
    return name + " + AWP" * bool(awp)


def describe_training(training: Training | None) -> str:
    """Returns a phrase such as "9 epochs of PGD training on 50,000 images, against Linf attacks of radius 8/255"."""
    if not training or not (epochs := training.settings.train.epochs):
        return "evaluated without training"
    metadata = training.metadata
    text = f"{epochs} epochs of {method_name(training)} training on {metadata.train_examples:,} images"
    if metadata.extra_examples:
        text += f" and {metadata.extra_examples:,} extra ones"
    radii = metadata.training_radii.items()
    attacks = [f"{norm_title(norm)} attacks of radius {format_radius(norm, eps)}" for norm, eps in radii]
    return f"{text}, against {' and '.join(attacks)}" if attacks else text


def describe_column(column: str, results: Results) -> tuple[str, str]:
    """Returns a column's title and radius, such as ("PGD-20, Linf", "8/255"). "clean" has no radius."""
    if (info := results.columns.get(column)) is None:
        return _TITLES.get(column, column), ""
    title = f"{info.title}, {norm_title(info.norm)}"
    return title, format_radius(info.norm, results.eps[info.norm])


def accuracy_lines(results: Results) -> list[AccuracyLine]:
    return [
        AccuracyLine(
            column, *describe_column(column, results), accuracy, *results.intervals[column], bound(column, results)
        )
        for column, accuracy in results.accuracy.items()
    ]


def bound(column: str, results: Results) -> str:
    """Returns the words that go before an accuracy: "at most " if only weak attacks made it, and otherwise none."""
    return columns.AT_MOST * columns.is_upper_bound(column, results.columns)


def format_count(count: int) -> str:
    """Returns a number to three digits.

    >>> [format_count(each) for each in (650, 4_810, 142_000, 999_900, 13_500_000)]
    ['650', '4.81k', '142k', '1M', '13.5M']
    """
    rounded = float(f"{count:.3g}")
    unit, letter = next((unit, letter) for unit, letter in ((1e6, "M"), (1e3, "k"), (1, "")) if max(rounded, 1) >= unit)
    return f"{rounded / unit:g}{letter}"


def name_test_set(results: Results) -> str:
    """Returns the data set's name. A user's own images beside those of the run go by that of their file or folder."""
    is_own_files = results.test_set == "custom" and results.data_dir
    return f"custom ({PurePath(results.data_dir or '').name})" if is_own_files else results.dataset


def count_images(examples: int, whole: int | None) -> str:
    """Returns a phrase such as "100 of the 500 test images"."""
    return f"{examples:,} {f'of the {whole:,} ' if whole and whole > examples else ''}test images"


def describe_monitor(sizes: Iterable[int]) -> str:
    """Says on which images the accuracies by epoch were measured, given the runs' `train.monitor_examples`."""
    return f"on up to {' or '.join(f'{size:,}' for size in sorted(set(sizes)))} images of each set"


def distinct_titles(evaluations: Sequence[Results]) -> list[str]:
    """Returns a title for each evaluation. Where two would be the same, both also say what tells them apart."""
    details: list[Callable[[Results], str]] = [
        lambda results: (
            f"at {(view := results.preprocessing).image_size} px"
            + f", from {view.attacked_size}" * bool(view.attacked_size)
        ),
        lambda results: results.preprocessing.interpolation,
        lambda results: f"crop fraction {results.preprocessing.crop_fraction:g}",
        lambda results: "EXIF rotation" if results.preprocessing.exif_rotation else "no EXIF rotation",
        lambda results: f"suite revision {results.suite_revision}",
        lambda results: f"{results.search_precision} search precision",
        lambda results: f"targets {(results.targets_sha256 or '')[:8]}",
        lambda results: f"from {PurePath(results.data_dir or 'arrays').name}" * (results.dataset == "custom"),
        lambda results: f"images {(results.full_data_sha256 or results.data_sha256)[:8]}",
    ]
    titles = []
    for each in evaluations:
        alike = [other for other in evaluations if _title(other) == _title(each)]
        telling = [detail(each) for detail in details if len(set(map(detail, alike))) > 1]
        titles.append(_title(each) + (f" ({', '.join(telling)})" if telling else ""))
    return titles


def _title(results: Results) -> str:
    radii = ", ".join(f"{norm_title(norm)} {format_radius(norm, eps)}" for norm, eps in results.eps.items())
    suite = (
        f"the suites {results.suite.replace(',', ' and ')}" if "," in results.suite else f"the {results.suite} suite"
    )
    attacks = f"{suite} at {radii}{', towards target classes' * bool(results.targets_sha256)}" if radii else "no attack"
    return f"{name_test_set(results)}, {count_images(results.examples, results.test_examples)}: {attacks}"


def headline(results: Results) -> str:
    """Returns the sentence that a run's page starts with."""
    share = f"{bound('worst_case', results)}{results.accuracy['worst_case']:.1%}"
    return f"In the worst case, {share} of the test images are classified correctly: those that survive every attack."


def strength_notes(results: Results) -> list[str]:
    return columns.notes(results.columns)


def findings(run: StoredRun, evaluation: StoredEvaluation) -> list[str]:
    """Returns the sentences that go below a run's table: any published figures, its medians and its worst class."""
    curves, labels = evaluation.results.curves or {}, evaluation.verdicts.labels
    medians = figures.describe_medians({norm: curve.median for norm, curve in curves.items() if curve.has_distances})
    worst = [figures.describe_worst_class(evaluation.robust, labels, run.class_names)] * bool(np.ptp(labels))
    return describe_baseline(run.baseline(evaluation.results)) + medians + worst


def describe_baseline(entry: Baseline | None) -> list[str]:
    if entry is None:
        return []
    attack = entry.eps and f"under AutoAttack in {entry.threat} at {format_radius(entry.norm, entry.eps)}"
    lowest = f" Another attack has left {entry.best_known:.2f}%." if entry.best_known else ""
    return [
        f"On all 10,000 test images, RobustBench's leaderboard gives {entry.name} {entry.clean:.2f}% clean, and "
        f"{entry.robust:.2f}% {attack or 'on the common corruptions'}.{lowest}"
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
