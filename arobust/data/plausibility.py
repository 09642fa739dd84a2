"""Looks for signs that images or labels, though readable, are not what their owner meant."""

import collections

from arobust.data.split import Note, Split, SplitName, evenly_spaced, some_of
from arobust.data.transforms.resize_and_crop import scaled_short_side

# Pixels saved as 0 and 1, as 0 to 16, or as 12 bits in a 16-bit file all come out below this level of 255.
_DARK_LEVEL = 32
_SAMPLE_FOR_BRIGHTNESS = 100
_SAMPLE_FOR_SIZE = 30


def content_notes(data: Split, split: SplitName) -> list[Note]:
    """Returns notes on suspect pixels and classes, for data that has no official copy to be compared with."""
    texts, rows = [], evenly_spaced(len(data), _SAMPLE_FOR_BRIGHTNESS)
    if all(data.images[row].max() < _DARK_LEVEL for row in rows):  # Ordinary data costs only one image.
        brightest = max(data.images[row].max() for row in rows)
        texts.append(
            f"The {split} images are almost black: the brightest value in {len(rows)} of them is {brightest} of 255. "
            "If they were saved on another scale, such as integers 0 and 1, rescale them so that white is 255."
        )
    if len(data.class_names) == 1:
        only = data.class_names[0]
        texts.append(f"There is only one class, {only!r}, so no answer can be wrong. Check the data's layout.")
    spellings = collections.defaultdict(list)
    for name in data.class_names:
        spellings[name.strip().casefold()].append(repr(name))
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        texts.append(f"Some classes differ only in case or spaces, and count as separate ones: {some_of(alike)}.")
    return [Note("content", text) for text in texts]


def resizing_note(split: Split, image_size: int, crop_fraction: float = 1.0) -> Note | None:
    """Returns a note if `EvaluationImages` enlarges the images of `split`, and otherwise None.

    It looks at 30 images, of which at least a third must be enlarged: any set of photographs has a few small ones.

    >>> import numpy as np
    >>> split = Split(np.zeros((1, 32, 32, 3), np.uint8), np.zeros(1, np.int32), ("a",))
    >>> resizing_note(split, 32) is None
    True
    >>> print(resizing_note(split, 224).text)  # doctest: +ELLIPSIS
    The images are enlarged from about 32 to 224 pixels on the short side before they are attacked, ...
    """
    target = scaled_short_side(image_size, crop_fraction)
    sides = [min(split.images[row].shape[:2]) for row in evenly_spaced(len(split), _SAMPLE_FOR_SIZE)]
    small = sorted(side for side in sides if side < target)
    if not small or 3 * len(small) < len(sides):
        return None
    which = "The images" if len(small) == len(sides) else f"About {len(small) / len(sides):.0%} of the images"
    text = (
        f"{which} are enlarged from about {small[len(small) // 2]} to {target} pixels on the short side before they "
        f"are attacked, so the radii apply to the enlarged {image_size}x{image_size} images, not to the stored ones."
    )
    return Note("resizing", text)
