"""Gives another test set the labels of a network that already exists."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from arobust.data.split import Split, some_of
from arobust.errors import UserError


def match_classes(test: Split, class_names: Sequence[str]) -> Split:
    """Relabels `test` for a network with these classes: by name if both have names, and otherwise by number.

    The test set may lack some of the classes. It raises if it has any that the network lacks.
    """
    if test.class_names == tuple(class_names):
        return test
    known = {_plain(name): label for label, name in enumerate(class_names)}
    names = [_plain(name) for name in test.class_names]
    if _are_numbers(names) == _are_numbers(list(known)):
        labels = [known.get(name, -1) for name in names]
    else:
        numbers = map(int, names) if _are_numbers(names) else range(len(names))
        labels = [number if number < len(class_names) else -1 for number in numbers]
    if missing := [test.class_names[each] for each in np.unique(test.labels) if labels[each] < 0]:
        raise UserError(
            f"The test set's class names include {some_of(missing)}, which the network does not have. Its classes are "
            f"{some_of(class_names)}.\nCheck data.dir, or give the classes those names, or numbers from 0."
        )
    notes = tuple(note for note in test.notes if note.kind != "class_order")
    matched = dataclasses.replace(
        test, labels=np.array(labels, np.int32)[test.labels], class_names=tuple(class_names), notes=notes
    )
    # `first` takes some images of each class only from a split that is sorted by class.
    return matched.take(np.argsort(matched.labels, kind="stable")) if test.is_sorted_by_class else matched


def _plain(name: str) -> str:
    """Spells a name so that "Maple tree" matches "maple_tree", and "07" matches "7"."""
    return str(int(name)) if name.isdecimal() else re.sub(r"[\s_-]+", " ", name.casefold())


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)
