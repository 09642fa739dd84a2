"""The `transfer` command: attacks each run's network, and scores the attacked images on all of them."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from arobust import data
from arobust.config import datasets
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.evaluation import suites, transfer
from arobust.report import transfer_report, varied_keys
from arobust.report.render import pages, terminal, text_formats
from arobust.report.stored_run import read_run
from arobust.runs import buckets, checkpoint_files, finding, trust
from arobust.runs.directory import RunDirectory
from arobust.runtime import files
from arobust.weights import networks
from arobust.workflows import job as jobs

_OVERRIDABLE = ("data.dir", "eval.examples", "eval.eps.linf", "eval.batch_size")
_PROGRESS, _TABLE, _PAGE = "transfer-progress", "transfer.csv", "transfer.html"


def main(subjects: list[str], output: str, trust_code: bool, overrides: Mapping[str, str]) -> None:
    for place in (*subjects, output):
        buckets.refuse_bucket(place, "Each folder of `transfer`")
    runs = {
        name: RunDirectory(path) for name, path in finding.find_runs([Path(s).expanduser() for s in subjects]).items()
    }
    if len(runs) < 2:
        raise UserError("`arobust transfer` needs two or more runs, or folders that hold them, as in `transfer runs`.")
    settings = {name: _settings(name, run, overrides, trust_code) for name, run in runs.items()}
    folder, whole = Path(output).expanduser(), _shared_test_set(runs, settings)
    first = next(iter(settings.values()))
    test = whole.first(first.eval.examples or 0)
    with _claimed(folder):
        started = {}
        for name, run in runs.items():
            with _about(name):
                job = jobs.Job(run, settings[name], networks.restore(run)[0], None, whole)
                started[name] = jobs.start_evaluator(job, test).driver
        shown = _view(first, whole)
        found = transfer.measure(started, first.eval.eps.linf, f"{test.full_fingerprint()} {shown}", folder / _PROGRESS)
        labels = varied_keys.run_labels([read_run(run, name) for name, run in runs.items()])
        notes = [
            f"{label}: {note}"
            for label, run in zip(labels, runs.values(), strict=True)
            for note in run.read_metadata().data_notes
        ]
        found = found._replace(names=labels, notes=[*whole.warnings, *notes], test_examples=len(whole))
        files.write_atomically(folder / _TABLE, text_formats.as_csv(transfer_report.csv_lines(found)))
        files.write_atomically(folder / _PAGE, pages.transfer_page(found))
    terminal.print_table(transfer_report.table(found), transfer_report.warnings(found))
    print(f"\nReport: {folder / _PAGE}, with {_TABLE} beside it")


def _settings(name: str, run: RunDirectory, overrides: Mapping[str, str], trust_code: bool) -> Settings:
    settings = jobs.with_overrides(run.read_settings(), overrides, _OVERRIDABLE)
    with _about(name):
        if not trust_code:
            trust.check(run, settings)
        networks.check_name(settings.model.name)
        if run.read_metadata().total_steps not in checkpoint_files.saved_steps(run.checkpoints):
            raise UserError("It is unfinished. Finish it with the command that started it, or leave it out.")
        if suites.is_randomised(settings.eval.suite):
            raise UserError("Its network is randomised, and this attack would not be valid for it. Leave it out.")
    return settings


def _shared_test_set(runs: Mapping[str, RunDirectory], settings: Mapping[str, Settings]) -> data.Split:
    """Returns the whole test set, or raises unless all runs evaluate the same images, at the same size and radius."""
    seen: dict[str, tuple[str, object]] = {}
    for name, run in runs.items():
        radius, classes = settings[name].eval.eps.linf, run.read_metadata().class_names
        with _about(name):
            whole = datasets.load_split(settings[name], "test", classes)
            jobs.check_classes(whole, classes)
        test = whole.first(settings[name].eval.examples or 0)
        for what, value in {
            "eval.eps.linf. Set --config.eval.eps.linf": radius,
            "their number of test images. Set --config.eval.examples": len(test),
            "their images' size or crop. Leave one of them out": _view(settings[name], whole),
            "their test images or classes. Leave one of them out": (test.fingerprint(), classes),
        }.items():
            if (earlier := seen.setdefault(what, (name, value)))[1] != value:
                raise UserError(f"{earlier[0]} and {name} differ in {what}.")
    return whole


def _view(settings: Settings, test: data.Split) -> tuple[object, ...]:
    """Returns what decides the pixels that are attacked. Stored verdicts are named by it, so a default adds nothing."""
    options = settings.data
    size = datasets.attacked_size(settings, test) or options.image_size
    return size, options.test_crop_fraction, *[options.interpolation] * (options.interpolation != "bilinear")


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Keeps other writers out of the output folder, in which only an earlier `transfer`'s files are replaced."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --output a folder.")
    for path in (folder / _TABLE, folder / _PAGE):
        if path.exists() and not (folder / _PROGRESS).is_dir():
            raise UserError(f"{path} exists and was not written by `arobust transfer`. Move it, or write elsewhere.")
    (folder / _PROGRESS).mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _PROGRESS / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is using {folder}. Wait for it, or choose another --output.") from None
    with lock:
        yield


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
