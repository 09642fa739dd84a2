import hashlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from arobust.data import Split, load_split
from arobust.data.split import Note
from arobust.errors import UserError


def numbered(labels, container=np.array):
    images = container([np.full((2, 2, 3), index, np.uint8) for index in range(len(labels))])
    return Split(images, np.array(labels, np.int32), ("a", "b", "c"), (Note("content", "a note"),))


@pytest.mark.parametrize("container", [np.array, list])
@pytest.mark.parametrize(
    ("labels", "n", "expected"),
    [
        ([1, 1, 1, 0, 2], 3, [0, 1, 2]),
        ([1, 1, 0], 0, [0, 1, 2]),
        ([1, 1, 0], 9, [0, 1, 2]),
        ([0, 0, 0, 1, 1, 1, 2, 2, 2], 4, [0, 1, 3, 6]),
        ([0, 1, 1, 1, 2, 2, 2], 5, [0, 1, 2, 4, 5]),
    ],
)
def test_first(labels, n, expected, container):
    subset = numbered(labels, container).first(n)
    assert len(subset) == len(subset.images) == len(expected)
    assert [subset.images[index][0, 0, 0] for index in range(len(subset))] == expected
    assert subset.labels.tolist() == [labels[index] for index in expected]
    assert subset.warnings == ("a note",)


@pytest.mark.parametrize("container", [np.array, list])
def test_fingerprint_has_a_fixed_definition(container):
    content = b"\2\0\0\0\1\0\0\0" + b"2x2" + b"\0" * 12 + b"2x2" + b"\1" * 12
    assert numbered([2, 1], container).fingerprint() == hashlib.sha256(content).hexdigest()
    assert numbered([2, 1], container).full_fingerprint() == hashlib.sha256(content).hexdigest()


def test_digits():
    train, test = (load_split("digits", "", split) for split in ("train", "test"))
    assert (train.images.shape, test.images.shape) == ((1297, 8, 8, 3), (500, 8, 8, 3))
    assert (train.images.dtype, train.labels.dtype) == (np.uint8, np.int32)
    # The first row of the first digit is 0 0 5 13 9 1 0 0, out of 16.
    assert train.images[0, 0].T.tolist() == [[0, 0, 80, 207, 143, 16, 0, 0]] * 3
    assert train.images.max() == 255
    assert train.labels[:10].tolist() == list(range(10))
    assert test.labels[-3:].tolist() == [8, 9, 8]
    assert (test.class_names, test.warnings) == (tuple("0123456789"), ())


def test_unknown_names():
    with pytest.raises(UserError, match="Did you mean 'cifar10'"):
        load_split("cifar-10", "", "test")
    with pytest.raises(UserError, match="Unknown split 'val'"):
        load_split("digits", "", "val")


def test_import_is_light():
    heavy = "{'grain', 'jax', 'sklearn', 'tensorflow_datasets'}"
    code = f"import sys, arobust.data; arobust.data.check_name('tfds:mnist'); print({heavy} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert output.strip() == "set()"
