"""Keeps a stored evaluation from being shown once the network or the test images are no longer what it measured.

Nothing is deleted. Such an evaluation moves to evaluations/outdated/, and comes back if it becomes valid again.
"""

import logging

from arobust.errors import DamagedError
from arobust.evaluation.stored.array_test_set import TestSet
from arobust.evaluation.stored.output_fingerprint import Signer
from arobust.runs import checkpoint_files
from arobust.runs.directory import RunDirectory
from arobust.runs.evaluation_folder import EvaluationFolder, Signature
from arobust.runs.records import EvaluationInputs

logger = logging.getLogger(__name__)


def review(
    run: RunDirectory, wanted: EvaluationInputs, step: int, signer: Signer, test: TestSet, data_dir: str
) -> None:
    """Sets aside each of the run's evaluations that is outdated or damaged, before `wanted` is evaluated.

    `signer` holds the network with the weights of `step`, and `test` is the whole test set, read from `data_dir`.
    """

    def why_outdated(folder: EvaluationFolder) -> str | None:
        inputs, signature = _read_and_mend(run, folder), folder.read_signature()
        its_signer: Signer | None = signer
        if inputs.weights_sha256 != wanted.weights_sha256:
            if not folder.is_finished():
                return None
            if (its_step := folder.read_results().step) == step:
                return "the weights of its step have changed"
            its_signer = _signer_of_step(run, its_step, signer)
        if signature and its_signer and its_signer.can_check(inputs.suite) and not its_signer.matches(signature):
            return "the network computes something else now: its code, or something that the code reads, has changed"
        # An evaluation on another data.dir is of another test set, and stays valid.
        is_same_place = signature.data_dir == data_dir if signature else _is_main(run, folder, data_dir)
        is_wanted = folder.path.name == wanted.folder_name
        if (is_same_place or is_wanted) and not is_of_images(inputs, signature, test.first(inputs.examples)):
            return "the test images have changed"
        return None

    for folder in run.evaluations():
        try:
            reason = why_outdated(folder)
        except DamagedError as error:
            reason = str(error).rstrip(".")
        if reason:
            place = run.shown(run.set_aside(folder))
            logger.warning(
                "The evaluation %s no longer holds, since %s. It is kept as %s.", folder.path.name, reason, place
            )
    if not run.evaluation(wanted.folder_name).path.exists():
        _bring_back(run, wanted, signer, test.first(wanted.examples))


def _signer_of_step(run: RunDirectory, step: int, signer: Signer) -> Signer | None:
    """Returns a signer with the weights of another step, or None if that checkpoint is gone or damaged."""
    if step not in checkpoint_files.saved_steps(run.checkpoints):
        return None
    try:
        return signer.with_weights(checkpoint_files.read(run.checkpoints, step, ["weights"])["weights"])
    except DamagedError:
        return None


def is_of_images(inputs: EvaluationInputs, signature: Signature | None, test: TestSet) -> bool:
    """Returns whether a stored evaluation was made on exactly these test images."""
    if inputs.data_sha256 != test.fingerprint():
        return False
    return signature is None or signature.data_sha256 == test.full_fingerprint()


def _read_and_mend(run: RunDirectory, folder: EvaluationFolder) -> EvaluationInputs:
    """Returns what the folder evaluates. Raises DamagedError if a file that it needs cannot be read or restored."""
    if not folder.is_finished():
        folder.check_progress()
        return folder.read_inputs()
    try:
        results = folder.read_results()
    except DamagedError:
        if (copy := run.read_main_results()) is None or copy.evaluation != folder.path.name:
            raise
        folder.write_results(results := copy)
    if results.folder_name != folder.path.name:
        raise DamagedError("its results were edited")
    folder.read_verdicts(results)
    return results


def _is_main(run: RunDirectory, folder: EvaluationFolder, data_dir: str) -> bool:
    main = run.read_main_results()
    return main is not None and main.evaluation == folder.path.name and run.read_settings().data.dir == data_dir


def _bring_back(run: RunDirectory, wanted: EvaluationInputs, signer: Signer, test: TestSet) -> None:
    for folder in run.outdated_evaluations(wanted.folder_name):
        try:
            results, signature = folder.read_results(), folder.read_signature()
            folder.read_verdicts(results)
        except DamagedError:
            continue
        is_same = results.folder_name == wanted.folder_name and is_of_images(results, signature, test)
        if is_same and signature and signer.matches(signature):
            folder.path.rename(run.evaluation(wanted.folder_name).path)
            logger.info("The evaluation %s holds again, and is brought back.", wanted.folder_name)
            return
