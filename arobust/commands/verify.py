"""The `verify` command: derives a run's figures again from its weights, its data and its stored images."""

from collections.abc import Iterator, Mapping

from arobust.errors import UserError
from arobust.report import captions
from arobust.report.stored_run import StoredRun, read_run
from arobust.runs import checkpoint_files, trust
from arobust.runs.directory import RunDirectory
from arobust.weights import networks
from arobust.workflows import job as jobs
from arobust.workflows import verifying

_MOST_PROBLEMS_SHOWN = 6
_NEVER_CHECKED = (
    "Errors are bounded with 95% confidence; --all leaves none to chance. Not checked: the warnings and notes, curves "
    "beyond their stored images, the verdicts behind corruption scores, the counts of passes, the versions and "
    "devices, the training log, and that the weights were trained as config.json says. `arobust eval` writes "
    "report.html again from these files."
)


def main(workdir: str, all: bool, trust_code: bool, overrides: Mapping[str, str]) -> None:
    run = RunDirectory.open(workdir)
    settings = jobs.with_overrides(own := run.read_settings(), overrides, allowed=("data.dir", "eval.batch_size"))
    if not run.evaluations.finished():
        raise UserError(f"{run} has no finished evaluation to verify. Run `arobust eval` first.")
    if not trust_code:
        trust.check(run, settings, suites=",".join(each.suite for each in run.evaluations.readable_results()))
    model, step = networks.restore(run, None, str(max(checkpoint_files.saved_steps(run.checkpoints), default=0)))
    job = jobs.on_test_set(run, own, settings, model, run.read_metadata().class_names)
    evaluations, analysis = verifying.check_evaluations(job, step, everything=all), verifying.check_analysis(job)
    checked = evaluations | ({run.analysis.name: analysis} if analysis else {})
    problems = [
        *verifying.run_problems(job),
        *(f"{name}: {text}" for name, each in checked.items() for text in each.problems),
    ]
    if problems:
        more = [f"... and {len(problems) - _MOST_PROBLEMS_SHOWN} more."] * (len(problems) > _MOST_PROBLEMS_SHOWN)
        headline = "Verification failed. Restore the run's files, or evaluate it afresh."
        raise UserError("\n".join([headline, *problems[:_MOST_PROBLEMS_SHOWN], *more]))
    # The headline must be among those that were attacked again, though another evaluation may refute it.
    standing = [name for name, each in evaluations.items() if each.coverage or not each.doubt]
    main_results = run.evaluations.read_main()
    if not standing or (main_results and main_results.evaluation not in standing):
        reasons = (f"{name}: {each.doubt}." for name, each in evaluations.items() if name not in standing)
        what = "The top results.json could not" if standing else "No evaluation could"
        raise UserError("\n".join([f"{what} be confirmed, for these reasons:", *reasons]))
    stored = read_run(run, "")
    print(*(line for name, each in checked.items() for line in _lines(stored, name, each)), _NEVER_CHECKED, sep="\n")


def _lines(run: StoredRun, name: str, checked: verifying.Checked) -> Iterator[str]:
    if checked.doubt or (results := checked.results) is None:
        yield f"{name}: not confirmed, since {checked.doubt}." if checked.doubt else f"{name}: verified."
        return
    weights = f" ({checkpoint})" if (checkpoint := run.checkpoint(results)) else ""
    yield f"{name}: verified, on {captions.count_images(results.examples, results.test_examples)}{weights}."
    for line in captions.accuracy_lines(results):
        about = f"{line.title}{f' at {line.radius}' * bool(line.radius)}"
        yield f"  {about}: {line.bound}{line.accuracy:.1%}. {checked.coverage.get(line.column, '')}".rstrip()
    yield from (f"  Warning: {text}" for text in (*results.all_warnings, *results.data_notes))
