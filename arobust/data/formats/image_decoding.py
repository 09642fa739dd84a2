"""Decodes image files, as cameras, scanners and editors write them, into upright 8-bit RGB."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from arobust.errors import UserError

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
# Pillow cannot read HEIC. It is listed so that a phone's photos are reported rather than skipped as stray files.
_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff"}
    | {"ppm", "pgm", "pbm", "pnm", "jp2", "avif", "heic", "heif"}
)
_LAST_BYTES = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
# The turn for each EXIF orientation. ImageOps.exif_transpose is not used because it fails on damaged EXIF data.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_hidden(name: str) -> bool:
    """Tells whether a file or folder is one that operating systems and tools leave among people's own."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")


def is_image(name: str) -> bool:
    """Tells whether a file's name has the extension of an image and is not hidden."""
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in _SUFFIXES and not is_hidden(name)


def decode(file: BinaryIO, *, exif_rotation: bool = True) -> np.ndarray:
    """Returns the first frame as uint8 of shape (height, width, 3). The content decides the format, not the name.

    Without `exif_rotation` the pixels stay as Pillow gives them, even if the file says to turn them.
    """
    with _open(file) as picture:
        picture.load()  # This turns a TIFF upright and clears its tag, so it comes first.
        turn = None
        with contextlib.suppress(Exception):  # Damaged metadata is no reason to refuse good pixels.
            turn = _TO_UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
        rgb = _to_rgb(picture)
        return np.asarray(rgb if turn is None or not exif_rotation else rgb.transpose(turn))


def check(file: BinaryIO) -> None:
    """Raises for most files that `decode` would fail on, while reading little more than the header and the ending."""
    with _open(file) as picture:
        ending = _LAST_BYTES.get(picture.format or "", b"")
        file.seek(-len(ending), io.SEEK_END)
        # Cameras append data to whole images, so only decoding can tell that one was cut short.
        doubtful = file.read() != ending or picture.mode in ("I", "F")
    if doubtful:
        decode(file)


@contextlib.contextmanager
def naming_errors(where: object) -> Iterator[None]:
    """Turns any exception into a UserError that names the image `where`. Pillow's decoders raise many kinds."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
        raise UserError(f"Cannot read the image {where}: {reason}.\nReplace it or remove it.") from error


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _open(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        raise ValueError(f"it is empty, damaged or in none of the formats {', '.join(_formats())}") from None


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "RGB":
        return picture
    if picture.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        values, white = np.asarray(picture, np.float32), 1 if picture.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
        picture = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    elif picture.mode == "P":  # Going straight to RGB warns if the palette has transparency.
        picture = picture.convert("RGBA")
    return picture.convert("RGB")
