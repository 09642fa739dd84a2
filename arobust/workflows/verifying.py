"""Checks a run's evaluations, analysis and records against its weights and data."""

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from arobust.adapters import modules
from arobust.analysis import sparsity, stored_analysis
from arobust.attacks.threats import THREATS, norm_title
from arobust.config import parsing
from arobust.errors import DamagedError, UserError
from arobust.evaluation import suites
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.model_checks import UnfitModelError
from arobust.evaluation.stored import outdated, second_attack, verification
from arobust.evaluation.stored.subject import Subject
from arobust.evaluation.suite_runner import threat_models
from arobust.report.stored_run import StoredEvaluation
from arobust.runs import records
from arobust.runs.evaluation_folder import EvaluationFolder
from arobust.runs.results import Results
from arobust.workflows import job as jobs
from arobust.workflows.job import Job


class Checked(NamedTuple):
    """What came of checking one evaluation. It is verified if it has neither problems nor a doubt."""

    problems: list[str]  # the ways in which its files are wrong
    doubt: str = ""  # why it cannot be called verified, though its files may be honest
    results: Results | None = None  # its results, if they are of the run's weights and test images
    coverage: Mapping[str, str] = {}  # for each column, what was checked


def check_evaluations(job: Job, step: int, *, everything: bool) -> dict[str, Checked]:
    """Checks each finished evaluation, by the name of its folder. The job's network holds the weights of `step`."""
    subject, found = jobs.subject_of(job.run, job.settings, job.model, step, job.test, randomised=False), {}
    for folder in job.run.evaluations.finished():
        try:
            is_own = not folder.read_results().test_set
            found[folder.path.name] = (
                _check(job, subject, folder, everything) if is_own else _check_other(job, step, folder, everything)
            )
        except DamagedError as error:
            found[folder.path.name] = Checked([str(error)])
        except UnfitModelError as error:
            found[folder.path.name] = Checked(
                [], f"its figures are not valid. {str(error).splitlines()[0].rstrip('.')}"
            )
    sound = [each.results for each in found.values() if each.results and not each.problems]
    for name, each in found.items():
        if each.results and not each.problems and not each.doubt:
            refutations = (_refutation(job, each.results, other) for other in sound)
            found[name] = each._replace(doubt=next(filter(None, refutations), ""))
    return found


def _check_other(job: Job, step: int, folder: EvaluationFolder, everything: bool) -> Checked:
    """Checks an evaluation on another data set, which is read from where the results say."""
    results = folder.read_results()
    try:
        place = {"data.name": results.test_set, "data.dir": results.data_dir or ""}
        settings = jobs.with_overrides(job.settings, place, jobs.TEST_SET_KEYS)
        other = jobs.on_test_set(job.run, job.settings, settings, job.model, job.test.class_names)
    except UserError as error:
        return Checked([], f"its test set cannot be read. {str(error).splitlines()[0].rstrip('.')}")
    subject = jobs.subject_of(job.run, other.settings, job.model, step, other.test, False, other.test_set)
    if "images" in subject.changes_since(folder):  # as when a list chose them
        return Checked([], f"it is of other images than {results.test_set} has there now")
    return _check(other, subject, folder, everything)


def _check(job: Job, subject: Subject, folder: EvaluationFolder, everything: bool) -> Checked:
    results, its_subject = folder.read_results(), subject.as_evaluated_in(folder)
    if results.invalid:
        return Checked([], f"its figures are not valid, as {results.invalid}")
    if its_subject is None and results.step < subject.step:
        return Checked([], f"it is of step {results.step} and that checkpoint is gone")
    if its_subject is None:
        return Checked([f"its weights, of step {results.step}, are not among the run's checkpoints"])
    changes = its_subject.changes_since(folder)
    if "images" in changes and results.data_dir is None:
        return Checked([], "it is of other test images, such as some that were passed to `arobust.evaluate`")
    if "images" in changes and results.data_dir != subject.data_dir:
        flag = f"--config.data.dir={shlex.quote(results.data_dir or '')}"
        return Checked([], f"it is of other test images, for which pass {flag}")
    if changes:
        return Checked([outdated.REASONS[changes[0]]])
    expected = {
        "model": subject.name,
        "dataset": subject.options.name,
        "method": subject.method,
        "step": its_subject.step,
    }
    if results.data_dir is not None and not (results.test_examples is None and job.settings.is_from_format_1):
        expected["test_examples"] = len(job.test)
    problems = [
        f"the results' {field} is {getattr(results, field)!r}, and the run's is {value!r}"
        for field, value in expected.items()
        if getattr(results, field) != value
    ]
    settings = parsing.override(job.settings, {"seed": results.seed, "eval.search_precision": results.search_precision})
    its_job, is_random = job._replace(settings=settings, model=its_subject.model), suites.is_randomised(results.suite)
    if unknown := sorted(results.eps.keys() - THREATS.keys()):
        return Checked([], f"this arobust does not have the threat {unknown[0]!r}")
    test, targets = job.test.first(results.examples), folder.read_verdicts(results).targets
    evaluator = jobs.start_evaluator(its_job, test, randomised=is_random, show_progress=False, targets=targets)
    if problems := [*problems, *verification.find_problems(folder, results, evaluator)]:
        return Checked(problems)
    # A PyTorch module's draws depend on the batch, so only a whole repetition meets the same ones.
    everything |= is_random and not evaluator.driver.classifier.has_fixed_batch
    return _attack_again(dataclasses.replace(evaluator, show_progress=True), its_subject, folder, results, everything)


def _attack_again(
    evaluator: Evaluator, subject: Subject, folder: EvaluationFolder, results: Results, everything: bool
) -> Checked:
    try:
        suite = suites.find(results.suite)
        columns = suite.columns_for(threat_models(results.eps), evaluator.classes)
        shape, has_targets = subject.classifier.shape[1:], bool(results.targets_sha256)
        is_same = suite.revision_for(columns, shape, evaluator.classes, has_targets) == results.suite_revision
    except UserError as error:
        return Checked([], f"its attack cannot be repeated. {str(error).splitlines()[0].rstrip('.')}", results)
    if {each.name: evaluator.info(each) for each in columns} != results.columns:
        return Checked([f"the columns are not those of the suite {results.suite}"])
    here = evaluator.driver.classifier.describe_devices(), records.library_versions()
    is_exact = (
        is_same
        and bool(results.computation)
        and evaluator.driver.classifier.is_on_cpu
        and here == (results.devices, results.versions)
    )
    # Two models of CPU may round differently too.
    is_exact = is_exact and folder.read_fingerprint(results).matches(subject.classifier, exactly=True)
    problems, coverage, turned = list[str](), {}, list[str]()
    for column in columns:
        robust, unstored = second_attack.repeat(evaluator, column, folder, results, everything=everything)
        coverage[column.name] = second_attack.describe(results.stored[column.name], robust, unstored, results.examples)
        advice = "" if everything else " (--all repeats the whole evaluation, which may)"
        for sample, text in (
            (robust, f"breaks {robust.otherwise} of {robust.tried} images that the results count as robust"),
            (unstored, f"does not find {unstored.otherwise} of {unstored.tried} unstored images again{advice}"),
        ):
            if sample.otherwise:
                (turned if sample.holds(is_exact=is_exact) else problems).append(f"{column.name} {text}")
    if problems and not is_same:
        return Checked([], f"the suite has changed, and today {problems[0]}. Evaluate it again", results)
    doubt = f"{'; '.join(turned)}. That is no more than other hardware or versions can explain" if turned else ""
    return Checked(problems, doubt, results, coverage)


def _refutation(job: Job, ours: Results, theirs: Results) -> str:
    """Says how `theirs` leaves fewer of the images that both attacked, at no larger radius. Empty if it does not."""
    if ours.weights_sha256 != theirs.weights_sha256 or ours.targets_sha256 != theirs.targets_sha256:
        return ""
    if (ours.test_set or theirs.test_set) and not ours.is_of_same_subject(theirs):
        return ""
    numbered = dataclasses.replace(job.test, images=np.arange(len(job.test)))
    places = [
        np.arange(each.examples) if each.test_set else np.asarray(numbered.first(each.examples).images)
        for each in (ours, theirs)
    ]
    shared, *rows = np.intersect1d(places[0], places[1], return_indices=True)

    def survivors(results: Results, rows: np.ndarray, norm: str) -> int:
        folder = job.run.evaluations.folder(results.evaluation)
        return int(StoredEvaluation(folder, results, folder.read_verdicts(results)).survivors(norm)[rows].sum())

    for norm in (norm for norm, eps in ours.eps.items() if theirs.eps.get(norm, math.inf) <= eps):
        if (fewer := survivors(theirs, rows[1], norm)) < (more := survivors(ours, rows[0], norm)):
            return (
                f"{theirs.evaluation} refutes it: in {norm_title(norm)} it leaves {fewer:,} of the same "
                f"{len(shared):,} images, and not {more:,}"
            )
    return ""


def run_problems(job: Job) -> Iterator[str]:
    metadata, train = job.run.read_metadata(), job.settings.train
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


def check_analysis(job: Job) -> Checked | None:
    """Derives analysis.json again. Returns None if the run has none."""
    stored = job.run.read_analysis()
    if stored is None:
        return Checked(["it is damaged; `arobust analyze` rebuilds it"]) if job.run.analysis.exists() else None
    if stored.weights_sha256 != modules.fingerprint(job.model):
        return Checked([], "it is of other weights")
    derived = sparsity.describe(job.model, stored.step)
    if stored.theorem1:
        asked = {"eval.eps.linf": stored.theorem1.eps, "eval.examples": stored.theorem1.examples}
        certificate = stored_analysis.certify(
            parsing.override(job.settings, asked), job.model, list(job.test.class_names)
        )
        derived = records.replace(derived, theorem1=certificate)
    if _are_close(records.as_json(stored), records.as_json(derived)):
        return Checked([])
    options = job.settings.data
    counted_others = stored.theorem1 and (options.validation_examples or options.extra_fraction)
    if job.settings.is_from_format_1 and (counted_others or len(stored.layers) < len(derived.layers)):
        return Checked([], "an earlier release missed layers or miscounted images in it. Run `arobust analyze`")
    return Checked(["it does not come out again from the weights; remove it, and run `arobust analyze`"])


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
