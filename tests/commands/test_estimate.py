"""`estimate`, and the time left in a progress bar. How near they come to the clock is measured in the benchmarks."""

import dataclasses

import pytest

from arobust.attacks.threats import Linf
from arobust.cli import main
from arobust.evaluation import cost, suites
from arobust.runtime import progress
from arobust.training import cost as training_cost
from tests.commands.helpers import read
from tests.helpers import tiny_flags
from tests.training.helpers import make_plan


def passes(suite):
    """The forward passes of one image that breaks at once, and of one that survives."""
    return cost.seconds_range(suites.find(suite).columns_for([Linf(0.1)], 10), cost.Rates(1, 1, 0), 1, 10)


def test_a_survivors_passes_are_those_of_the_suites_definition():
    assert passes("pgd") == (2, 1 + 21)
    assert passes("autoattack")[1] == pytest.approx(100 + 9 * 100 + 9 * 200 + 5000, rel=0.01)
    assert 50 < passes("fast")[1] < 300


@pytest.mark.parametrize("name", suites.SUITES)
def test_every_suite_has_a_range(name):
    least, most = passes(name)
    assert 1 < least < most


def test_steps_cost_less_while_the_attack_warms_up():
    step, plan = training_cost.StepCost(3, 1, 10, 1), make_plan(warmup_epochs=1)
    assert step.of_training(plan) == 10 + 2 * 2 + 2 * 3
    assert step.of_training(dataclasses.replace(plan, attack=make_plan(warmup_epochs=4).attack)) == 10 + 4 * 1.5


def test_time_left_forgets_compiling():
    assert progress.recent_rate([(0, 1), (20, 2)]) == 0
    assert progress.recent_rate([(0, 1), (20, 2), *((20 + t, 2 + 10 * t) for t in range(1, 6))]) == 10


@pytest.mark.slow
def test_it_totals_a_sweep_finds_a_batch_that_fits_and_writes_no_run(tmp_path, monkeypatch, capsys, one_device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training_cost, "_TIMED_SECONDS", 0)
    shares = [2.5, 0.9]
    monkeypatch.setattr(training_cost, "_share_of_free_memory", lambda step, mesh: shares.pop(0))
    assert (
        main(["estimate", *tiny_flags(), "--seeds=0,1", "--grid=optimizer.learning_rate=1,2", "--output=e.json"]) == 0
    )
    assert "--config.train.accumulation_steps=4" in capsys.readouterr().out
    found, one = read(tmp_path / "e.json"), read(tmp_path / "e.json")["runs"].popitem()[1]
    assert found["train_seconds"] == pytest.approx(4 * one["train_seconds"]) and found["peak_bytes"] > 2**27
    assert 0 < found["eval_seconds"][0] < found["eval_seconds"][1]
    assert [path.name for path in tmp_path.iterdir()] == ["e.json"]
