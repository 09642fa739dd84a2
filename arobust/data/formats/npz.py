"""Reads a user's images and labels from one NumPy `.npz` file. Nothing in it is ever unpickled."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from arobust.data.split import Note, Split, SplitName, some_of
from arobust.errors import UserError

# Arrays are read whole, and a small compressed file can hold a huge one.
MAX_ARRAY_BYTES = 64 * 2**30
MAX_CLASSES = 1_000_000

_PARTS: dict[SplitName, tuple[str, ...]] = {"train": ("train",), "test": ("test", "val", "valid", "validation")}
_NAMINGS = (("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y"), ("images_{}", "labels_{}"))
_CHANNELS = (1, 3)


def read_arrays(path: Path, split: SplitName) -> Split:
    """Reads a split from the `.npz` file at `path`, keeping the order of its examples."""
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
        except Exception as error:  # zipfile documents no limit to what a damaged file raises
            raise UserError(
                f"{path} is truncated, damaged or not an .npz file.\n"
                "Point --config.data.dir at a file written by numpy.savez, or at a folder with train/ and val/."
            ) from error
        try:
            return _read(path, archive, split)
        except ValueError as error:
            raise UserError(f"Cannot use {path}: {error}") from error


def _read(path: Path, archive: np.lib.npyio.NpzFile, split: SplitName) -> Split:
    keys = {key.lower(): key for key in archive.files}
    if len(keys) < len(archive.files):
        raise ValueError("some of its arrays' names differ only in case.\nKeep one of each.")
    pair = _find_pair(keys, split)
    if pair is None and {"image", "label"} <= keys.keys():
        raise ValueError(
            "its arrays `image` and `label` are those of extra training images, with no test split.\n"
            "Pass it as --config.data.extra, or save the splits as x_train, y_train, x_test and y_test."
        )
    if pair is None:
        raise ValueError(
            f"it has no {split} images and labels, only {', '.join(archive.files[:8]) or 'an empty list'}.\n"
            f"Save them as x_{split} and y_{split}, or as {split}_images and {split}_labels."
        )
    labels = as_labels(_load(archive, pair[1]), pair[1])
    if "class_names" in keys:
        class_names, origin = _class_names(archive, keys["class_names"]), keys["class_names"]
        notes = _unused_label_notes(pair[1], labels, len(class_names)) if split == "train" else ()
    else:
        # The training labels define the classes. A file for evaluation alone has only its test labels to go by.
        origin = (_find_pair(keys, "train") or pair)[1]
        defining = as_labels(_load(archive, origin), origin)
        class_names = tuple(map(str, range(defining.max() + 1)))
        # Without names, nothing says that the labels which are never used are classes.
        cure = "If they are right as they are, list every class in an array class_names, such as numpy.arange(N)."
        unused = _unused_label_notes(origin, defining, len(class_names))
        notes = tuple(note._replace(refusal=f"Cannot use {path}. {note.text}\n{cure}") for note in unused)
    if labels.max() >= len(class_names):
        raise ValueError(
            f"{pair[1]} has the label {labels.max()}, but {origin} gives the classes 0 to {len(class_names) - 1}.\n"
            "Number the classes from 0, and list them all in class_names."
        )
    return as_split(_load(archive, pair[0]), pair[0], labels, class_names, split).with_notes(*notes)


def as_split(images: np.ndarray, key: str, labels: np.ndarray, class_names: tuple[str, ...], split: SplitName) -> Split:
    """Returns the array named `key` as a split of RGB images, or raises ValueError."""
    stored = _channels_last(images, key, len(labels))
    pixels = stored if stored.dtype == np.uint8 else _to_uint8(stored, key)
    is_exact = split == "train" or _has_8_bits(stored, pixels)  # Augmentation works in 8 bits.
    unrounded = None if is_exact else _as_rgb(stored.astype(np.float32).clip(0, 1))
    return Split(_as_rgb(pixels), labels, class_names, unrounded=unrounded)


def _unused_label_notes(key: str, labels: np.ndarray, classes: int) -> tuple[Note, ...]:
    """Returns a note if the array `key` never uses some labels below `classes`, as when it counts from 1."""
    unused = np.setdiff1d(np.arange(classes), labels).tolist()
    if not unused:
        return ()
    fix = "If the labels count from 1, subtract 1 from them." if unused == [0] else "Number them from 0, without gaps."
    text = f"There are {classes} classes, but {key} has no example of the class {some_of(unused)}. {fix}"
    return (Note("content", text),)


def _find_pair(keys: Mapping[str, str], split: SplitName) -> tuple[str, str] | None:
    """Returns the names of the arrays that hold a split's images and labels, or None if there are none."""
    for part in _PARTS[split]:
        pairs = [(x.format(part), y.format(part)) for x, y in _NAMINGS if x.format(part) in keys]
        if len(pairs) > 1:
            raise ValueError(f"it has both {keys[pairs[0][0]]} and {keys[pairs[1][0]]}.\nKeep one of them.")
        for images, labels in pairs:
            if labels not in keys:
                raise ValueError(f"it has {keys[images]} but no {labels}.\nSave the labels under that name.")
            return keys[images], keys[labels]
    return None


def _load(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    assert archive.zip is not None
    size = max(member.file_size for member in archive.zip.infolist() if member.filename.removesuffix(".npy") == key)
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"{key} has {size:,} bytes, over {MAX_ARRAY_BYTES:,}.\nSave the images in class folders.")
    try:
        return np.asarray(archive[key])
    except MemoryError as error:
        raise ValueError(f"{key} does not fit in memory.\nSave the images in class folders.") from error
    except Exception as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{key} holds pickled Python objects, which could run code.\n"
                "Save it as a plain array of numbers or strings. Images of several sizes belong in class folders."
            ) from error
        raise ValueError(f"{key} is damaged ({error}).\nSave the file again.") from error


def as_labels(labels: np.ndarray, key: str) -> np.ndarray:
    """Returns the array named `key` as flat int32 labels, or raises ValueError."""
    # A column or a row is as good as a flat array.
    if not labels.size or not labels.ndim or max(labels.shape) < labels.size:
        raise ValueError(
            f"{key} has the shape {labels.shape}, not (n,) or (n, 1) with n at least 1.\n"
            "Save one class number for each image; for one-hot labels, that is labels.argmax(1)."
        )
    if labels.dtype.kind not in "biuf":
        raise ValueError(f"{key} is of type {labels.dtype}.\nSave class numbers in it, and names in class_names.")
    values = labels.ravel().astype(np.float64)
    if (wrong := values[(values != np.rint(values)) | (values < 0) | (values >= MAX_CLASSES)]).size:
        raise ValueError(f"{key} has the label {wrong[0]:g}.\nUse whole numbers from 0 to {MAX_CLASSES - 1:,}.")
    return values.astype(np.int32)


def _class_names(archive: np.lib.npyio.NpzFile, key: str) -> tuple[str, ...]:
    array = _load(archive, key)
    if array.ndim == 1 and array.dtype.kind in "SUiu":
        names = tuple(name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in array)
        if len(set(names)) == len(names):
            return names
    raise ValueError(f"{key} is not a list of different names.\nSave one string for each class, in the labels' order.")


def _channels_last(array: np.ndarray, key: str, count: int) -> np.ndarray:
    """Returns an array of `count` images as NHWC, with one channel or three."""
    shape = array.shape
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and shape[1] in _CHANNELS:
        if shape[3] in _CHANNELS:
            raise ValueError(
                f"{key} has the shape {shape}, whose channels could be first or last.\n"
                "Save the images in class folders, or enlarge them."
            )
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in _CHANNELS or not array.size:
        raise ValueError(
            f"{key} has the shape {shape}.\n"
            "Save gray or RGB images, as (n, height, width) or (n, height, width, channels)."
        )
    if len(array) != count:
        raise ValueError(
            f"{key} has {len(array):,} images for {count:,} labels.\nSave one label for each, along axis 0."
        )
    return array


def _as_rgb(pixels: np.ndarray) -> np.ndarray:
    """Gives gray images three channels by a view, without a copy."""
    pixels = np.ascontiguousarray(pixels)
    return pixels if pixels.shape[3] == 3 else np.broadcast_to(pixels, (*pixels.shape[:3], 3))


def _has_8_bits(stored: np.ndarray, rounded: np.ndarray) -> bool:
    """Tells whether the images `stored` are their 8-bit versions `rounded`, as nearly as their type can say."""
    return stored.dtype.kind != "f" or all(
        np.abs((levels / 255).astype(image.dtype) - image).max() < 1e-6
        for image, levels in zip(stored, rounded, strict=True)
    )


def _to_uint8(array: np.ndarray, key: str) -> np.ndarray:
    advice = "Save uint8 from 0 to 255, or floats from 0 to 1, without any normalisation."
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{key} is of type {array.dtype}.\n{advice}")
    white = 255 if array.dtype.kind in "iu" else 1
    low, high = float(array.min()), float(array.max())
    # Resizing in floating point overshoots by a rounding error.
    if not -1e-4 <= low <= high <= white + 1e-4:
        raise ValueError(f"{key} is {array.dtype} with values from {low:g} to {high:g}.\n{advice}")
    pixels = np.empty(array.shape, np.uint8)
    for row, image in enumerate(array):  # One at a time, to avoid a second copy in floating point.
        pixels[row] = np.rint(image.astype(np.float32) * (255 / white))
    return pixels
