"""Hashes the source of a user's imported "package.module:name", so that a run notices when it was edited."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef)


def of_file(name: str) -> str | None:
    """Returns the hash of the file that it stands in, or None if it has none."""
    path = _file(name.partition(":")[0])
    return hashlib.sha256(path.read_bytes()).hexdigest() if path else None


def of_code(name: str) -> str | None:
    """Returns a hash of its definition and of the user's code that it uses, or None if it has no source file.

    Comments, docstrings, layout, and the file's other functions and classes do not count.
    """
    module, _, attribute = name.partition(":")
    parts = list(_sources(module, {attribute}, {module}))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest() if parts else None


def _sources(module: str, names: set[str] | None, seen: set[str]) -> Iterator[str]:
    """Yields the statements of `module` that these names need, or all for None, and then the modules that those use."""
    if not (path := _file(module)) or path.suffix != ".py":
        return
    body = ast.parse(path.read_bytes()).body
    needed, used = [], names
    for _ in body if names else ():  # Each round follows the names one definition further.
        needed = [each for each in body if _defines(each) & (used or set())]
        used = (names or set()) | _names_in(needed)
    needed = needed if names else body
    yield from (ast.unparse(_without_docstrings(each)) for each in needed if not _is_text(each))
    for value in (vars(sys.modules[module]).get(each) for each in sorted(_names_in(needed) | (names or set()))):
        other = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if isinstance(other, str) and other not in seen and _is_users(other):
            seen.add(other)
            yield from _sources(other, None, seen)


def _defines(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    imported = {each.asname or each.name for each in ast.walk(statement) if isinstance(each, ast.alias)}
    return {name.partition(".")[0] for name in imported} | {
        each.id
        for target in ast.walk(statement)
        if isinstance(getattr(target, "ctx", None), ast.Store)
        for each in ast.walk(target)
        if isinstance(each, ast.Name)
    }


def _names_in(statements: list[ast.stmt]) -> set[str]:
    return {each.id for statement in statements for each in ast.walk(statement) if isinstance(each, ast.Name)}


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _without_docstrings(statement: ast.stmt) -> ast.stmt:
    for each in ast.walk(statement):
        if isinstance(each, _DEFINITIONS):
            each.body = [line for line in each.body if not _is_text(line)]
    return statement


def _file(module: str) -> Path | None:
    path = getattr(sys.modules.get(module), "__file__", None)
    return Path(path) if path and Path(path).is_file() else None


def _is_users(module: str) -> bool:
    """Tells the user's own modules from arobust and installed libraries, whose upgrades are no edit."""
    path = _file(module)
    if path is None or module.partition(".")[0] == "arobust":
        return False
    return not (
        {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(sysconfig.get_path("stdlib"))
    )
