"""Lowers the programs that a config's run would compile, from shapes alone, so that no data set is needed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from arobust.adapters import jax_classifier, modules
from arobust.adapters.classifier import Memory
from arobust.attacks.pytrees import in_32_bits
from arobust.config.schema import Settings
from arobust.errors import UserError
from arobust.evaluation import suites
from arobust.evaluation.engine import batch_size, driver, slots
from arobust.evaluation.suite_runner import threat_models
from arobust.runtime import devices
from arobust.training import step
from arobust.training.plan import TrainingPlan
from arobust.workflows import job
from benchmarks.compile_for_gpu import cards


class DataSet(NamedTuple):
    """Holds all that the programs need to know of a data set."""

    classes: int
    train_examples: int
    test_examples: int


_DATA_SETS = {
    "cifar10": DataSet(10, 50_000, 10_000),
    "cifar100": DataSet(100, 50_000, 10_000),
    "imagenette": DataSet(10, 9_469, 3_925),
    "imagenet": DataSet(1000, 1_281_167, 50_000),
}
_USABLE_MEMORY = 0.75  # JAX's default share of a GPU


def describe_data(settings: Settings) -> DataSet:
    """Returns the published sizes of the paper's data sets. Any other is loaded."""
    if settings.data.name in _DATA_SETS:
        return _DATA_SETS[settings.data.name]
    test = job.load_split(settings, "test", None)
    train = job.load_split(settings, "train", None) if settings.train.epochs else ()
    return DataSet(len(test.class_names), len(train), len(test))


def training_step(model: nnx.Module, settings: Settings, data: DataSet, mesh: Mesh) -> jax.stages.Lowered:
    size, side = settings.train.batch_size, settings.data.image_size
    steps_per_epoch = -(-(settings.data.train_examples or data.train_examples) // size)
    sections = settings.train, settings.optimizer, settings.attack
    plan = TrainingPlan(settings.seed, steps_per_epoch, *sections, side, data.classes)
    batch = jax.ShapeDtypeStruct((size, side, side, 3), np.uint8), jax.ShapeDtypeStruct((size,), np.int32)
    _ = plan.objective  # Built outside the traces, or the arrays that its constructor makes would be tracers.
    return step.compile_step(model, plan, mesh).lower(jax.eval_shape(lambda: step.first_state(model, plan)), *batch)


def evaluation_rounds(
    model: nnx.Module, settings: Settings, data: DataSet, mesh: Mesh
) -> Iterator[tuple[str, jax.stages.Lowered]]:
    """Yields a title and a program for a round of each kind of attack in the suite, and last for the verdict."""
    suite, side = suites.find(settings.eval.suite), settings.data.image_size
    if suite.randomised:
        raise UserError(f"The rounds of the suite {suite.name!r} cannot be compiled here. Add --only=training.")
    classifier = jax_classifier.in_float32(model)
    shape = (settings.eval.examples or data.test_examples, side, side, 3)
    memory = Memory(int(_USABLE_MEMORY * cards.MEMORY_BYTES), jax_classifier.kept_per_image(classifier, shape[1:]))
    size = batch_size.choose(settings.eval.batch_size, shape, mesh.size, memory)
    images, built_in = jax.ShapeDtypeStruct((size, *shape[1:]), np.float32), modules.is_built_in(model)
    verdict = jax_classifier.verdict_program(mesh, built_in)
    whole, split = devices.replicated(mesh), devices.batched(mesh)
    columns = suite.columns_for(threat_models(settings.eval.radii), data.classes)
    stages = {(jax.tree.structure(stage.attack), stage.goal): stage for column in columns for stage in column.stages}
    for stage in stages.values():
        programs = driver.programs(mesh, stage.goal, settings.eval.search_precision == "highest", built_in)
        attack = in_32_bits(stage.attack)
        blank = _placed(slots.blank(attack, images), split)
        title = f"round of {type(attack).__name__} in {attack.threat.name}, batch {size}"
        yield title, programs.advance.lower(*_placed((classifier, attack), whole), blank)
    yield f"verdict, batch {size}", verdict.lower(_placed(classifier, whole), _placed(images, split))


def _placed(tree: Any, sharding: NamedSharding) -> Any:
    """Returns stand-ins for the arrays of `tree`, as they would lie on the cards."""
    shapes = jax.eval_shape(lambda tree: tree, tree)
    return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), shapes)
