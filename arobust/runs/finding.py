"""Finds the runs in or below some folders, and gives each a name of its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from arobust.errors import UserError
from arobust.runs.directory import RunDirectory

_DEEPEST = 3  # how many folders below a given one runs are looked for


def find_runs(roots: Sequence[Path]) -> dict[str, Path]:
    """Returns the runs by name: that of the folder, with as many of its parents as it takes to tell them apart."""
    paths = list(dict.fromkeys(path.resolve() for root in roots for path in _runs_in(root)))
    depths = [1] * len(paths)
    while True:
        names = ["/".join(path.parts[-depth:]) for path, depth in zip(paths, depths, strict=True)]
        uses = Counter(names)
        if len(uses) == len(names):
            return dict(zip(names, paths, strict=True))
        depths = [depth + (uses[name] > 1) for depth, name in zip(depths, names, strict=True)]


def is_run(folder: Path) -> bool:
    return RunDirectory(folder).looks_like_a_run()


def _runs_in(root: Path) -> list[Path]:
    def search(folder: Path, depth: int) -> Iterator[Path]:
        if is_run(folder):
            yield folder
        elif depth and folder.is_dir():
            for inner in sorted(folder.iterdir()):
                yield from () if inner.name.startswith(".") else search(inner, depth - 1)

    # `report runs/*` also matches the files of an earlier report.
    if not (found := list(search(root, _DEEPEST))) and not root.is_file():
        problem = "holds no run" if root.exists() else "does not exist"
        raise UserError(f"{root} {problem}. Give run directories, or folders that hold them.")
    return found
