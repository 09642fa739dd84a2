import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from arobust.data import load_split
from arobust.errors import UserError
from tests.data.helpers import archive_bytes, encode, flat, prepare_with_tfds, shades, write_folder

# The true classes of ImageNet's first three validation images. Each image's shade is its number.
CLASSES = {f"ILSVRC2012_val_{n:08d}.JPEG": name for n, name in enumerate(("n01751748", "n09193705", "n02105855"), 1)}
FILES = {file: flat(n) for n, file in enumerate(CLASSES, 1)}
ONE, TWO, THREE = (f"{name}/{file}" for file, name in CLASSES.items())
LAYOUTS = {
    "class folders": {f"val/{CLASSES[file]}/{file}": content for file, content in FILES.items()},
    "flat": {f"val/{file}": content for file, content in FILES.items()},
    "archive": {"ILSVRC2012_img_val.tar": archive_bytes(FILES, "", "w")},
}
PETS = {
    f"{split}/{name}.jpg": flat(n)
    for split in ("train", "val")
    for n, name in enumerate(("cat/a", "cat/b", "dog/a", "dog/old/c"))
}


def load(name, root, text, split="test", encoding="utf-8", **options):
    (root / "list.txt").write_bytes(text.encode(encoding))
    return load_split(name, str(root), split, image_list=str(root / "list.txt"), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_list_chooses_and_orders_the_images(tmp_path, layout):
    data = load("imagenet", write_folder(tmp_path, LAYOUTS[layout]), f"{TWO}\n{ONE}\n")
    assert (shades(data), data.labels.tolist(), data.warnings) == ([2, 1], [970, 65], ())


@pytest.mark.slow
def test_tfds_takes_a_list_where_it_has_names(tmp_path):
    examples = [{"image": io.BytesIO(FILES[file]), "label": name, "file_name": file} for file, name in CLASSES.items()]
    prepare_with_tfds(tmp_path, "imagenet2012", {"validation": examples})
    for name in ("imagenet", "tfds:imagenet2012"):
        data = load(name, tmp_path, f"{TWO}\n{THREE}")
        assert (shades(data), data.labels.tolist()) == ([2, 3], [970, 230])
    prepare_with_tfds(tmp_path, "mnist", {"test": [{"image": Image.new("L", (28, 28), 200), "label": 0}]})
    with pytest.raises(UserError, match="no file names"):
        load("tfds:mnist", tmp_path, ONE)


def test_fewer_images_are_the_first_lines_even_of_a_sorted_list(tmp_path):
    root, text = write_folder(tmp_path, PETS), "cat/b.jpg\ncat/a.jpg\ndog/a.jpg\n"
    assert shades(load("custom", root, text).first(2)) == [1, 0]
    stored = load("custom", root, text, class_names=["dog", "cat"])
    assert (shades(stored), stored.labels.tolist()) == ([1, 0, 2], [1, 1, 0])
    assert len(load("custom", root, text, "train")) == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lists_as_windows_and_find_write_them(tmp_path, encoding):
    text = "dog\\old\\c.jpg \r\n\r\n./val/dog/a.jpg\r\nb.jpg"
    assert shades(load("custom", write_folder(tmp_path, PETS), text, encoding=encoding)) == [3, 2, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat/a.jpg\n\ncat/z.jpg", r"Line 3 of .*list\.txt names 'cat/z\.jpg', which is not in the test split"),
        ("dog/b.jpg", r"Line 1 .* only as cat/b\.jpg"),
        ("bobcat/b.jpg", r"only as cat/b\.jpg"),
        ("a.jpg", r"any of cat/a\.jpg, dog/a\.jpg"),
        ("cat/b.jpg\nb.jpg", "Line 2 .* as line 1 does"),
        (" \n", "is empty"),
    ],
)
def test_mistakes_name_their_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load("custom", write_folder(tmp_path, PETS), text)


def test_a_list_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"list\.txt is not text in UTF-8 or UTF-16"):
        load("custom", write_folder(tmp_path, PETS), "cat/é.jpg", encoding="cp1252")


def test_a_missing_list_and_data_without_names_are_refused(tmp_path):
    np.savez(tmp_path / "d.npz", x_test=np.full((2, 4, 4), 200, np.uint8), y_test=np.arange(2))
    with pytest.raises(UserError, match="Cannot read the image list"):
        load_split("custom", str(tmp_path), "test", image_list=str(tmp_path / "none.txt"))
    with pytest.raises(UserError, match="no file names"):
        load("custom", tmp_path, ONE)


def test_exif_rotation_can_be_turned_off_and_is_part_of_the_fingerprint(tmp_path):
    pixels, exif = np.arange(72, dtype=np.uint8).reshape(4, 6, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    root = write_folder(tmp_path, {f"val/{name}/a.png": encode(pixels, exif=exif) for name in ("cat", "dog")})
    upright, stored = (load("custom", root, "dog/a.png\ncat/a.png", exif_rotation=on).first(1) for on in (True, False))
    np.testing.assert_array_equal(upright.images[0], np.rot90(pixels, -1))
    np.testing.assert_array_equal(stored.images[0], pixels)
    assert upright.fingerprint() != stored.fingerprint() and upright.full_fingerprint() != stored.full_fingerprint()
