import pytest

from arobust.data import load_split
from arobust.errors import UserError
from tests.data.helpers import flat, shades, write_folder

FISH, NEWT, FROG = CLASSES = ("n01443537", "n01629819", "n01641577")
VALIDATION = {"val_0.JPEG": FROG, "val_1.JPEG": FISH, "val_10.JPEG": FROG, "val_2.JPEG": NEWT}
ANNOTATIONS = "".join(f"{file}\t{name}\t0\t32\t44\t62\n" for file, name in VALIDATION.items()).encode()
REST = {f"train/{name}/images/{name}_0.JPEG": flat(100 + n) for n, name in enumerate(CLASSES)}
REST |= {f"train/{name}/{name}_boxes.txt": b"boxes" for name in CLASSES}
REST |= {"test/images/test_0.JPEG": flat(9), "wnids.txt": "\n".join(reversed(CLASSES)).encode()}


def validation(folder):
    """The validation images, each in `folder`, in which "{}" stands for its class."""
    return {f"{folder.format(name)}/{file}": flat(200 + n) for n, (file, name) in enumerate(VALIDATION.items())}


PUBLISHED = validation("val/images") | {"val/val_annotations.txt": ANNOTATIONS}
LAYOUTS = {
    "published": PUBLISHED,
    "saved on Windows": PUBLISHED | {"val/val_annotations.txt": ANNOTATIONS.decode().encode("utf-16")},
    "sorted": validation("val/{}"),
    "sorted like train": validation("val/{}/images")
    | {"val/val_annotations.txt": ANNOTATIONS, "val/images/.keep": b""},
    "sorted inside images": validation("val/images/{}") | {"val/val_annotations.txt": ANNOTATIONS},
    "partly copied": PUBLISHED | {f"val/{FISH}/val_1.JPEG": flat(201)},
}


def load(path, split="test", name="custom"):
    return load_split(name, str(path), split)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_validation_images_are_the_test_split(tmp_path, layout):
    write_folder(tmp_path, REST | LAYOUTS[layout])
    train, test = load(tmp_path, "train"), load(tmp_path)
    assert train.class_names == test.class_names == CLASSES
    assert (shades(train), train.labels.tolist()) == ([100, 101, 102], [0, 1, 2])
    assert (shades(test), test.labels.tolist()) == ([201, 203, 200, 202], [0, 1, 2, 2])
    assert train.warnings == test.warnings == ()
    assert load(tmp_path, name="imagenet").fingerprint() == test.fingerprint()


def test_sorting_does_not_change_the_fingerprint_and_no_training_images_are_needed(tmp_path):
    published = write_folder(tmp_path / "a", PUBLISHED | {"test/images/test_0.JPEG": flat(9)})
    assert load(published).fingerprint() == load(write_folder(tmp_path / "b", REST | LAYOUTS["sorted"])).fingerprint()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "/test has no class folders"),
        (validation("val/images"), "/test and .*/val have no class folders"),
        (validation("val/images/{}"), "/val/images/.* is of the class 'images'"),
        (PUBLISHED | {"val/images/extra.JPEG": flat(0)}, r"val/images/extra\.JPEG has no label in .*val_annotations"),
        (PUBLISHED | {"val/val_annotations.txt": ANNOTATIONS + b"val_0.JPEG n1"}, "Line 5 of .* exactly one class"),
    ],
)
def test_the_folder_that_cannot_be_read_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load(write_folder(tmp_path, REST | files))
