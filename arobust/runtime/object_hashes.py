"""Hashes a user's class, function or instance as it is in memory. One from a notebook has no source file to hash."""

import dis
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from arobust.runtime.code_hashes import is_installed

_PLAIN = (str, bytes, int, float, bool, types.NoneType)


def of_object(value: Any) -> str:
    """Returns a hash of its bytecode and constants, and of the user's functions and numbers that it refers to.

    It starts with the version of Python, since another one compiles the same source differently.
    """
    digest = hashlib.sha256("\n".join(_parts(value, set())).encode()).hexdigest()
    return f"{sys.implementation.cache_tag}:{digest}"


def _parts(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted(" ".join(_parts(each, seen)) for each in value)
    elif isinstance(value, dict | list | tuple):
        yield from (
            part for each in (value.items() if isinstance(value, dict) else value) for part in _parts(each, seen)
        )
    elif hasattr(value, "__array__") and getattr(getattr(value, "dtype", None), "kind", "O") in "biuf":
        yield hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    elif id(value) not in seen:
        seen.add(id(value))
        yield value.__name__ if isinstance(value, type | types.FunctionType) else type(value).__name__
        yield from _parts(_contents(value), seen)


def _contents(value: Any) -> Any:
    """Returns what an object's behaviour depends on, or nothing if it is a library's."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, staticmethod | classmethod | property):
        return value.fget if isinstance(value, property) else value.__func__
    if isinstance(value, types.ModuleType) or is_installed(str(getattr(value, "__module__", "builtins"))):
        return None
    if hasattr(value, "__wrapped__"):  # as a jitted function has
        return value.__wrapped__
    if isinstance(value, types.FunctionType):
        outside = [value.__globals__.get(name) for name in _global_names(value.__code__)]
        outside += [cell.cell_contents for cell in value.__closure__ or ()]
        # A list outside the function is more likely to collect what it has seen than to change what it does.
        return value.__code__, value.__defaults__, [each for each in outside if not isinstance(each, list)]
    members = getattr(value, "__dict__", {}).items()
    own = {name: each for name, each in members if not name.startswith("__") or inspect.isfunction(each)}
    return value.__bases__ if isinstance(value, type) else type(value), own


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, types.CodeType):
            yield from _global_names(instruction.argval)
