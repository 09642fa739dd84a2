"""Works out which runs a sweep's flags ask for."""

import fnmatch
import glob
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from arobust.commands.sweep import folders
from arobust.config import config_files, derived, parsing, studies
from arobust.config.schema import Settings
from arobust.errors import UserError


def select_runs(
    *,
    patterns: str | None,
    study: str | None,
    methods: str | None,
    seeds: str | None,
    overrides: Mapping[str, Any],
    grid: Mapping[str, Sequence[str]],
    workdir: Path,
) -> list[dict[str, Settings]]:
    """Returns, for each evaluation that the runs get, the settings of each run by the name of its folder.

    All runs of one seed come before the next seed's. Where a flag and the study set the same key, the flag holds.
    """
    if bool(patterns) == bool(study):
        raise UserError(
            "`arobust sweep` needs either --configs=PATTERN,... or --study=NAME, such as --study=quickstart."
        )
    setters = [(f"--config.{key}", key) for key in overrides] + [("--grid", key) for key in grid]
    setters += [("--methods", "train.method")] * bool(methods) + [("--seeds", "seed")] * bool(seeds)
    for (first, key), (second, other) in itertools.combinations(setters, 2):
        if key == other:
            raise UserError(f"{second} and {first} disagree about {key}. Keep one of them.")
    overridden = [key for _, key in setters]
    chosen = studies.find(study) if study else studies.Study(_expand(patterns or ""))
    loaded = {name: config_files.load_settings(name) for name in chosen.experiments}
    axes = {**{key: values for key, values in chosen.grid.items() if key not in overridden}, **grid}
    # Keys under `eval` vary the evaluations of one run, unless a stored sweep has a run for each of their values.
    of_eval = {key: values for key, values in axes.items() if key.startswith("eval.")}
    of_eval = {key: values for key, values in of_eval.items() if not any(workdir.glob(f"*-{glob.escape(key)}=*"))}
    axes = {key: values for key, values in axes.items() if key not in of_eval}
    choices = (
        _choices("seed", _seeds(seeds) if "seed" in overridden else chosen.seeds),
        chosen.experiments,
        _choices("train.method", _items(methods)),
        _points(axes),
    )

    def runs(evaluation: Mapping[str, Any]) -> dict[str, Settings]:
        found: dict[str, Settings] = {}
        configs = {}
        for seed, name, method, point in itertools.product(*choices):
            typed = parsing.from_flags({**overrides, **point})
            settings = derived.completed(parsing.choose(loaded[name], {**evaluation, **typed, **seed, **method}))
            folder = folders.name(name, settings, {*chosen.grid, *grid} - of_eval.keys())
            if found.setdefault(folder, settings) != settings:
                raise UserError(f"Two different configs would share the folder {folder}. Rename one of the files.")
            configs[folder] = name
        # A grid's values are part of each name, and the report labels its rows by them.
        return found if chosen.grid or grid else folders.with_stored_names(found, configs, workdir)

    return [runs({**evaluation, **point}) for point in _points(of_eval) for evaluation in chosen.evaluations]


def _points(axes: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Returns every combination of the keys' values."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def parse_grid(flags: Sequence[str]) -> dict[str, list[str]]:
    """Returns the values of each --grid=KEY=V1,V2. A value that has commas of its own stands in brackets."""
    grid: dict[str, list[str]] = {}
    for flag in flags:
        key, _, text = flag.removeprefix("config.").partition("=")
        values = [item.strip() for item in re.findall(r"(?:\[.*?\]|\(.*?\)|[^,])+", text) if item.strip()]
        if not key or not values:
            raise UserError(f"--grid takes a key and its values, as in --grid=attack.steps=1,5. It has {flag!r}.")
        if key in grid:
            raise UserError(f"--grid has {key} twice. Put all of its values in one flag.")
        grid[key] = values
    return grid


def _items(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _choices(key: str, values: Sequence[Any]) -> list[dict[str, Any]]:
    return [{key: value} for value in values] or [{}]


def _seeds(text: str | None) -> list[int]:
    seeds: list[int] = []
    for item in _items(text):
        bounds = re.fullmatch(r"(\d+)(?:-(\d+))?", item)
        span = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else range(0)
        if not 0 < len(span) <= 1000:
            raise UserError(f"--seeds takes whole numbers or short ranges, as in 0,1 or 0-4. It has {item!r}.")
        seeds += span
    return seeds


def _expand(patterns: str) -> tuple[str, ...]:
    """Returns the configs that --configs names. A pattern matches files if it can, and else shipped configs."""
    names = []
    for pattern in _items(patterns):
        stem, colon, variations = pattern.rpartition(":") if ":" in pattern else (pattern, "", "")
        if not re.search(r"[*?\[]", stem) or Path(stem).is_file():
            names.append(pattern)
            continue
        on_disk = sorted(glob.glob(str(Path(stem).expanduser())))  # noqa: PTH207 (Path's refuses absolute patterns)
        matches = [path for path in on_disk if path.endswith(".py")]
        matches = matches or fnmatch.filter(config_files.list_configs(), stem.removesuffix(".py"))
        if not matches:
            raise UserError(f"No config file and no shipped config matches {stem!r}. See `arobust list configs`.")
        names += [match + colon + variations for match in matches]
    if not names:
        raise UserError("--configs names no config. Give names, files or patterns, as in --configs='cifar100_*'.")
    return tuple(names)
