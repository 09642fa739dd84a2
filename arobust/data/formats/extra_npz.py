"""Reads extra training images from `.npz` files of `image` and `label`, as Gowal, Rebuffi and Wang et al. publish them.

Such files reach tens of gigabytes, so each image is read from disk when it is drawn. They are not mapped into memory,
because every page that was touched would count towards the process's size.
"""

import bisect
import hashlib
import itertools
import math
import struct
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from arobust.data.formats import index_cache
from arobust.data.split import evenly_spaced
from arobust.errors import UserError
from arobust.runtime.urls import refuse_url

_FORM = "Save them with numpy.savez, as `image` (uint8, n x height x width x 3) and `label` (n integers)."
_LABELS_AT_A_TIME = 2**18
_IMAGES_AT_A_TIME = 16
# The end of the header before each member of a zip file: the lengths of the two fields between it and the data.
_MEMBER_HEADER = struct.Struct("<26xHH")


class _ArrayOnDisk:
    """One array of an `.npz` file, whose rows are read on demand, by any thread or worker process."""

    def __init__(self, path: Path, header_offset: int, checksum: int) -> None:
        """The array's `.npy` header begins `header_offset` bytes into the file at `path`."""
        self._place, self._in_use, self.checksum = (path, header_offset), threading.Lock(), checksum
        (file := path.open("rb")).seek(header_offset)
        self._file = file
        weakref.finalize(self, file.close)
        major_version = npy.read_magic(file)[0]
        read_header = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
        self.shape, is_transposed, self.dtype = read_header(file)
        if is_transposed:
            raise ValueError("an array is in Fortran order, which numpy.ascontiguousarray undoes")
        self._start, self._row_bytes = file.tell(), math.prod(self.shape[1:]) * self.dtype.itemsize

    def __reduce__(self) -> tuple:
        return _ArrayOnDisk, (*self._place, self.checksum)

    def rows(self, first: int, count: int) -> np.ndarray:
        with self._in_use:
            self._file.seek(self._start + first * self._row_bytes)
            content = self._file.read(min(count, self.shape[0] - first) * self._row_bytes)
        return np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])


def _open_array(path: Path, name: str) -> _ArrayOnDisk:
    with zipfile.ZipFile(path) as archive:
        if f"{name}.npy" not in archive.namelist():
            found = ", ".join(each.removesuffix(".npy") for each in archive.namelist()[:8])
            raise ValueError(f"it has no array `{name}`, only: {found}")
        member = archive.getinfo(f"{name}.npy")
        if member.compress_type == zipfile.ZIP_STORED:
            with path.open("rb") as file:
                file.seek(member.header_offset)
                start = file.seek(sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))), 1)
            return _ArrayOnDisk(path, start, member.CRC)
        plain = index_cache.decompressed(path, f".{name}.npy", lambda: archive.open(member))
    return _ArrayOnDisk(plain, 0, member.CRC)


def _open_part(path: Path, classes: int) -> tuple[_ArrayOnDisk, _ArrayOnDisk]:
    images, labels = _open_array(path, "image"), _open_array(path, "label")
    if images.dtype != np.uint8 or len(images.shape) != 4 or images.shape[3] != 3 or 0 in images.shape:
        raise ValueError(f"`image` is {images.dtype} of shape {images.shape}")
    if labels.dtype.kind not in "iu" or labels.shape not in ((images.shape[0],), (images.shape[0], 1)):
        raise ValueError(f"`label` is {labels.dtype} of shape {labels.shape}, for {images.shape[0]:,} images")
    for first in range(0, labels.shape[0], _LABELS_AT_A_TIME):
        some = labels.rows(first, _LABELS_AT_A_TIME)
        if (wrong := some[(some < 0) | (some >= classes)]).size:
            raise ValueError(f"it has the label {wrong[0]}, and the data set's classes are 0 to {classes - 1}")
    return images, labels


class ExtraImages:
    """The labelled images of an `.npz` file, or of all those in a folder. Their labels must be below `classes`."""

    def __init__(self, place: str, classes: int) -> None:
        refuse_url("data.extra", place)
        source = Path(place).expanduser().absolute()
        paths = sorted(source.glob("[!.]*.npz")) if source.is_dir() else [source]
        if not paths or not paths[0].is_file():
            raise UserError(f"There is no .npz file at {source}. Point data.extra at one, or at a folder of them.")
        self._parts = []
        for path in paths:
            try:
                self._parts.append(_open_part(path, classes))
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, struct.error) as error:
                raise UserError(f"Cannot use the extra images in {path}: {error}.\n{_FORM}") from error
        self._starts = [0, *itertools.accumulate(labels.shape[0] for _, labels in self._parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        """Returns one image and its label."""
        part = bisect.bisect_right(self._starts, index) - 1
        image, label = (array.rows(index - self._starts[part], 1)[0] for array in self._parts[part])
        return image, label.item()

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        """The shapes of the images, of which each file has one."""
        return {images.shape[1:] for images, _ in self._parts}

    def sample(self, most_bytes: int) -> Iterator[np.ndarray]:
        """Yields all images or, from a file that has more than its equal share of `most_bytes`, evenly spaced ones."""
        for images, _ in self._parts:
            block_bytes = _IMAGES_AT_A_TIME * math.prod(images.shape[1:])
            most = math.ceil(most_bytes / len(self._parts) / block_bytes)
            for block in evenly_spaced(math.ceil(images.shape[0] / _IMAGES_AT_A_TIME), most):
                yield from images.rows(block * _IMAGES_AT_A_TIME, _IMAGES_AT_A_TIME)

    def fingerprint(self) -> str:
        """Returns a hash of the CRCs that the zip files store, which covers every image without reading any."""
        about = [(array.shape, array.checksum) for part in self._parts for array in part]
        return hashlib.sha256(repr(about).encode()).hexdigest()
