"""Keeps a stored evaluation from being shown once the network or the test images are no longer what it measured.

Nothing is deleted. Such an evaluation moves to evaluations/outdated/, and comes back if it becomes valid again.
"""

import contextlib
import logging

from arobust.errors import DamagedError
from arobust.evaluation.stored.subject import Subject
from arobust.runs.directory import RunDirectory
from arobust.runs.evaluation_folder import EvaluationFolder
from arobust.runs.evaluation_store import EvaluationStore
from arobust.runs.provenance import Part, Provenance

logger = logging.getLogger(__name__)

REASONS: dict[Part, str] = {
    "weights": "the weights of its step have changed",
    "computation": "the network computes something else now: its code, or something that the code reads, has changed",
    "images": "the test images have changed",
}


def set_aside(run: RunDirectory, subject: Subject) -> None:
    """Sets aside each of the run's evaluations that is outdated or damaged."""
    here = subject.data_dir, subject.test_set
    for folder in run.evaluations.folders():
        try:
            stored = _read_and_mend(run.evaluations, folder)
            # An evaluation of images from elsewhere is of another test set, and stays valid.
            is_here = stored.data_dir is not None and (stored.data_dir, stored.test_set) == here
            reasons = [REASONS[part] for part in subject.changes_since(folder) if part != "images" or is_here]
        except DamagedError as error:
            reasons = [str(error).rstrip(".")]
        if reasons:
            name, kept = folder.path.name, run.shown(run.evaluations.set_aside(folder))
            logger.warning("The evaluation %s no longer holds, since %s. It is kept as %s.", name, reasons[0], kept)


def bring_back(store: EvaluationStore, subject: Subject, wanted: Provenance) -> EvaluationFolder | None:
    """Returns a finished evaluation with this provenance that was set aside and holds again, if there is one."""
    for folder in store.outdated(wanted):
        with contextlib.suppress(DamagedError):
            folder.read_verdicts(results := folder.read_results())
            if (
                results.computation
                and not results.invalid
                and not wanted.differences(results)
                and not subject.changes_since(folder)
            ):
                logger.info("The evaluation %s holds again, and is brought back.", results.evaluation)
                return store.bring_back(folder)
    return None


def _read_and_mend(store: EvaluationStore, folder: EvaluationFolder) -> Provenance:
    """Returns what the folder evaluates. Raises DamagedError if a file that it needs cannot be read or restored."""
    if not folder.is_finished():
        folder.check_progress()
        return folder.read_settings()
    try:
        results = folder.read_results()
    except DamagedError:
        if (copy := store.read_main()) is None or copy.evaluation != folder.path.name:
            raise
        folder.write_results(results := copy)
    if not folder.path.name.startswith(results.folder_name):
        raise DamagedError("its results were edited")
    if results.invalid:
        raise DamagedError(results.invalid)
    folder.read_verdicts(results)
    return results
