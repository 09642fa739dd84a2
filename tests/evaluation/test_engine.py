"""The parts under `evaluate`: columns, the driver's programs, the progress and the log."""

import logging

import numpy as np
import pytest

from arobust import UserError
from arobust.attacks.projected_gradient import Pgd
from arobust.attacks.threats import Linf
from arobust.evaluation.engine.progress import Storage
from arobust.evaluation.engine.stages import Column, Stage
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suite_runner import run_columns
from arobust.runtime import files
from tests.helpers import GRAY, ZERO, Linear, W

pytestmark = pytest.mark.usefixtures("one_device")

THREAT = Linf(0.04)
IDLE, PGD = Stage("idle", Pgd(THREAT, 0, 0.0)), Stage("pgd", Pgd(THREAT, 20, 0.01))
COLUMN = Column("mine", THREAT, (IDLE, PGD))
# These break at Linf radii of 0.05, 0.05, 0.039 and 0.039.
IMAGES = GRAY + np.float32([0, 0, 0.011, 0.011])[:, None, None, None] * (W > 0)


def start(**options):
    return Evaluator.start(Linear(), IMAGES, ZERO.repeat(4), batch_size=None, seed=0, **options)


def test_repeated_stage_and_column_names_are_refused():
    with pytest.raises(UserError, match="Two stages of the column mine_linf are named 'pgd'"):
        Column("mine", THREAT, (PGD, IDLE, PGD))
    with pytest.raises(UserError, match="Two columns are named 'mine_linf'"):
        run_columns(start(), [COLUMN, Column("mine", Linf(0.1), (PGD,))])


def test_each_stage_that_ran_logs_a_line_unless_progress_is_hidden(caplog):
    caplog.set_level(logging.INFO, "arobust")
    start(show_progress=False).attack(COLUMN)
    assert caplog.messages == []
    start().attack(COLUMN)
    assert caplog.messages == [
        "mine_linf: idle: broke 0 of the images; accuracy so far 100.0%",
        "mine_linf: pgd: broke 2 of the images; accuracy so far 50.0%",
    ]


def test_progress_with_the_first_releases_keys_resumes(tmp_path):
    """In it, example 0 is broken and example 2's trial has ended in vain. A fresh run would find the opposite."""
    no, ended = np.zeros(4, bool), np.float32([[1, np.nan, -1, np.nan]])
    saved = {
        "standing": np.array([False, True, True, True]),
        "passes": np.array([1000, 1000]),
        "stages": np.array(["pgd"]),
        "stored": np.zeros(0, np.int64),
        "pgd.targets": np.zeros((1, 4), np.int32),
        "pgd.best_loss": ended,
        "pgd.best_margin": ended,
        "pgd.broken": np.array([True, False, False, False]),
        **dict.fromkeys(("zero_gradient", "nonfinite_gradient", "nonfinite_logits"), no),
    }
    files.write_arrays(tmp_path / "progress.npz", saved)
    progress = start().attack(Column("mine", THREAT, (PGD,)), Storage(tmp_path / "progress.npz", None, 0))
    assert progress.unbroken.tolist() == [False, True, True, False] and progress.passes.min() > 1000
