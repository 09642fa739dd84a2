"""Loads the 1,797 handwritten 8x8 digits that scikit-learn ships (Alpaydin and Kaynak, UCI, 1998)."""

import numpy as np

from arobust.data.split import Split, SplitName

_TEST_EXAMPLES = 500
_WHITE = 16


def load_digits(directory: str, split: SplitName) -> Split:
    """Returns the last 500 digits as the test split, or the others as the training split. `directory` is ignored."""
    from sklearn import datasets

    digits = datasets.load_digits()
    rows = slice(-_TEST_EXAMPLES, None) if split == "test" else slice(-_TEST_EXAMPLES)
    gray = np.rint(digits.images[rows] * (255 / _WHITE)).astype(np.uint8)
    return Split(
        images=np.repeat(gray[..., None], 3, axis=-1),
        labels=digits.target[rows].astype(np.int32),
        class_names=tuple(str(name) for name in digits.target_names),
    )
