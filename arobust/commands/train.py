"""The `train` command: starts or resumes the training of a run."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path

from arobust.config import config_files, derived, keys, parsing, unused
from arobust.config.schema import Settings
from arobust.models import zoo
from arobust.runtime import hosts
from arobust.training import checks
from arobust.weights import networks
from arobust.workflows import job as jobs
from arobust.workflows import training


def main(config: str, workdir: str | None, overrides: Mapping[str, str], dry_run: bool) -> None:
    settings, workdir = resolve(config, workdir, overrides)
    if dry_run:
        print_config(settings)
        return
    with training.prepared(settings, workdir) as job, job.run.locked():
        training.fit(job)
    if hosts.is_leader():
        print(f"Training is finished. Evaluate it with: arobust eval --workdir={shlex.quote(workdir)}")


def resolve(config: str, workdir: str | None, overrides: Mapping[str, str]) -> tuple[Settings, str]:
    """Returns the settings that the flags ask for, and the workdir, which by default is named after the config."""
    settings = parsing.choose(config_files.load_settings(config), parsing.from_flags(overrides))
    settings = derived.completed(settings, overrides)
    name = "-".join(config_files.name_parts(config)) + (f"-seed{settings.seed}" if settings.seed else "")
    return settings, workdir or str(Path("runs", name))


def print_config(settings: Settings) -> None:
    """Checks the settings as far as is possible without their data or a device, and prints them as JSON."""
    if not networks.is_factory(settings.model.name):
        networks.check_name(settings.model.name)
        zoo.resolve_options(settings.model.name, settings.model.options)
    jobs.check_settings(settings)
    unused.warn(settings, unused.chosen_keys(settings), checks.review_settings(settings))
    print(json.dumps(keys.nested(settings), indent=2))
