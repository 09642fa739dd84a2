"""Checks jaxtyping's shape annotations on every call while the tests run. pyproject.toml loads it as a plugin."""

import functools
import operator
import types
import typing
from pathlib import Path

# A library that a checked module is the first to import gets compiled again, because the hook hides its .pyc files.
import flax.nnx  # noqa: F401
import jaxtyping
import optax  # noqa: F401
from beartype import beartype

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("attacks", "models", "runtime", "training")
# The hook wraps every function of a module. Over whole packages, that would double the time to trace a network.
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in PACKAGES
    for path in (ROOT / "arobust" / package).rglob("*.py")
    if "from jaxtyping import" in path.read_text(encoding="utf-8")
)


def keep_shapes(hint):
    """Returns the part of a type hint that concerns shapes and dtypes, or `object` if it has none.

    Any kind of array passes, because JAX takes NumPy's arrays wherever it takes its own.
    """
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        return hint.dtype[typing.Any, hint.dim_str]
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    kept = [keep_shapes(part) for part in parts]
    if all(part is object for part in kept):
        return object
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(
            operator.or_, (old if new is object else new for old, new in zip(parts, kept, strict=True))
        )
    if origin is tuple:
        return tuple[*(... if old is ... else new for old, new in zip(parts, kept, strict=True))]
    return object


def only_shapes(function):
    """Checks the shapes that `function` declares. Other types are left to mypy, and to the product's own errors."""
    hints = {name: keep_shapes(hint) for name, hint in function.__annotations__.items()}
    function.__annotations__ = {name: hint for name, hint in hints.items() if hint is not object}
    return beartype(function) if function.__annotations__ else function


jaxtyping.install_import_hook(MODULES, f"{__name__}.only_shapes")
