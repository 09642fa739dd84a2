"""RobustBench's entries in the five families of `robustbench.py`: their networks, files and published accuracies.

`baselines.csv` has these facts from its model zoo and leaderboard, as of March 2025.
"""

import csv
import functools
import json
from fractions import Fraction
from importlib import resources
from typing import Any, NamedTuple

from arobust.errors import UserError, unknown

PREFIX = "robustbench:"


class Baseline(NamedTuple):
    """One entry. Its accuracies are percentages of the whole test set."""

    dataset: str
    threat: str  # its leaderboard: Linf, L2 or corruptions
    name: str
    model: str
    options: dict[str, Any]
    mean: list[float]
    std: list[float]
    eps: float | None
    clean: float
    robust: float  # under AutoAttack, or on the common corruptions
    best_known: float | None  # if another attack has left fewer images
    drive_id: str

    @property
    def path(self) -> str:
        """Its full name, which is also the place of its file in RobustBench's folder."""
        return f"{self.dataset}/{self.threat}/{self.name}"

    @property
    def norm(self) -> str:
        return self.threat.lower()


@functools.cache
def table() -> list[Baseline]:
    def parsed(row: dict[str, Any]) -> Baseline:
        pairs = (option.split("=") for option in row["options"].split())
        row["options"] = {key: text if key in ("activation", "shortcut") else json.loads(text) for key, text in pairs}
        row |= {key: list(map(float, row[key].split())) for key in ("mean", "std")}
        row |= {
            key: float(Fraction(row[key])) if row[key] else None for key in ("eps", "clean", "robust", "best_known")
        }
        return Baseline(**row)

    return list(
        map(parsed, csv.DictReader((resources.files("arobust.models") / "baselines.csv").read_text().splitlines()))
    )


def find(source: object, dataset: str) -> Baseline | None:
    """Returns the entry that `source` names as "robustbench:[DATASET/][THREAT/]NAME", or None for any other source.

    Of several with that name it takes the one for `dataset`, and then, like RobustBench, CIFAR-10's and Linf's.
    """
    if not isinstance(source, str) or not source.startswith(PREFIX):
        return None
    *parts, name = (asked := source.removeprefix(PREFIX)).split("/")
    found = [each for each in table() if each.name == name and set(parts) <= {each.dataset, each.threat}]
    if not found:
        names = dict.fromkeys(each.path if parts else each.name for each in table())
        listing = "`arobust list baselines` shows them. Evaluate any other as a PyTorch module, from its load_model."
        raise unknown("baseline", asked, names, listing=listing)
    best = min(found, key=lambda each: (each.dataset != dataset, each.dataset != "cifar10", each.threat != "Linf"))
    if best.threat != "Linf" and len(rivals := [each.path for each in found if each.dataset == best.dataset]) > 1:
        raise UserError(
            f"RobustBench has several entries named {name}.\nChoose one: {PREFIX}{f' or {PREFIX}'.join(rivals)}."
        )
    return best
