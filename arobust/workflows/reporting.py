"""Finds runs, writes the page and the tables that compare them, and provides `arobust.write_report`."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from arobust.errors import UserError
from arobust.report import comparison
from arobust.report.comparison import Comparison
from arobust.report.render import pages, text_formats
from arobust.report.stored_run import StoredRun, read_run
from arobust.runs import buckets, finding
from arobust.runs.directory import REPORT_NAME, RunDirectory
from arobust.runtime import files

logger = logging.getLogger(__name__)

_OUR_MARKER = b'<meta name="generator" content="arobust">'
# The files beside the page, by what follows its stem in their names.
_FORMATS = {
    ".md": text_formats.markdown,
    ".tex": text_formats.latex,
    ".csv": text_formats.accuracies_csv,
    "-tests.csv": text_formats.tests_csv,
    "-measures.csv": text_formats.measures_csv,
}


def write_report(
    workdirs: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    pictures: bool = False,
) -> Path:
    """Compares runs in one report, as `arobust report` does.

    Args:
        workdirs: One or more run directories, workdirs of `evaluate`, or folders that hold those.
        output: A folder, or the page's name. By default it is the one folder given, or else report/.
        pictures: Whether to show adversarial examples even of your own data, and not only of published data sets.

    Returns:
        The path of the HTML page. Markdown, LaTeX and CSV tables are beside it.

    Example:
        >>> import tempfile, arobust, numpy as np
        >>> images, labels = np.full((2, 4, 4, 1), 0.8), np.ones(2, int)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     brightness = lambda images: images.mean(axis=(1, 2, 3)) - 0.5
        ...     _ = arobust.evaluate(brightness, images, labels, eps={"linf": 0.1}, suite="pgd", workdir=f"{folder}/a")
        ...     write_report([folder]).name
        'report.html'
    """
    folders = [workdirs] if isinstance(workdirs, str | os.PathLike) else list(workdirs)
    return compare_runs(folders, output, pictures=pictures)[0]


def compare_runs(
    folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] | None, *, pictures: bool
) -> tuple[Path, list[Comparison]]:
    """Compares the runs in or below `folders`. `output` is a folder, or the name of the page or of a table."""
    for place in (*folders, output):
        buckets.refuse_bucket(place, "Each folder of a report")
    roots = [Path(folder).expanduser() for folder in folders]
    found, page = finding.find_runs(roots), _choose_page(roots, output)
    runs, left_out = [], []
    for name, path in found.items():
        try:
            runs.append(_load(path, name))
            left_out += runs[-1].damage
        except (UserError, OSError) as error:
            left_out.append(f"{name} is left out: {error}")
    if not runs:
        raise UserError(f"There is nothing to report. {left_out[0] if left_out else 'Give run directories.'}")
    for line in left_out:
        logger.warning("%s", line)
    comparisons = comparison.compare(runs)
    contents = {page: pages.comparison_page(comparisons, left_out, pictures=pictures)}
    contents |= {_beside(page, ending): render(comparisons) for ending, render in _FORMATS.items()}
    page.parent.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        files.write_atomically(path, content)
    return page, comparisons


def check_output(page: Path) -> None:
    """Raises if writing this page and its tables would replace anything but an earlier joint report."""
    if finding.is_run(page.parent) and page.name == REPORT_NAME:
        raise UserError(f"{page} is that run's own report. Choose another --output.")
    if page.parent.is_file():
        raise UserError(f"{page.parent} is a file. Give --output a folder, or a name that ends in .html.")
    taken = [path for path in (page, *(_beside(page, ending) for ending in _FORMATS)) if path.exists()]
    if taken and not (page.is_file() and _OUR_MARKER in page.read_bytes()):
        raise UserError(f"{taken[0]} exists and is not part of an arobust report. Move it, or write elsewhere.")


def _load(path: Path, name: str) -> StoredRun:
    run = read_run(RunDirectory(path), name)
    if not run.evaluations:
        raise UserError(
            " ".join(run.damage)
            or "it has no finished evaluation. Run `arobust eval`, or `arobust.evaluate` with this workdir."
        )
    return run


def _choose_page(roots: list[Path], output: str | os.PathLike[str] | None) -> Path:
    default = roots[0] if len(roots) == 1 and not finding.is_run(roots[0]) else Path("report")
    place = Path(output).expanduser() if output else default
    page = place.with_suffix(".html") if place.suffix.lower() in (".html", *_FORMATS) else place / REPORT_NAME
    check_output(page)
    return page


def _beside(page: Path, ending: str) -> Path:
    return page.with_name(page.stem + ending)
