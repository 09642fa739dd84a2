"""Says what a column of results means. Tables and notes ask this record, and never read the column's name."""

from collections.abc import Collection
from typing import Literal

from arobust.runs.records import Record

Strength = Literal["standard", "upper_bound", "weak"]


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


def upper_bound_notes(columns: Collection[ColumnInfo]) -> list[str]:
    """Returns a caution if some norm has no attack of standard strength, and otherwise nothing."""
    strong = {each.norm for each in columns if each.strength == "standard"}
    if not (norms := list(dict.fromkeys(norm_title(each.norm) for each in columns if each.norm not in strong))):
        return []
    listed = " and ".join(filter(None, [", ".join(norms[:-1]), norms[-1]]))
    return [
        f"No strong attack was run in {listed}, so the accuracy there and the worst case are upper bounds: the true "
        "values may be much lower. The suites 'fast' and 'autoattack' are strong, unless the model is randomised."
    ]
