"""Hashes the source of a user's imported "package.module:name", so that a run notices when it was edited."""

import ast
import hashlib
import importlib.util
import symtable
import sys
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
    parts = list(_sources(module, frozenset([attribute]), set()))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest() if parts else None


def _sources(module: str, names: frozenset[str] | None, seen: set) -> Iterator[str]:
    """Yields the statements of `module` that these names need, or all for None, and then those that they import."""
    if (module, names) in seen or not (path := _file(module)) or path.suffix != ".py":
        return
    seen.add((module, names))
    needed = body = [each for each in ast.parse(path.read_bytes()).body if not (_is_text(each) or _is_main(each))]
    used = set(names or ())
    for _ in body if names else ():  # Each round follows the names one definition further.
        needed = [each for each in body if _defines(each) & {*used, "*"}]
        used.update(*map(_reads, needed))
    yield from (ast.unparse(_without_docstrings(each)) for each in needed)
    for other, wanted in (pair for each in needed for node in ast.walk(each) for pair in _imports(node, module)):
        if not is_installed(other):
            yield from _sources(other, wanted, seen)


def _imports(node: ast.AST, module: str) -> Iterator[tuple[str, frozenset[str] | None]]:
    """Yields each module that a statement imports from, and the names that it takes, or None for all."""
    if isinstance(node, ast.Import):
        yield from ((each.name, None) for each in node.names)
    elif isinstance(node, ast.ImportFrom):
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), sys.modules[module].__package__)
        names = frozenset(each.name for each in node.names)
        yield source, None if "*" in names else names
        yield from ((f"{source}.{name}", None) for name in sorted(names))


def _defines(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    nodes = list(ast.walk(statement))
    imported = {(each.asname or each.name).partition(".")[0] for each in nodes if isinstance(each, ast.alias)}
    targets = [each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store)]
    return imported | {each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)}


def _reads(statement: ast.stmt) -> set[str]:
    """Returns the module's names that a statement uses, which leaves out a function's own variables."""
    tables, found = [symtable.symtable(ast.unparse(statement), "", "exec")], set()
    for table in tables:
        tables += table.get_children()
        found |= {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
    return found


def _is_main(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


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


def is_installed(module: str) -> bool:
    """Tells arobust, Python and installed libraries, whose upgrades are no edit, from the user's own modules."""
    if module.partition(".")[0] in ("arobust", *sys.stdlib_module_names):
        return True
    return bool((path := _file(module)) and {"site-packages", "dist-packages"} & set(path.parts))
