"""Says what a column of results means. Tables and notes ask this record, and never read the column's name."""

from collections.abc import Mapping
from typing import Literal

from arobust.runs.records import Record

Strength = Literal["standard", "upper_bound", "weak"]
AT_MOST = "at most "  # stands before an upper bound


class ColumnInfo(Record, frozen=True):
    """Describes the attack behind one accuracy."""

    attack: str  # its name, such as "pgd"
    norm: str  # the threat model's name, such as "linf"
    title: str  # what tables call the attack, such as "PGD-20"
    # "standard" if the accuracy is fit to publish, "upper_bound" if stronger attacks usually lower it, and "weak" if it
    # is known to be far too high.
    strength: Strength


def norm_title(norm: str) -> str:
    """Returns a norm as text spells it, such as "Linf"."""
    return norm.capitalize()


def is_upper_bound(name: str, columns: Mapping[str, ColumnInfo]) -> bool:
    """Returns whether the accuracy of this name rests on weak attacks alone in some norm."""
    if name in columns:
        return columns[name].strength != "standard"
    return name != "clean" and (name != "worst_case" or bool(weak_norms(columns)))


def weak_norms(columns: Mapping[str, ColumnInfo]) -> list[str]:
    """Returns the norms that were attacked, but by no attack of standard strength."""
    strong = {each.norm for each in columns.values() if each.strength == "standard"}
    return list(dict.fromkeys(each.norm for each in columns.values() if each.norm not in strong))


def notes(columns: Mapping[str, ColumnInfo]) -> list[str]:
    """Returns a sentence that says why there is no worst case, or only an upper bound on it, or else nothing."""
    if not columns:
        return ["No attack was run, so there is no worst case. For one, name a norm in eps or eval.norms."]
    if not (norms := list(map(norm_title, weak_norms(columns)))):
        return []
    listed = " and ".join(filter(None, [", ".join(norms[:-1]), norms[-1]]))
    return [
        f"No strong attack was run in {listed}, so the accuracy there and the worst case are upper bounds: the true "
        "values may be much lower. The suites 'fast' and 'autoattack' are strong, unless the model is randomised."
    ]
