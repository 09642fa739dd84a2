import contextlib
import itertools
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from arobust.data import AUGMENTATIONS, EvaluationImages, Split, load_split, pipeline, training_batches
from arobust.errors import UserError
from tests.data.helpers import encode, write_folder

SETTINGS = {"image_size": 8, "augmentation": tuple(AUGMENTATIONS), "batch_size": 6, "seed": 0}


def numbered(n):
    """Each label is its example's position."""
    images = np.random.default_rng(0).integers(256, size=(n, 8, 8, 3), dtype=np.uint8)
    return Split(images, np.arange(n, dtype=np.int32), tuple(map(str, range(n))))


def take(split, steps, **changes):
    """Images and labels, with the step as their first axis."""
    with contextlib.closing(training_batches(split, **SETTINGS | changes)) as stream:
        return [np.stack(part) for part in zip(*itertools.islice(stream, steps), strict=True)]


@pytest.mark.parametrize("n", [1, 2, 4, 17, 64])
def test_each_pass_has_every_example_once_with_its_label(n):
    split = numbered(n)
    images, labels = take(split, n, augmentation=())
    assert (images.shape, images.dtype, labels.dtype) == ((n, 6, 8, 8, 3), np.uint8, np.int32)
    np.testing.assert_array_equal(images, split.images[labels])
    assert np.sort(labels.reshape(6, n)).tolist() == [list(range(n))] * 6


def test_passes_and_seeds_have_their_own_orders():
    passes = [take(numbered(20), 3, batch_size=20, seed=seed)[1] for seed in (0, 1)]
    assert len(np.unique(np.concatenate(passes), axis=0)) == 6


def test_an_image_is_augmented_anew_in_each_pass():
    images, _ = take(numbered(1), 5)
    assert len(np.unique(images.reshape(30, -1), axis=0)) > 25


@pytest.mark.parametrize("start", [0, 1, 7])
def test_resuming_is_exact(start):
    whole, resumed = take(numbered(20), 10), take(numbered(20), 10 - start, start_step=start)
    for expected, actual in zip(whole, resumed, strict=True):
        np.testing.assert_array_equal(actual, expected[start:])


@pytest.mark.parametrize("count", [2, 3])
def test_processes_share_out_the_one_process_batch(count):
    split = numbered(20)
    shares = [take(split, 5, start_step=2, process_index=i, process_count=count) for i in range(count)]
    for expected, *parts in zip(take(split, 5, start_step=2), *shares, strict=True):
        np.testing.assert_array_equal(np.concatenate(parts, axis=1), expected)


def test_augmentations_apply_in_the_order_given(monkeypatch):
    monkeypatch.setitem(AUGMENTATIONS, "clear", lambda image, rng: image * 0)
    monkeypatch.setitem(AUGMENTATIONS, "add", lambda image, rng: image + 1)
    assert (take(numbered(3), 1, augmentation=("clear", "add"))[0] == 1).all()
    assert (take(numbered(3), 1, augmentation=("add", "clear"))[0] == 0).all()


def test_an_unknown_augmentation_fails_at_the_call():
    with pytest.raises(UserError, match="Did you mean 'flip'"):
        training_batches(numbered(3), **SETTINGS | {"augmentation": ("flop",)})


def test_closing_ends_the_prefetching():
    before = set(threading.enumerate())
    stream = training_batches(numbered(20), **SETTINGS)
    next(stream)
    (worker,) = set(threading.enumerate()) - before
    stream.close()
    worker.join(5)
    assert not worker.is_alive()


@pytest.mark.slow
def test_an_open_stream_does_not_keep_the_process_alive():
    code = (
        "import numpy as np; from arobust.data import *;"
        "split = Split(np.zeros((3, 8, 8, 3), np.uint8), np.zeros(3, np.int32), ('a',));"
        f"stream = training_batches(split, workers=2, **{SETTINGS}); next(stream)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("index", [np.array([4, 0, 0, -1]), np.array([], int), slice(1, 9, 2), slice(0), 3])
def test_evaluation_images_index_like_an_array(index):
    split = numbered(5)
    view = EvaluationImages(split, 8)
    assert (view.shape, view.dtype, len(view)) == ((5, 8, 8, 3), np.float32, 5)
    np.testing.assert_array_equal(view[index], split.images[index].astype(np.float32) / 255, strict=True)


def test_training_and_evaluation_resize_alike():
    ramp = np.broadcast_to(np.array([0, 200], np.uint8)[None, :, None], (2, 2, 3))
    split = Split([ramp], np.zeros(1, np.int32), ("a",))
    images, _ = take(split, 1, image_size=4, batch_size=1, augmentation=())
    assert images[0, 0, ..., 0].tolist() == [[0, 50, 150, 200]] * 4
    np.testing.assert_array_equal(EvaluationImages(split, 4)[:], images[0] / np.float32(255))


@pytest.fixture
def on_disk(tmp_path):
    rng = np.random.default_rng(0)
    pixels = [rng.integers(256, size=(20 + n, 30 - n, 3), dtype=np.uint8) for n in range(10)]
    write_folder(tmp_path, {f"train/{n % 2}/{n}.png": encode(image) for n, image in enumerate(pixels)})
    return load_split("custom", str(tmp_path), "train")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_workers_do_not_change_the_batches(on_disk, workers):
    for split in (on_disk, numbered(50)):
        in_a_thread, in_processes = (take(split, 7, start_step=2, workers=count) for count in (None, workers))
        np.testing.assert_equal(in_processes, in_a_thread)


def test_evaluation_decodes_an_image_once_as_far_as_memory_allows(monkeypatch):
    reads, split = [], numbered(5)

    class Counted(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    monkeypatch.setattr(pipeline, "_MOST_KEPT_BYTES", 3 * 8 * 8 * 3)
    view = EvaluationImages(Split(Counted(split.images), split.labels, split.class_names), 8)
    for _ in range(2):
        np.testing.assert_array_equal(view[:], split.images / np.float32(255))
    assert sorted(reads) == [0, 1, 2, 3, 3, 4, 4]


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_workers_error_reaches_the_caller_unchanged(on_disk, tmp_path, workers):
    (tmp_path / "train/1/3.png").write_bytes(b"spoilt after loading")
    for read in (lambda: take(on_disk, 2, workers=workers), lambda: EvaluationImages(on_disk, 8)[:]):
        with pytest.raises(UserError) as caught:
            read()
        assert str(caught.value).startswith(f"Cannot read the image {tmp_path / 'train/1/3.png'}: ")
        assert len(str(caught.value).splitlines()) == 2


@pytest.mark.parametrize("augmentation", [(), ("random_resized_crop",)])
def test_training_resizes_with_the_chosen_interpolation(augmentation):
    split, settings = numbered(6), {"image_size": 12, "augmentation": augmentation}
    images, labels = take(split, 1, interpolation="bicubic", **settings)
    assert not np.array_equal(images, take(split, 1, **settings)[0])
    if not augmentation:
        np.testing.assert_array_equal(images, EvaluationImages(split, 12, interpolation="bicubic").as_bytes(labels))
