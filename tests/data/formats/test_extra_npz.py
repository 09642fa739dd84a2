import itertools
import tracemalloc

import numpy as np
import pytest

import arobust
from arobust import data

LABELS = np.repeat(np.arange(5), 8)  # sorted by class, as published
IMAGES = np.broadcast_to(100 + np.arange(40, dtype=np.uint8)[:, None, None, None], (40, 8, 8, 3))
OWN = data.Split(IMAGES[:30] - 100, np.zeros(30, np.int32), tuple("abcde"))


@pytest.fixture
def extra(tmp_path):
    np.savez(tmp_path / "extra.npz", image=IMAGES, label=LABELS)
    return data.ExtraImages(tmp_path / "extra.npz", 5)


def test_parts_in_a_folder_read_as_one_file_compressed_or_not(tmp_path):
    np.savez(tmp_path / "part1.npz", label=LABELS[:15].astype(">i4"), image=IMAGES[:15])
    np.savez_compressed(tmp_path / "part2.npz", image=IMAGES[15:], label=LABELS[15:, None].astype(np.uint8))
    found = data.ExtraImages(tmp_path, 5)
    images, labels = zip(*(found[index] for index in range(len(found))), strict=True)
    np.testing.assert_equal((np.stack(images), np.array(labels)), (IMAGES, LABELS))


def batches(extra, count, **options):
    usual = {"image_size": 8, "augmentation": ("flip",), "batch_size": 10, "seed": 0}
    stream = data.training_batches(OWN, **usual, extra=extra, extra_per_batch=7, **options)
    images, labels = zip(*itertools.islice(stream, count), strict=True)
    return np.stack(images)[..., 0, 0, 0], np.stack(labels)


def test_each_batch_has_its_share_from_all_over_the_file(extra):
    levels, labels = batches(extra, 50)
    is_extra = levels >= 100
    assert (is_extra.sum(1) == 7).all() and 0.4 < is_extra.mean(0).min() < is_extra.mean(0).max() < 0.95
    assert set(levels[is_extra]) == set(range(100, 140)) and (labels[is_extra] == LABELS[levels[is_extra] - 100]).all()
    assert sorted(levels[:10][~is_extra[:10]]) == list(range(30))  # The own images still come in whole passes.


def test_resuming_and_sharing_among_hosts_change_no_batch(extra):
    shares = [batches(extra, 2, start_step=3, process_index=i, process_count=2)[0] for i in (0, 1)]
    np.testing.assert_array_equal(np.hstack(shares), batches(extra, 5)[0][3:])


def test_the_images_stay_on_disk(tmp_path):
    np.savez(path := tmp_path / "large.npz", image=np.zeros((10_000, 32, 32, 3), np.uint8), label=np.zeros(10_000, int))
    tracemalloc.start()
    found = data.ExtraImages(path, 5)
    assert not any(found[index][0].any() for index in range(0, 10_000, 10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 30


def test_one_changed_pixel_changes_the_fingerprint(extra, tmp_path):
    (other := IMAGES.copy())[17, 3, 3, 0] += 1
    np.savez(tmp_path / "other.npz", image=other, label=LABELS)
    np.savez_compressed(tmp_path / "same.npz", image=IMAGES, label=LABELS)
    hashes = [data.ExtraImages(tmp_path / f"{name}.npz", 5).fingerprint() for name in ("same", "other")]
    assert extra.fingerprint() == hashes[0] != hashes[1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "label": LABELS}, "no array `image`, only: x, label"),
        ({"image": IMAGES / 255, "label": LABELS}, "`image` is float64"),
        ({"image": IMAGES, "label": LABELS[1:]}, "for 40 images"),
        ({"image": IMAGES, "label": LABELS + 1}, "the label 5"),
        ({"image": IMAGES, "label": LABELS.astype(object)}, "`label` is object"),
        ({"image": np.asfortranarray(IMAGES), "label": LABELS}, "Fortran order"),
    ],
)
def test_a_file_of_another_form_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(arobust.UserError, match=message):
        data.ExtraImages(tmp_path / "bad.npz", 5)


def test_a_missing_or_cut_file_is_refused(extra, tmp_path):
    (tmp_path / "cut.npz").write_bytes((tmp_path / "extra.npz").read_bytes()[:3000])
    for name, message in (("cut.npz", "not a zip file"), ("gone.npz", "There is no .npz file")):
        with pytest.raises(arobust.UserError, match=message):
            data.ExtraImages(tmp_path / name, 5)
