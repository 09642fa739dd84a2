"""Compares the size of a split's images with a network's, since a radius means less on an enlarged image."""

import statistics

from arobust.data.split import Note, Split, evenly_spaced
from arobust.data.transforms.resize_and_crop import scaled_short_side

_SAMPLE = 30


def own_size(split: Split, image_size: int, crop_fraction: float = 1.0) -> int:
    """Returns the side at which to attack `split`: `image_size`, unless that would enlarge its median image.

    Then it is the side at which `EvaluationImages` only crops that image. If rounding leaves no such side, it is the
    next smaller one, at which the image shrinks by a pixel.

    >>> import numpy as np
    >>> split = Split(np.zeros((1, 160, 213, 3), np.uint8), np.zeros(1, np.int32), ("a",))
    >>> own_size(split, 224, 0.875), own_size(split, 128, 0.875)
    (140, 128)
    """
    side = statistics.median_low(_short_sides(split))
    return next((size for size in range(image_size, 0, -1) if scaled_short_side(size, crop_fraction) <= side), 1)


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
    sides = _short_sides(split)
    small = [side for side in sides if side < target]
    if not small or 3 * len(small) < len(sides):
        return None
    which = "The images" if len(small) == len(sides) else f"About {len(small) / len(sides):.0%} of the images"
    text = (
        f"{which} are enlarged from about {small[len(small) // 2]} to {target} pixels on the short side before they "
        f"are attacked, so the radii apply to the enlarged {image_size}x{image_size} images, not to the stored ones."
    )
    return Note("resizing", text)


def _short_sides(split: Split) -> list[int]:
    return sorted(min(split.images[row].shape[:2]) for row in evenly_spaced(len(split), _SAMPLE))
