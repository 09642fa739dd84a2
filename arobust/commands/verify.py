"""The `verify` command: derives a run's figures again from its weights, its data and its stored images."""

import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from arobust.adapters import modules
from arobust.analysis import sparsity, stored_analysis
from arobust.config import parsing
from arobust.errors import DamagedError, UserError
from arobust.evaluation.stored import outdated, run_evaluation, verification
from arobust.evaluation.stored.output_fingerprint import Signer
from arobust.runs import checkpoint_files, records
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


def main(workdir: str, overrides: Mapping[str, str]) -> None:
    run = RunDirectory.open(workdir)
    settings = jobs.with_overrides(run.read_settings(), overrides, allowed=("data.dir", "eval.batch_size"))
    if not (folders := [folder for folder in run.evaluations() if folder.is_finished()]):
        raise UserError(f"{run} has no finished evaluation to verify. Run `arobust eval` first.")
    model, step = networks.restore(run)
    job = Job(run, settings, model, None, jobs.load_split(settings, "test", run.read_metadata().class_names))
    lines, problems, checked = [], [*_run_problems(job, folders), *_analysis_problems(job)], 0
    for folder in folders:
        name = folder.path.name
        try:
            its_job, its_step = _at_step(job, step, folder.read_results().step)
            if reason := _reason_to_skip(its_job, folder, its_step):
                lines.append(f"{name}: not checked, since {reason}.")
                continue
            (found, coverage), checked = _check_evaluation(its_job, folder, its_step), checked + 1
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


def _at_step(job: Job, step: int, wanted: int) -> tuple[Job, int]:
    """Returns (job, step), with the weights of the earlier step `wanted` if its checkpoint exists, else unchanged."""
    if wanted >= step or wanted not in checkpoint_files.saved_steps(job.run.checkpoints):
        return job, step
    return job._replace(model=networks.restore(job.run, checkpoint=str(wanted))[0]), wanted


def _reason_to_skip(job: Job, folder: EvaluationFolder, step: int) -> str | None:
    results = folder.read_results()
    if results.step < step and results.weights_sha256 != modules.fingerprint(job.model):
        return f"it is of step {results.step} and that checkpoint is gone"
    signature, test = folder.read_signature(), job.test.first(results.examples)
    if signature and signature.data_dir != job.settings.data.dir and signature.data_sha256 != test.full_fingerprint():
        if signature.data_dir.startswith(run_evaluation.IN_MEMORY):
            return "it is of other test images, which were passed to `arobust.evaluate`"
        return f"it is of other test images, for which pass --config.data.dir={shlex.quote(signature.data_dir)}"
    return None


def _check_evaluation(job: Job, folder: EvaluationFolder, step: int) -> tuple[list[str], str]:
    """Returns the problems of one evaluation, and a description of what was checked."""
    results, settings = folder.read_results(), job.settings
    test, signature = job.test.first(results.examples), folder.read_signature()
    if results.weights_sha256 != modules.fingerprint(job.model) or not outdated.is_of_images(results, signature, test):
        return ["the weights or the test images are not those that were evaluated"], ""
    if signature and not Signer(job.model).matches(signature):
        return ["the network no longer computes what it did when it was evaluated"], ""
    expected = {
        "model": settings.model.name,
        "dataset": settings.data.name,
        "method": records.training_method(settings.train),
        "step": step,
        "examples": len(test),
    }
    problems = [
        f"the results' {field} is {getattr(results, field)!r}, and the run's is {value!r}"
        for field, value in expected.items()
        if getattr(results, field) != value
    ]
    seeded, randomised = parsing.override(settings, {"seed": results.seed}), results.suite == "rand"
    evaluator = run_evaluation.start_evaluator(job.model, test, seeded, randomised=randomised, show_progress=False)
    problems += verification.find_problems(folder, results, evaluator)
    return problems, verification.describe_coverage(results, evaluator)


def _run_problems(job: Job, folders: list[EvaluationFolder]) -> Iterator[str]:
    metadata, train = job.run.read_metadata(), job.settings.train
    if metadata.class_names != list(job.test.class_names):
        yield "the run's class names are not those of the test set"
    if metadata.parameters != modules.count_parameters(job.model):
        yield f"the network has {modules.count_parameters(job.model):,} parameters, not {metadata.parameters:,}"
    if metadata.total_steps != train.epochs * -(-metadata.train_examples // train.batch_size):
        yield "the run's number of steps does not follow from its config and its number of training images"
    if job.run.has_main_results():
        main = job.run.read_main_results()
        if main is None or main != _results_or_none(job.run.evaluation(main.evaluation)):
            yield "the top results.json is not that of any evaluation"


def _results_or_none(folder: EvaluationFolder) -> records.Results | None:
    try:
        return folder.read_results()
    except DamagedError:
        return None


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
