"""No other weights, data or code stand in for those that were asked for."""

import importlib
import shutil
import sys

import jax
import pytest

import arobust
from arobust.cli import main
from arobust.runs import checkpoint_choice, checkpoint_files
from arobust.runs.directory import RunDirectory
from arobust.runtime import code_hashes
from tests.commands.helpers import BEHAVIOUR
from tests.helpers import snapshot, tiny_config

pytestmark = pytest.mark.usefixtures("one_device")

OBJECTIVE = """
import arobust
from stand_in_helper import SIGN

WEIGHT = 1


def scaled(loss):
    return WEIGHT * SIGN * loss


class Mine(arobust.Objective):
    radii = {}

    def loss(self, network, batch, attacked):
        logits = network(attacked)
        return scaled(batch.cross_entropy(logits).mean()), logits
"""


class Stop(Exception):
    pass


def config(**changes):
    # The network starts well and hardly moves, so all epochs tie, and the first is the best.
    level = {"optimizer__learning_rate": 1e-5, "data__validation_examples": 64}
    usual = {"train__method": "vanilla", "train__epochs": 5, "train__checkpoint_every_epochs": 1}
    return tiny_config(model__name="tests.commands.helpers:NearestMean", **level | usual | changes)


def train_until(epoch, config, workdir):
    def stop(record):
        if record["epoch"] >= epoch:
            raise Stop

    with pytest.raises(Stop):
        arobust.train(config, workdir, callback=stop)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
        train_until(4, config(), workdir := tmp_path_factory.mktemp("stopped"))
    return workdir


@pytest.fixture
def unfinished(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "unfinished")


@pytest.mark.parametrize(
    "command",
    [
        "eval --workdir={run}",
        "analyze --workdir={run}",
        "export --workdir={run} --output={run}.safetensors",
        "transfer {run} {other} --output={run}-t",
    ],
)
def test_an_unfinished_run_has_no_final_weights(unfinished, stopped, command, capsys):
    assert main(command.format(run=unfinished, other=stopped).split()) == 2
    assert "unfinished" in capsys.readouterr().err


def test_a_named_step_of_an_unfinished_run_is_given(unfinished):
    with pytest.raises(arobust.UserError, match=f"at step 12 of 15(?s:.*){unfinished}:12"):
        arobust.load_model(unfinished)
    assert arobust.load_model(f"{unfinished}:12")


def test_a_damaged_last_checkpoint_is_refused_until_it_is_trained_again(unfinished):
    whole = arobust.train(config(), unfinished).head.kernel[...]
    shutil.rmtree(unfinished / "checkpoints/15/weights")
    with pytest.raises(arobust.UserError, match=r"is damaged(?s:.*)--checkpoint=12"):
        arobust.load_model(unfinished)
    arobust.train(config(), unfinished)
    assert (arobust.load_model(unfinished).head.kernel[...] == whole).all()


def test_a_lost_log_does_not_lose_the_best_checkpoint(unfinished):
    run = RunDirectory(unfinished)
    assert checkpoint_choice.find_step(run, "best") == 3
    run.metrics.unlink()
    arobust.train(config(), unfinished)
    run.metrics.unlink()
    assert checkpoint_files.saved_steps(run.checkpoints) == [3, 12, 15]
    assert checkpoint_choice.find_step(run, "best") == 3


def test_a_run_does_not_resume_without_its_record_and_its_weights_are_not_lost(unfinished, tmp_path):
    (unfinished / "run.json").write_text("")
    before = snapshot(unfinished)
    with pytest.raises(arobust.UserError, match=r"model\.weights=RUN:STEP"):
        arobust.train(config(), unfinished)
    assert snapshot(unfinished) == before
    rescued = arobust.train(config(train__epochs=0, model__weights=f"{unfinished}:12"), tmp_path / "new")
    stored = checkpoint_files.read(unfinished / "checkpoints", 12, ["weights"])["weights"]
    assert (rescued.head.kernel[...] == stored["head.kernel"]).all()


def test_a_run_does_not_resume_with_an_edited_network(unfinished, monkeypatch):
    monkeypatch.setitem(BEHAVIOUR, "forward", "rounded")
    with pytest.raises(arobust.UserError, match="code of the network has changed"):
        arobust.train(config(), unfinished)


@pytest.fixture
def write_objective(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source=OBJECTIVE, sign=1):
        (tmp_path / "stand_in.py").write_text(source)
        (tmp_path / "stand_in_helper.py").write_text(f"SIGN = {sign}\n")
        for name in ("stand_in", "stand_in_helper"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        importlib.import_module("stand_in")
        return code_hashes.of_code("stand_in:Mine")

    return write


def test_only_an_edit_of_what_the_objective_runs_counts(write_objective):
    first = write_objective()
    harmless = (
        OBJECTIVE.replace("    radii", '    """Docs."""\n\n    # A comment.\n    radii')
        + "\nclass Other: ...\nlogits = 2\nif __name__ == '__main__': WEIGHT = 3\n"
    )
    assert write_objective(f'"""Docs."""\nimport os{harmless}') == first
    edits = [OBJECTIVE.replace(old, new) for old, new in (("= 1", "= 2"), ("* loss", "/ loss"), (".mean()", ".sum()"))]
    assert len({first, *map(write_objective, edits), write_objective(sign=-1)}) == 5


def test_a_run_does_not_resume_under_an_edited_objective(write_objective, tmp_path):
    write_objective()
    train_until(1, own := config(train__method="stand_in:Mine", data__validation_examples=0), tmp_path / "run")
    write_objective(sign=-1)
    with pytest.raises(arobust.UserError, match="code of the objective"):
        arobust.train(own, tmp_path / "run")
