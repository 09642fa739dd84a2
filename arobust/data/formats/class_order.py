"""Decides which label each class folder gets, and warns where that may not be the label that the user expects."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal

ClassOrder = Literal["numeric", "alphabetical"]

_AROUND_A_NUMBER = re.compile(r"(\D*)(\d+).*", re.ASCII | re.DOTALL)


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorts class names into label order: by number if they are numbered, and otherwise as text.

    Names are numbered if each has a number after the same prefix, which may be empty.

    >>> in_order(["10", "2"]), in_order(["class_10", "class_2"]), in_order(["dog", "cat"])
    (('2', '10'), ('class_2', 'class_10'), ('cat', 'dog'))
    """
    as_text = sorted(set(names))
    matches = [match for name in as_text if (match := _AROUND_A_NUMBER.fullmatch(name))]
    if len(matches) < len(as_text) or len({match[1] for match in matches}) > 1:
        return tuple(as_text)
    return tuple(match[0] for match in sorted(matches, key=lambda match: int(match[2])))


def is_ambiguous(names: Sequence[str]) -> bool:
    """Tells whether class folders with these names sort differently as numbers and as text."""
    return in_order(names) != tuple(sorted(names))


def warning(class_names: Sequence[str], chosen: ClassOrder | None = None) -> str:
    """Says why class folders, labelled in the order of `class_names`, may not have the expected labels, or is empty.

    An order that the user has `chosen` needs no warning, unless it is numeric and the labels are not those numbers.
    """
    if chosen == "alphabetical":
        return ""
    names, usual = tuple(class_names), in_order(class_names)
    if names != usual:
        label = next(label for label, name in enumerate(names) if name != usual[label])
        order = "alphabetical" if usual == tuple(sorted(usual)) and not all(map(_is_number, usual)) else "numeric"
        return (
            f"The classes keep the order that this run was started with, which is not their {order} order: "
            f"the label {label} is the class {names[label]!r}. Weights trained elsewhere may number them differently."
        )
    if all(map(_is_number, names)):
        if label_and_name := next(((label, name) for label, name in enumerate(names) if int(name) != label), None):
            return (
                f"The class folders are not numbered 0 to {len(names) - 1}, so the folder {label_and_name[1]!r} has "
                f"the label {label_and_name[0]}. Check that weights trained elsewhere number the classes this way."
            )
    elif names != tuple(sorted(names)) and not chosen:
        return (
            "The class folders are labelled in the order of the numbers in their names. torchvision's ImageFolder "
            "sorts them as text, so weights trained with it number the classes differently."
        )
    for first, second in itertools.pairwise(filter(_is_number, names)):
        if int(first) > int(second):
            other = next(itertools.filterfalse(_is_number, names))
            return (
                f"The class folder {other!r} is not numbered like the others, so all are sorted as text, "
                f"and {first!r} comes before {second!r}."
            )
    return ""


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdecimal()
