import os
import re
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from arobust.data import load_split
from arobust.data.datasets.custom import load_custom
from arobust.data.formats import class_folders, image_decoding, image_index
from arobust.errors import UserError
from tests.data.helpers import IMAGES, encode, flat, pgm, shades, write_folder

RGB = IMAGES[0, :6, :9]
GRAY = RGB[..., 0]
GRAY_AS_RGB = np.dstack([GRAY] * 3)
PETS = {"train/dog/1.jpg": flat(3), "train/cat/b.jpg": flat(2), "train/cat/a.jpg": flat(1), "train/eel/1.jpg": flat(4)}


def load(path, split="train", **options):
    return load_split("custom", str(path), split, **options)


def read(folder, content, name="x.png"):
    return load(write_folder(folder, {f"train/a/{name}": content, "train/b/1.pgm": pgm(200)})).images[0]


def palette():
    picture = Image.fromarray(GRAY)
    picture.putpalette([value for index in range(256) for value in (index, 255 - index, 7)])
    return picture


FROM_PALETTE = np.dstack([GRAY, 255 - GRAY, np.full_like(GRAY, 7)])
MODES = {
    "gray.png": (encode(GRAY), GRAY_AS_RGB),
    "gray with alpha.png": (encode(RGB[..., :2].copy()), GRAY_AS_RGB),
    "one bit.png": (encode(GRAY > 127), (GRAY_AS_RGB > 127) * 255),
    "rgba.png": (encode(np.dstack([RGB, GRAY])), RGB),
    "palette.gif": (encode(palette(), "GIF"), FROM_PALETTE),
    "clear palette.png": (encode(palette(), transparency=bytes(range(256))), FROM_PALETTE),
    "16 bits.png": (encode(GRAY.astype(np.uint16) * 257), GRAY_AS_RGB),
    "16 bits big-endian.tif": (encode((GRAY.astype(np.uint16) * 257).astype(">u2"), "TIFF"), GRAY_AS_RGB),
    "16 bits.pgm": (b"P5 9 6 65535\n" + np.repeat(GRAY, 2).tobytes(), GRAY_AS_RGB),
    "float.tiff": (encode(GRAY / np.float32(255), "TIFF"), GRAY_AS_RGB),
    "cmyk.JPG": (encode(Image.new("CMYK", (9, 6), (255, 0, 255, 0)), "JPEG"), np.broadcast_to([0, 255, 0], RGB.shape)),
    "really a png.JPEG": (encode(RGB), RGB),
    "trailing bytes.png": (encode(RGB) + b"from the camera", RGB),
    "damaged exif.png": (encode(RGB, exif=b"Exif\0\0nonsense"), RGB),
    "café.WebP": (encode(RGB, "WEBP", lossless=True), RGB),
    "a.b.BMP": (encode(RGB, "BMP"), RGB),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", MODES)
def test_every_kind_of_image_becomes_rgb(tmp_path, name):
    content, expected = MODES[name]
    np.testing.assert_array_equal(read(tmp_path, content, name), expected.astype(np.uint8), strict=True)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, orientation, kind):
    exif = Image.Exif()
    exif[274] = orientation
    ours = read(tmp_path, encode(RGB, kind, exif=exif))
    assert ours.shape == ((9, 6, 3) if orientation > 4 else (6, 9, 3))
    with Image.open(tmp_path / "train/a/x.png") as picture:
        np.testing.assert_array_equal(ours, ImageOps.exif_transpose(picture))


def enormous_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    return encode(RGB)[:12] + header + struct.pack(">I", zlib.crc32(header)) + encode(RGB)[33:]


BAD = {
    "empty": (b"", "empty"),
    "web page": (b"<html>Not found</html>", "none of the formats"),
    "half a JPEG": (encode(IMAGES[0], "JPEG")[:-200], "truncated"),
    "half a PNG": (encode(IMAGES[0])[:-200], "truncated"),
    "enormous": (enormous_png(), "exceeds limit"),
    "floats to 255": (encode(GRAY.astype(np.float32), "TIFF"), "outside 0 to 1"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_image_is_named_when_loading(tmp_path, kind):
    content, reason = BAD[kind]
    with pytest.raises(UserError, match=f"{re.escape(str(tmp_path / 'train/dog/bad.jpg'))}: .*{reason}"):
        load(write_folder(tmp_path, PETS | {"train/dog/bad.jpg": content}))


def test_a_broken_link_is_named(tmp_path):
    (write_folder(tmp_path, PETS) / "train/dog/gone.jpg").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"gone\.jpg: No such file"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["val", "validation", "test", "Valid"])
def test_a_missing_class_shifts_nothing(tmp_path, name):
    write_folder(tmp_path, PETS | {f"{name}/eel/1.jpg": flat(60), f"{name}/cat/1.jpg": flat(5)})
    train, test = load(tmp_path), load(tmp_path, "test")
    assert train.class_names == test.class_names == ("cat", "dog", "eel")
    assert (shades(train), train.labels.tolist(), train.labels.dtype) == ([1, 2, 3, 4], [0, 0, 1, 2], np.int32)
    assert (shades(test), test.labels.tolist(), test.warnings) == ([5, 60], [0, 2], ())
    for file in PETS:
        (tmp_path / file).unlink()
    assert load(tmp_path, "test").labels.tolist() == [0, 2]
    shutil.rmtree(tmp_path / "train")
    assert load(tmp_path, "test").class_names == ("cat", "eel")


def test_the_test_folder_is_preferred_if_it_has_classes(tmp_path):
    write_folder(tmp_path, PETS | {"val/cat/1.jpg": flat(5), "test/1.jpg": flat(6)})
    assert shades(load(tmp_path, "test")) == [5]
    assert shades(load(write_folder(tmp_path, {"test/cat/1.jpg": flat(7)}), "test")) == [7]


def test_stray_files_are_skipped_and_subfolders_and_links_followed(tmp_path):
    stray = [".DS_Store", "cat/._a.jpg", "cat/Thumbs.db", "cat/notes.txt", "cat/.git/x.png", "cat/@eaDir/a.jpg"]
    stray += [".ipynb_checkpoints/x.png", "__MACOSX/cat/a.jpg", "all.csv", "overview.png", "cat/jpg"]
    files = {f"train/{name}": b"junk" for name in stray} | {"train/dog/2019.jpg/x.jpg": flat(9), "fox/1.jpg": flat(8)}
    write_folder(tmp_path, PETS | files)
    (tmp_path / "train/fox").symlink_to(tmp_path / "fox")
    (tmp_path / "train/cat/again").symlink_to(tmp_path / "train/cat")
    data = load(tmp_path)
    assert (data.class_names, shades(data)) == (("cat", "dog", "eel", "fox"), [1, 2, 3, 9, 4, 8])


BRIGHT = {f"{split}/{name}/1.jpg": flat(200) for split in ("train", "val") for name in ("cat", "eel")}


@pytest.mark.parametrize("name", ["custom", "imagenet", "imagenette"])
@pytest.mark.parametrize(
    ("link", "noted_in"),
    [
        ("train/dog", ["train", "test"]),
        ("test", ["train", "test"]),
        ("train/cat/more", ["train"]),
        ("val/dog", ["test"]),
    ],
)
def test_a_dangling_link_to_a_folder_is_refused_or_else_noted(tmp_path, name, link, noted_in):
    (write_folder(tmp_path, BRIGHT) / link).symlink_to(tmp_path / "unmounted")
    for split in ("train", "test"):
        if split in noted_in:
            with pytest.raises(UserError, match=f"lead nowhere.*: {link}.\nRepair or remove"):
                load_split(name, str(tmp_path), split)
        data = load_split(name, str(tmp_path), split, strict=False)
        note = f"These links lead nowhere, so what they stood for is left out: {link}."
        assert (data.class_names, data.warnings.count(note)) == (("cat", "eel"), split in noted_in)


@pytest.mark.parametrize(("link", "split"), [("train/dog", "test"), ("training", "train")])
def test_an_error_that_a_dangling_link_causes_names_the_link(tmp_path, link, split):
    write_folder(tmp_path, {"val/dog/1.jpg": flat(200)} | (BRIGHT if split == "test" else {}))
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match=f"links lead nowhere.*: {link}"):
        load(tmp_path, split)


@pytest.mark.parametrize("folder", ["train", "val"])
def test_an_empty_class_is_refused_or_else_noted(tmp_path, folder):
    write_folder(tmp_path, BRIGHT | {f"{folder}/dog/1.dcm": b""})
    with pytest.raises(UserError, match=rf"{folder} hold no images.*: dog\.\nAdd their images, or remove them"):
        load(tmp_path, "test")
    data = load(tmp_path, "test", strict=False)
    assert data.labels.tolist() == [0, 1]
    assert data.warnings == (f"These folders in {folder}/ hold no images, and are left out: dog.",)


def test_images_outside_any_class_are_noted(tmp_path):
    data = load(write_folder(tmp_path, BRIGHT | {"val/2.jpg": flat(0)}), "test")
    assert data.warnings == ("These images in val/ are in no class folder, and are left out: 2.jpg.",)


def test_accents_mean_the_same_in_either_spelling(tmp_path):
    files = {"crème brûlée/é 1.jpg": flat(2), "crème brûlée/f.jpg": flat(1), "crz/1.jpg": flat(0)}
    for split, form in [("train", "NFC"), ("val", "NFD")]:
        write_folder(tmp_path / split, {unicodedata.normalize(form, name): file for name, file in files.items()})
    train, test = load(tmp_path), load(tmp_path, "test")
    assert (test.class_names, shades(test)) == (("crz", "crème brûlée"), [0, 1, 2])
    assert train.fingerprint() == test.fingerprint()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (PETS, "has no val/, validation/ or test/ folder"),
        (PETS | {"val/Cat/1.jpg": flat(0)}, r"Cat/1\.jpg is of the class 'Cat', which is not a training class"),
        (PETS | {"val/1.jpg": flat(0)}, "val has no class folders"),
        ({"cat/1.jpg": flat(0)}, "has no folders for the splits"),
        ({"test_32x32.mat": b""}, "does not read MATLAB files"),
        ({"data/test-00000-of-00001.parquet": b""}, "does not read Parquet files"),
        ({"a.npz": b"", "b.npz": b""}, r"holds 2 \.npz files"),
    ],
)
def test_a_wrong_layout(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load(write_folder(tmp_path, files), "test")


def test_a_file_in_another_format_is_named(tmp_path):
    with pytest.raises(UserError, match=r"MATLAB files.*\nRead the data with scipy"):
        load(write_folder(tmp_path, {"svhn.mat": b"MATLAB 5.0"}) / "svhn.mat")


def test_custom_needs_a_directory():
    with pytest.raises(UserError, match="needs your images"):
        load("")


CHANGES = {
    "renamed": lambda cat: (cat / "b.jpg").rename(cat / "c.jpg"),
    "added": lambda cat: (cat / "c.jpg").write_bytes(flat(1)),
    "relabelled": lambda cat: (cat / "b.jpg").rename(cat.parent / "dog/b.jpg"),
    "replaced": lambda cat: (cat / "b.jpg").write_bytes(flat(3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_fingerprint_follows_content_not_place_or_time(tmp_path, change):
    here, there = write_folder(tmp_path / "here", PETS), write_folder(tmp_path / "there", PETS)
    os.utime(there / "train/cat/a.jpg", (0, 0))
    assert load(here).fingerprint() == load(there).fingerprint()
    CHANGES[change](there / "train/cat")
    assert load(here).fingerprint() != load(there).fingerprint()


def test_a_large_set_is_sampled_and_never_decoded(tmp_path, monkeypatch):
    write_folder(tmp_path, {f"train/{n % 2}/{n:02d}.jpg": flat(n) for n in range(40)})
    opened, real_open = [], class_folders._open
    monkeypatch.setattr(class_folders, "_open", lambda *entry: opened.append(entry) or real_open(*entry))
    monkeypatch.setattr(class_folders, "CHECKED_FILES", 10)
    monkeypatch.setattr(image_index, "_SPOT_CHECKED_FILES", 3)
    monkeypatch.setattr(image_index, "_HASHED_FILES", 2)
    with monkeypatch.context() as patch:
        patch.delattr(image_decoding, "decode")
        data = load_custom(tmp_path, "train")
        assert data.fingerprint() != data.first(4).fingerprint()
    assert len(opened) == 3 + 2 + 2
    assert shades(data.first(4)) == [0, 2, 1, 3]
    before = data.fingerprint()
    (tmp_path / "train/1/39.jpg").write_bytes(encode(RGB))
    assert load(tmp_path).fingerprint() != before


def test_the_full_fingerprint_sees_any_file_replaced_by_one_of_its_size(tmp_path):
    write_folder(tmp_path, {f"test/{n % 2}/{n:03d}.pgm": pgm(100) for n in range(502)})
    before = load(tmp_path, "test")
    sampled, full = before.fingerprint(), before.full_fingerprint()
    os.utime(tmp_path / "test/1/501.pgm", (0, 0))
    assert load(tmp_path, "test").full_fingerprint() == full
    (tmp_path / "test/1/501.pgm").write_bytes(pgm(101))
    after = load(tmp_path, "test")
    assert after.fingerprint() == sampled
    assert after.full_fingerprint() != full
