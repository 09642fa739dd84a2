"""The words and figures of one run's results, for any medium."""

from collections.abc import Mapping
from typing import Any, NamedTuple

NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}
ATTACKS = {"pgd": "PGD-20", "dense_pgd": "Dense PGD-20 (weak)", "autoattack": "AutoAttack", "fast": "Fast"}
METHODS = {"pgd": "PGD", "trades": "TRADES", "vanilla": "Vanilla"}
KINDS = {"attention": "Attention", "mlp": "MLP", "convolution": "Convolution", "dense": "Other dense"}
MEASURES = ("Weights", "Gini", "Hoyer", "Near zero", "L1 norm", "Spectral norm")


class AccuracyLine(NamedTuple):
    column: str
    title: str
    radius: str
    accuracy: float
    low: float
    high: float


def format_radius(norm: str, eps: float) -> str:
    """In 255ths only where that is exact, so that 8/255 and 0.031 never look alike."""
    levels = round(eps * 255, 1)
    in_levels = norm == "linf" and abs(eps * 255 - levels) < 1e-9 and eps != round(eps, 4)
    return f"{levels:g}/255" if in_levels else f"{eps:.10g}"


def describe_column(column: str, radii: Mapping[str, float]) -> tuple[str, str]:
    """Its title, and its radius if it has one."""
    attack, _, norm = column.rpartition("_")
    if norm not in NORMS:
        return column.replace("_", " ").capitalize(), ""
    return f"{ATTACKS.get(attack, attack)}, {NORMS[norm]}", format_radius(norm, radii[norm])


def accuracy_lines(results: dict[str, Any]) -> list[AccuracyLine]:
    return [
        AccuracyLine(column, *describe_column(column, results["eps"]), accuracy, *results["intervals"][column])
        for column, accuracy in results["accuracy"].items()
    ]


def measures(name: str, of: dict[str, Any]) -> list[str]:
    """`name`, and the MEASURES of a layer or of a kind of layers."""
    indices = [f"{of[index]:.3f}" for index in ("gini", "hoyer", "near_zero")]
    return [name, f"{of['weights']:,}", *indices, f"{of['l1_norm']:,.1f}", f"{of['spectral_norm']:.2f}"]


def describe_corruptions(scores: dict[str, Any]) -> str:
    relative = f", mCE over AlexNet's {scores['normalized_mce']:.1%}" if "normalized_mce" in scores else ""
    return (
        f"Common corruptions ({scores['source']}, {scores['edition']} px edition): accuracy "
        f"{scores['mean_accuracy']:.1%}, plain mean error {scores['mean_error']:.1%}{relative}."
    )


def describe_theorem(found: dict[str, Any]) -> str:
    return (
        f"Theorem 1, at Linf radius {format_radius('linf', found['eps'])}: {found['certified_accuracy']:.1%} of "
        f"{found['examples']:,} test images are certified. The complexity term is {found['complexity']:.3g}, "
        "which compares models and guarantees nothing."
    )
