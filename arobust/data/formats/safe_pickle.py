"""Reads pickled integer arrays without running anything that the pickle names.

Not even NumPy's own constructors are let through, since they trust their arguments and an array of dtype `object` is a
table of pointers. Their names resolve to the stand-ins below, which only reshape bytes.
"""

import io
import pickle
import re
from typing import Any

import numpy as np


def load_dict(content: bytes) -> dict[str, Any]:
    """Loads a dict of plain values and integer arrays, pickled by Python 2 or 3. Others raise `UnpicklingError`."""
    try:
        loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        if not isinstance(loaded, dict):
            raise pickle.UnpicklingError("it does not hold a dict")
        return {_text(key): item.array if isinstance(item, _Array) else item for key, item in loaded.items()}
    except pickle.UnpicklingError:
        raise
    except Exception as error:  # pickle documents no limit to what a damaged file raises
        raise pickle.UnpicklingError(f"{type(error).__name__}: {error}") from error


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value


class _Dtype:
    def __init__(self, code: str | bytes, *_flags: object) -> None:
        if not re.fullmatch("[iu][1248]", _text(code)):
            raise pickle.UnpicklingError(f"it holds an array of type {_text(code)!r}, not of integers")
        self.dtype = np.dtype(_text(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if _text(state[1]) == ">" else "<")


class _Array:
    def __init__(self, *_placeholders: object) -> None:
        self.array = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, fortran, buffer = state
        self.array = _from_buffer(buffer, dtype, shape, "F" if fortran else "C").array


def _from_buffer(buffer: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> _Array:
    result = _Array()
    # frombuffer refuses object dtypes, whatever `dtype` has been made to hold.
    result.array = np.frombuffer(buffer, dtype.dtype).reshape(shape, order=order)
    return result


def _scalar(dtype: _Dtype, buffer: bytes) -> int:
    return int(np.frombuffer(buffer, dtype.dtype).item())


def _latin1_bytes(text: str = "", _encoding: str = "latin1") -> bytes:
    """Rebuilds a bytes object, which Python 3 pickles as text in the protocols that Python 2 can read."""
    return text.encode("latin1")


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _latin1_bytes,
    "__builtin__.bytes": _latin1_bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
        return stand_in
