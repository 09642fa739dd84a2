import dataclasses

import numpy as np
import pytest

from arobust.data import ExtraImages, Split, check_no_overlap, load_split, overlap
from arobust.data.formats import image_decoding
from arobust.errors import UserError
from tests.data.helpers import encode, write_folder

PIXELS = np.random.default_rng(0).integers(256, size=(4000, 4, 4, 3), dtype=np.uint8)


def split_of(images):
    return Split(images, np.zeros(len(images), np.int32), ("a",))


def extra_of(path, images, save=np.savez):
    save(path, image=images, label=np.zeros(len(images), int))
    return ExtraImages(str(path), 1)


@pytest.mark.parametrize(("count", "tolerated"), [(20, 1), (1000, 10)])
def test_only_a_few_duplicates_are_tolerated(count, tolerated):
    test = split_of(PIXELS[:count])
    check_no_overlap(test, split_of(np.tile(PIXELS[count - tolerated :], (3, 1, 1, 1))), None)
    with pytest.raises(UserError, match=f"{tolerated + 1} of the {count:,} test images .* training images.*\nRemove"):
        check_no_overlap(test, split_of(PIXELS[count - tolerated - 1 :]), None)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_official_test_images_among_the_extra_ones_are_refused(tmp_path, save):
    test, train = (load_split("digits", "", split) for split in ("test", "train"))
    check_no_overlap(test, train, extra_of(tmp_path / "good.npz", train.images, save))
    with pytest.raises(UserError, match=r"500 of the 500 test images .* extra images.*\n.*data\.extra"):
        check_no_overlap(test, train, extra_of(tmp_path / "bad.npz", test.images, save))


def test_official_splits_may_keep_their_own_duplicates():
    official = load_split("digits", "", "test")
    check_no_overlap(official.first(20), official, None)
    with pytest.raises(UserError, match="training images"):
        check_no_overlap(official, dataclasses.replace(official, is_official=False), None)


def test_a_large_extra_file_is_sampled_and_a_small_one_beside_it_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "_EXTRA_BYTES", PIXELS[:800].nbytes)
    large = extra_of(tmp_path / "large.npz", PIXELS[20:])
    assert len(list(large.sample(overlap._EXTRA_BYTES))) == 800
    with pytest.raises(UserError, match="extra images"):
        check_no_overlap(split_of(PIXELS[-200:]), None, large)
    extra_of(tmp_path / "small.npz", PIXELS[:20])
    with pytest.raises(UserError, match="20 of the 20"):
        check_no_overlap(split_of(PIXELS[:20]), None, ExtraImages(str(tmp_path), 1))


def test_files_are_compared_by_content_without_decoding(tmp_path, monkeypatch):
    def load(split, rows):
        write_folder(tmp_path, {f"{split}/{row % 2}/{split}{row}.png": encode(PIXELS[row]) for row in rows})
        return load_split("custom", str(tmp_path), split)

    test, apart = load("test", range(20)), load("train", range(19, 40))
    leaky = load("train", range(5))
    with pytest.raises(UserError, match=r"20 of the 20 .* extra"):
        check_no_overlap(test, apart, extra_of(tmp_path / "extra.npz", PIXELS))
    with pytest.raises(UserError, match=r"6 of the 20 .* training"):
        check_no_overlap(test, leaky, None)
    monkeypatch.delattr(image_decoding, "decode")
    check_no_overlap(test, apart, None)


def test_blank_images_are_no_leak():
    blank = Split(np.full((20, 8, 8, 3), (9, 200, 9), np.uint8), np.zeros(20, np.int32), ("a",))
    assert check_no_overlap(blank, blank) is None
