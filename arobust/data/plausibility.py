"""Looks for signs that images or labels, though readable, are not what their owner meant."""

import collections

from arobust.data.split import Note, Split, SplitName, evenly_spaced, some_of

# Pixels saved as 0 and 1, as 0 to 16, or as 12 bits in a 16-bit file all come out below this level of 255.
_DARK_LEVEL = 32
_SAMPLE_FOR_BRIGHTNESS = 100


def content_notes(data: Split, split: SplitName) -> list[Note]:
    """Returns notes on suspect pixels and classes, for data that has no official copy to be compared with."""
    notes, rows = [], evenly_spaced(len(data), _SAMPLE_FOR_BRIGHTNESS)
    if all(data.images[row].max() < _DARK_LEVEL for row in rows):  # Ordinary data costs only one image.
        brightest = max(data.images[row].max() for row in rows)
        fact = f"The {split} images are almost black: the brightest value in {len(rows)} of them is {brightest} of 255."
        text = (
            f"{fact} If they were saved on another scale, such as integers 0 and 1, rescale them so that white is 255."
        )
        cure = "Save them so that white is 255, or 1.0 in floats, and with the picture in the colours, not in alpha."
        # Photographs can be dark, but not so dark that only two levels are left.
        notes.append(Note("content", text, f"{fact}\n{cure}" if brightest <= 1 else ""))
    if len(data.class_names) == 1:
        text = f"There is only one class, {data.class_names[0]!r}, so no answer can be wrong. Check the data's layout."
        cure = (
            "Put the class folders directly in each split's folder. To evaluate on one class of several, give train/ "
            "a folder for every class (they may all be empty), or list them in an .npz file's class_names."
        )
        notes.append(Note("content", text, f"{text}\n{cure}"))
    spellings = collections.defaultdict(list)
    for name in data.class_names:
        spellings[name.strip().casefold()].append(repr(name))
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        text = f"Some classes differ only in case or spaces, and count as separate ones: {some_of(alike)}."
        # Case can tell classes apart, as in a set of letters, but spaces around a name cannot.
        is_slip = len({name.strip() for name in data.class_names}) < len(set(data.class_names))
        notes.append(Note("content", text, f"{text}\nMerge them, or give them distinct names." if is_slip else ""))
    return notes
