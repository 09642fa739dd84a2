"""Says what a column of results means. Tables and notes ask this record, and never read the column's name."""

from collections.abc import Mapping, Sequence
from typing import Literal

from arobust.attacks.threats import norm_title
from arobust.runs.records import Record

Strength = Literal["standard", "upper_bound", "weak"]
AT_MOST = "at most "  # stands before an upper bound


class ColumnInfo(Record, frozen=True):
    """Describes the attack behind one accuracy."""

    attack: str  # its name, such as "pgd"
    norm: str  # the threat's name, such as "linf"
    title: str  # what tables call the attack, such as "PGD-20"
    # "standard" if the accuracy is fit to publish, "upper_bound" if stronger attacks usually lower it, and "weak" if it
    # is known to be far too high.
    strength: Strength
    is_nearest: bool = False  # whether its stored images are the nearest ones, and so may lie outside the radius
    is_targeted: bool = False  # whether only an image's target class counts as a success


def listed(words: Sequence[str]) -> str:
    """Returns a phrase such as "Linf, L2 and L1"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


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
    """Returns sentences that say what the worst case is over, and why there is none or only an upper bound."""
    if not columns:
        return ["No attack was run, so there is no worst case. For one, name a norm in eps or eval.norms."]
    threats, found = list(dict.fromkeys(norm_title(each.norm) for each in columns.values())), []
    if len(threats) > 1:
        found.append(f"The worst case is over {listed(threats)}.")
    if any(each.is_targeted for each in columns.values()):
        found.append("Attacks count only if they reach an image's target class, so untargeted ones would leave fewer.")
    if weak := list(map(norm_title, weak_norms(columns))):
        found.append(
            f"No strong attack was run in {listed(weak)}, so the accuracy there and the worst case are upper bounds: "
            "the true values may be much lower. The suites 'fast' and 'autoattack' are strong, unless the model is "
            "randomised."
        )
    return found
