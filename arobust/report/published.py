"""The figures in the appendix of Liu et al. (2023), in percent, by experiment such as "cifar10_pvtv2:trades"."""

import csv
import functools
from importlib import resources

COLUMNS = ("clean", "pgd_linf", "autoattack_linf", "pgd_l2", "dense_pgd_l1")  # those of the suite `paper`
# Table 8: robust (training, test) accuracy at epochs 10, 20, ..., 100.
_BY_EPOCH = {
    "cifar10_wideresnet:pgd": (
        (16.54, 21.79, 24.21, 30.39, 35.34, 44.69, 50.23, 54.27, 56.31, 57.95),
        (19.23, 23.68, 28.44, 34.21, 38.45, 49.32, 52.17, 54.21, 54.35, 55.19),
    ),
    "cifar10_botnet:pgd": (
        (9.56, 12.94, 23.23, 18.04, 30.84, 35.65, 39.41, 40.09, 42.38, 43.79),
        (9.47, 17.00, 29.71, 22.81, 37.37, 40.56, 44.79, 45.57, 46.72, 47.64),
    ),
}


@functools.cache
def table_rows() -> dict[str, dict[str, str]]:
    """Returns the lines of published.csv by experiment, each as text by column."""
    lines = (resources.files("arobust.report") / "published.csv").read_text().splitlines()
    return {row.pop("experiment"): row for row in csv.DictReader(lines)}


def figure(experiment: str, column: str) -> float | None:
    """Returns the paper's accuracy for a column of the suite `paper`, or for "corruptions". None if it gives none."""
    text = table_rows().get(experiment, {}).get(column)
    return float(text) if text else None


def by_epoch(experiment: str) -> dict[float, tuple[float, float]]:
    """Returns the paper's robust (training, test) accuracy by epoch. It gives them for only two experiments."""
    train, test = _BY_EPOCH.get(experiment, ((), ()))
    return {10.0 * index: pair for index, pair in enumerate(zip(train, test, strict=True), start=1)}
