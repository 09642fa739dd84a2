"""The parts under `evaluate`: columns, the driver's programs, the ledger and the log."""

import logging

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from arobust import UserError
from arobust.attacks.projected_gradient import Pgd
from arobust.attacks.threats import Linf
from arobust.evaluation.engine import driver, slots
from arobust.evaluation.engine.ledger import Storage
from arobust.evaluation.engine.stages import Column, Stage
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.suite_runner import run_columns
from arobust.runtime import devices, files
from tests.helpers import GRAY, ZERO, Linear, W, random_linear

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


def test_the_driver_multiplies_at_full_precision_without_being_asked():
    model, images, labels, _ = random_linear(examples=8)
    programs, key, yes = driver.programs(devices.data_mesh()), jax.random.PRNGKey(0), np.ones(8, bool)
    blank = slots.blank(PGD.attack, key, slots.Orders(yes, yes, images, *[labels.astype(np.int32)] * 4))
    assert jax.config.jax_default_matmul_precision is None
    lowered = programs.predict.lower(Partial(model), images), programs.advance.lower(Partial(model), PGD.attack, blank)
    for program, count in zip(lowered, (1, 2), strict=True):
        products = [line for line in program.as_text().splitlines() if "dot_general" in line]
        assert len(products) == count and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_each_stage_that_ran_logs_a_line_unless_progress_is_hidden(caplog):
    caplog.set_level(logging.INFO, "arobust")
    start(show_progress=False).attack(COLUMN)
    assert caplog.messages == []
    start().attack(COLUMN)
    assert caplog.messages == [
        "mine_linf: idle broke 0 of the images; accuracy so far 100.0%",
        "mine_linf: pgd broke 2 of the images; accuracy so far 50.0%",
    ]


def test_a_ledger_with_the_first_releases_keys_resumes(tmp_path):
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
    files.write_arrays(tmp_path / "ledger.npz", saved)
    ledger = start().attack(Column("mine", THREAT, (PGD,)), Storage(tmp_path / "ledger.npz", None, 0))
    assert ledger.unbroken.tolist() == [False, True, True, False] and ledger.passes.min() > 1000
    assert set(saved) <= set(files.read_arrays(tmp_path / "ledger.npz"))
