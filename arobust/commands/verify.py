"""The `verify` command: derives a run's figures again from its weights, its data and its stored images."""

import contextlib
import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from arobust.adapters import modules
from arobust.analysis import sparsity, stored_analysis
from arobust.config import parsing
from arobust.errors import DamagedError, UserError
from arobust.evaluation import suites
from arobust.evaluation.stored import outdated, verification
from arobust.evaluation.stored.subject import Subject
from arobust.runs import records
from arobust.runs.directory import RunDirectory
from arobust.runs.evaluation_folder import EvaluationFolder
from arobust.weights import networks
from arobust.workflows import job as jobs
from arobust.workflows.job import Job

_MOST_PROBLEMS_SHOWN = 6
_NEVER_CHECKED = (
    "Not checked: the warnings and notes, the counts of passes, the versions and devices, the training log, and that "
    "the weights were trained as config.json says. `arobust eval` writes report.html again from the checked files."
)


class _CannotCheck(Exception):
    """An evaluation can be neither confirmed nor faulted, for the reason given."""


def main(workdir: str, overrides: Mapping[str, str]) -> None:
    run = RunDirectory.open(workdir)
    settings = jobs.with_overrides(run.read_settings(), overrides, allowed=("data.dir", "eval.batch_size"))
    if not (folders := run.evaluations.finished()):
        raise UserError(f"{run} has no finished evaluation to verify. Run `arobust eval` first.")
    model, step = networks.restore(run)
    job = Job(run, settings, model, None, jobs.load_split(settings, "test", run.read_metadata().class_names))
    subject = jobs.subject_of(run, settings, model, step, job.test, randomised=False)
    lines, problems, checked = [], [*_run_problems(job), *_analysis_problems(job)], 0
    for folder in folders:
        name = folder.path.name
        try:
            (found, coverage), checked = _check_evaluation(job, subject, folder), checked + 1
        except _CannotCheck as reason:
            lines.append(f"{name}: not checked, since {reason}.")
            continue
        except DamagedError as error:
            found, coverage = [str(error)], ""
        problems += [f"{name}: {problem}" for problem in found]
        lines += [] if found else [f"{name}: verified. {coverage}"]
    if problems:
        more = [f"... and {len(problems) - _MOST_PROBLEMS_SHOWN} more."] * (len(problems) > _MOST_PROBLEMS_SHOWN)
        headline = "Verification failed. Restore the run's files, or evaluate it afresh."
        raise UserError("\n".join([headline, *problems[:_MOST_PROBLEMS_SHOWN], *more]))
    if not checked:
        raise UserError("\n".join(["No evaluation could be checked, for these reasons:", *lines]))
    if analysis := run.read_analysis():
        is_current = analysis.weights_sha256 == modules.fingerprint(model)
        lines.append(f"{run.analysis.name}: " + ("verified." if is_current else "not checked: it is of other weights."))
    print(*lines, _NEVER_CHECKED, sep="\n")


def _check_evaluation(job: Job, subject: Subject, folder: EvaluationFolder) -> tuple[list[str], str]:
    """Returns the problems of one evaluation, and a description of what was checked. It may raise `_CannotCheck`."""
    results, its_subject = folder.read_results(), subject.as_evaluated_in(folder)
    if its_subject is None and results.step < subject.step:
        raise _CannotCheck(f"it is of step {results.step} and that checkpoint is gone")
    if its_subject is None:
        return [f"its weights, of step {results.step}, are not among the run's checkpoints"], ""
    changes = its_subject.changes_since(folder)
    if "images" in changes and results.data_dir is None:
        raise _CannotCheck("it is of other test images, such as some that were passed to `arobust.evaluate`")
    if "images" in changes and results.data_dir != subject.data_dir:
        flag = f"--config.data.dir={shlex.quote(results.data_dir or '')}"
        raise _CannotCheck(f"it is of other test images, for which pass {flag}")
    if changes:
        return [outdated.REASONS[changes[0]]], ""
    expected = {
        "model": subject.name,
        "dataset": subject.options.name,
        "method": subject.method,
        "step": its_subject.step,
    }
    problems = [
        f"the results' {field} is {getattr(results, field)!r}, and the run's is {value!r}"
        for field, value in expected.items()
        if getattr(results, field) != value
    ]
    settings = parsing.override(job.settings, {"seed": results.seed, "eval.search_precision": results.search_precision})
    options = {"randomised": suites.is_randomised(results.suite), "show_progress": False}
    evaluator = jobs.start_evaluator(its_subject.model, job.test.first(results.examples), settings, **options)
    problems += verification.find_problems(folder, results, evaluator)
    return problems, verification.describe_coverage(results, evaluator)


def _run_problems(job: Job) -> Iterator[str]:
    metadata, train = job.run.read_metadata(), job.settings.train
    if metadata.class_names != list(job.test.class_names):
        yield "the run's class names are not those of the test set"
    if metadata.parameters != modules.count_parameters(job.model):
        yield f"the network has {modules.count_parameters(job.model):,} parameters, not {metadata.parameters:,}"
    if metadata.total_steps != train.epochs * -(-metadata.train_examples // train.batch_size):
        yield "the run's number of steps does not follow from its config and its number of training images"
    store = job.run.evaluations
    if store.main.exists():
        with contextlib.suppress(DamagedError):
            if (main := store.read_main()) and main == store.folder(main.evaluation).read_results():
                return
        yield "the top results.json is not that of any evaluation"


def _analysis_problems(job: Job) -> Iterator[str]:
    stored, name = job.run.read_analysis(), job.run.analysis.name
    if stored is None and job.run.analysis.exists():
        yield f"{name} is damaged; `arobust analyze` rebuilds it"
    if stored is None or stored.weights_sha256 != modules.fingerprint(job.model):
        return
    derived = sparsity.describe(job.model, stored.step)
    if stored.theorem1:
        asked = {"eval.eps.linf": stored.theorem1.eps, "eval.examples": stored.theorem1.examples}
        certificate = stored_analysis.certify(parsing.override(job.settings, asked), job.model)
        derived = records.replace(derived, theorem1=certificate)
    if not _are_close(records.as_json(stored), records.as_json(derived)):
        yield f"{name} does not come out again from the weights; remove it, and run `arobust analyze`"


def _are_close(first: Any, second: Any) -> bool:
    """Compares JSON values, allowing for the rounding in which versions of NumPy and SciPy differ."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_close(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_close, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        # A weight at the edge of a histogram's bin may be counted on either side.
        return math.isclose(first, second, rel_tol=1e-3, abs_tol=1 if isinstance(first, int) else 1e-6)
    return first == second
