"""Names the folder of each run in a sweep. A name is readable, and the same however the run was asked for."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path

from arobust.config import config_files, keys, recipes
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.runs.directory import RunDirectory
from arobust.training.objectives import OBJECTIVES

_LONGEST = 200  # File systems allow 255 bytes, and the sweep adds endings for its own files.


def name(config: str, settings: Settings, grid: Collection[str], workdir: Path) -> str:
    """Returns "<config>-<method>[-<variations>][-<key>=<value>...]-seed<n>". `grid` are the keys to spell out."""
    stem, *words = config_files.name_parts(config)
    start, end = f"{stem}-{settings.train.method.replace(':', '.')}", f"-seed{settings.seed}"
    plain = "".join(f"-{word}" for word in sorted(set(words) - set(OBJECTIVES)))
    text = config_files.after_colon(config)
    if set(re.findall(r"[^+,\s]+", text)) <= set(recipes.VARIATIONS):
        middle = plain
    elif not grid and _was_named_so(workdir / (start + plain + end), settings):
        return start + plain + end
    else:  # A config that reads the text itself may give every character a meaning.
        middle = f"-{_safe(text)}"
    values = keys.with_options(settings)
    for key in sorted(set(grid) - {"seed", "train.method"}):
        middle += f"-{_safe(key)}={_safe(keys.spelled(values[key]).replace('/255', 'over255'))}"
    if len((start + middle).encode()) > _LONGEST:
        middle = f"{middle[: max(_LONGEST - len(start.encode()), 0)]}~{_hash(middle)}"
    return start + middle + end


def _was_named_so(folder: Path, settings: Settings) -> bool:
    """Returns whether this run is in `folder`, under arobust 0.1's name, which kept only the text's sorted words."""
    run = RunDirectory(folder)
    try:
        return run.is_started() and keys.fixed_values(run.read_settings()) == keys.fixed_values(settings)
    except UserError:  # The run's own process will say what is damaged.
        return True


def _safe(text: str) -> str:
    """Returns `text` if every file system keeps it apart from other texts, and else a slug and a hash of it."""
    slug = re.sub(r"[^a-z0-9_.=+,-]", "_", text.lower())
    return text if slug == text else f"{slug}~{_hash(text)}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]
