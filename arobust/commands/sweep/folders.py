"""Names the folder of each run in a sweep. A name is readable, and the same however the run was asked for."""

import glob
import hashlib
import re
from collections.abc import Collection
from pathlib import Path

from arobust.config import config_files, keys, recipes
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runs import resuming
from arobust.runs.directory import RunDirectory
from arobust.training.objectives import OBJECTIVES
from arobust.workflows.job import with_absolute_paths

_LONGEST = 200  # File systems allow 255 bytes, and the sweep adds endings for its own files.


def name(config: str, settings: Settings, grid: Collection[str]) -> str:
    """Returns "<config>-<method>[-<variations>][-<key>=<value>...]-seed<n>". `grid` are the keys to spell out."""
    stem, *variations = config_files.name_parts(config)
    start, end = f"{stem}-{settings.train.method.replace(':', '.')}", f"-seed{settings.seed}"
    text = config_files.after_colon(config)
    if set(re.findall(r"[^+,\s]+", text)) <= set(recipes.VARIATIONS):
        middle = "".join(f"-{part}" for part in sorted(set(variations) - set(OBJECTIVES)))
    else:  # A config that reads the text itself may give every character a meaning.
        middle = f"-{_safe(text)}"
    values = keys.with_options(settings)
    for key in sorted(set(grid) - {"seed", "train.method"}):
        middle += f"-{_safe(key)}={_safe(keys.spelled(values[key]).replace('/255', 'over255'))}"
    if len((start + middle).encode()) > _LONGEST:
        middle = f"{middle[: max(_LONGEST - len(start.encode()), 0)]}~{_hash(middle)}"
    return start + middle + end


def with_stored_names(runs: dict[str, Settings], configs: dict[str, str], workdir: Path) -> dict[str, Settings]:
    """Renames each new run after a folder of another name, if one with exactly its settings was started there."""
    placed: dict[str, Settings] = {}
    for folder, settings in runs.items():
        stem = glob.escape(config_files.name_parts(configs[folder])[0])
        others = [] if (workdir / folder).exists() else sorted(workdir.glob(f"{stem}-*"))
        free = (path for path in others if path.name not in runs | placed)
        placed[next((path.name for path in free if _holds(RunDirectory(path), settings)), folder)] = settings
    return placed


def _holds(run: RunDirectory, settings: Settings) -> bool:
    try:
        return run.read_settings() == resuming.as_begun(run, with_absolute_paths(settings))
    except UserError:
        return False


def _safe(text: str) -> str:
    """Returns `text` if every file system keeps it apart from other texts, and else a slug and a hash of it."""
    slug = re.sub(r"[^a-z0-9_.=+,-]", "_", text.lower())
    return text if slug == text else f"{slug}~{_hash(text)}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]
