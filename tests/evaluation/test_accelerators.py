"""How an evaluation uses a GPU or TPU, as far as that can be told without one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import arobust
from arobust.adapters import jax_classifier, modules
from arobust.adapters.classifier import Memory
from arobust.attacks import fab
from arobust.attacks.apgd import apgd
from arobust.attacks.fab import Fab
from arobust.attacks.projected_gradient import Pgd
from arobust.attacks.threats import L1, L2, Linf
from arobust.config import parsing
from arobust.data import Split
from arobust.evaluation.engine import batch_size, driver, rows, slots
from arobust.evaluation.engine.stages import Column, Stage
from arobust.evaluation.evaluator import Evaluator
from arobust.runtime import devices
from arobust.workflows import job
from tests.helpers import TinyNet, random_linear, tiny_config


def lowered_round(attack, searches_at_highest=False):
    (model, images, _, _), mesh = random_linear(examples=8), devices.data_mesh(jax.devices()[:1])
    advance = driver.programs(mesh, "first_success", searches_at_highest, False).advance
    verdict = jax_classifier.verdict_program(mesh, False).trace(Partial(model), images)
    traced = verdict, advance.trace(Partial(model), attack, slots.blank(attack, images))
    return [each.lower(lowering_platforms=("cuda",)).as_text() for each in traced]


@pytest.mark.parametrize("searches_at_highest", [False, True])
def test_a_verdict_is_at_full_precision_and_the_search_only_on_request(searches_at_highest):
    verdict, search = lowered_round(Pgd(Linf(0.1), 5, 0.1), searches_at_highest)
    assert (verdict.count("dot_general"), search.count("dot_general")) == (1, 2)
    assert (verdict.count("HIGHEST, HIGHEST"), search.count("HIGHEST, HIGHEST")) == (1, 2 * searches_at_highest)


def test_the_key_chooses_the_searchs_precision():
    split = Split(np.zeros((8, 8, 8, 3), np.uint8), np.zeros(8, np.int32), ("a",))
    for value, expected in (("default", False), ("highest", True)):
        settings = parsing.to_settings(tiny_config(eval__search_precision=value))
        assert (
            job.start_evaluator(
                job.Job(None, settings, TinyNet(), None, split), split
            ).driver.classifier.searches_at_highest
            == expected
        )


@pytest.mark.parametrize("attack", [Fab(Linf(0.1), 5), Fab(L1(1.0), 5), apgd(L1(1.0), 5)], ids=["linf", "l1", "apgd"])
def test_a_round_has_no_loop_for_the_host_to_wait_on(attack):
    assert "stablehlo.while" not in lowered_round(attack)[1]


@pytest.mark.parametrize("threat", [Linf(0.1), L2(1.0)])
def test_a_fixed_number_of_newtons_steps_reaches_the_plane(threat, monkeypatch):
    rng = np.random.default_rng(0)
    point, normal = np.float32([rng.random((64, 64, 3)), rng.standard_cauchy((64, 64, 3))])
    reach = (np.abs(normal) * np.where(normal < 0, 1 - point, point)).sum()
    heights = reach * np.float32([1e-4, 0.1, 0.9, 0.999, 2])
    steps = jax.vmap(lambda height: fab.step_to_plane(threat, point, normal, height))
    expected = steps(heights)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, cpu, default: default(*arguments))
    np.testing.assert_allclose(jax.jit(steps)(heights), expected, rtol=1e-3, atol=1e-3)


def imprecise(images):
    """Class 1 wins above a mean brightness of 0.5. At less than full precision, it seems to win above 0.47."""
    error = 0.03 * (jax.config.jax_default_matmul_precision != "highest")
    return images.mean((1, 2, 3)) - 0.5 + error


@pytest.mark.parametrize("size", [4, 16])
def test_a_success_that_is_not_confirmed_does_not_count_and_its_trial_goes_on(size):
    levels = np.linspace(0.3, 0.49, 20, dtype=np.float32) + np.float32(0.003)
    images, threat = np.ones((20, 4, 4, 3), np.float32) * levels[:, None, None, None], Linf(0.1)
    evaluator = Evaluator.start(imprecise, images, np.zeros(20, int), batch_size=size, seed=0)
    progress = evaluator.attack(Column("mine", threat, (Stage("pgd", Pgd(threat, 50, 0.004)),)))
    np.testing.assert_array_equal(progress.unbroken, levels < 0.4)
    # Each trial stopped at its first step beyond the true boundary, so none was lost while it waited to be judged.
    found = progress.store.read().mean((1, 2, 3))
    assert len(found) == 10 and (found > 0.5).all() and (found[np.array(progress.store.examples) < 17] < 0.5041).all()


def test_rows_travel_to_and_from_their_places():
    rng, mesh = np.random.default_rng(0), devices.data_mesh()
    expected = rng.random((48, 2), np.float32)
    batch = devices.put(expected.copy(), devices.batched(mesh))
    for count in (0, 1, 7, 30, 48):
        chosen = np.sort(rng.choice(48, count, replace=False))
        expected[chosen] = rng.random((count, 2))
        batch = rows.write(batch, chosen, lambda some: expected[some])
        np.testing.assert_array_equal(batch, expected)
        np.testing.assert_array_equal(rows.read(batch, chosen), expected[chosen])


def test_what_an_image_keeps_for_the_backward_pass():
    weights = jnp.ones((48, 1000))
    classifier = modules.as_classifier(lambda images: jnp.exp(images.reshape(len(images), -1) @ weights))
    assert jax_classifier.kept_per_image(classifier, (4, 4, 3)) == 4 * 1000


@pytest.mark.parametrize(
    ("side", "gigabytes", "megabytes", "expected"),
    [(224, 60, 100, 128), (224, 6, 100, 16), (32, 60, 5, 512), (224, 1, 900, 1)],
)
def test_the_batch_fills_a_share_of_the_devices_memory(side, gigabytes, megabytes, expected):
    memory = Memory(gigabytes * 10**9, megabytes * 10**6)
    assert batch_size.choose(None, (10_000, side, side, 3), 4, memory) == 4 * expected
    assert batch_size.choose(None, (10, side, side, 3), 4, memory) == min(12, 4 * expected)


def test_an_evaluation_on_an_accelerator_measures_its_model(monkeypatch):
    monkeypatch.setattr(devices, "is_cpu", lambda mesh: False)
    monkeypatch.setattr(devices, "least_memory", lambda mesh: 200_000)
    model, images, labels, _ = random_linear(examples=64)
    evaluator = Evaluator.start(model, images, labels, batch_size=None, seed=0)
    assert evaluator.driver.batch_size == 8 * evaluator.driver.mesh.size  # 9 slots of 16 images fit in a third
    assert arobust.evaluate(model, images, labels, eps={"linf": 0.5}, suite="pgd").accuracy["worst_case"] == 0


@pytest.mark.parametrize(
    ("trials", "rounds", "compiled", "expected"),
    [
        (500, 101, (), 64),
        (9, 101, (64,), 8),
        (9, 5, (64,), 64),
        (9, 5, (), 8),
        (60, 101, (8, 64), 64),
        (70, 5000, (), 36),
    ],
)
def test_a_cpu_takes_fewer_slots_where_that_repays_compiling(trials, rounds, compiled, expected):
    assert batch_size.slots_on_cpu(trials, rounds, 32 * 32, 64, 2, compiled) == expected
