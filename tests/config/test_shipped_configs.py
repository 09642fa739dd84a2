"""The shipped configs, run from the command line on a few real images."""

import itertools
import json

import numpy as np
import pytest

import arobust
from arobust.cli import main
from arobust.config import paper
from arobust.runtime import files
from tests.rotation import in_rotation


@pytest.fixture
def run(real_data, tmp_path, one_device, room_to_compile):
    def run(*words, **overrides):
        overrides |= {"data__dir": real_data, "attack__steps": 1, "attack__relative_step_size": 1}
        overrides |= {"train__monitor_every_epochs": 0, "train__checkpoint_every_epochs": 100}
        flags = [f"--config.{key.replace('__', '.')}={value}" for key, value in overrides.items()]
        assert main([*words, *flags, f"--workdir={tmp_path}"]) == 0
        return tmp_path

    return run


@pytest.mark.parametrize(("name", "method"), in_rotation(itertools.product(paper.ARCHITECTURES, ("pgd", "trades")), 1))
def test_every_architecture_lowers_its_loss(run, name, method):
    one_batch = {"data__train_examples": 4, "train__batch_size": 4, "data__augmentation": ""}
    workdir = run(
        "train", f"--config=cifar10_{name}:{method}", train__epochs=8, optimizer__learning_rate=1e-4, **one_batch
    )
    losses = [record["loss"] for record in files.read_json_lines(workdir / "metrics.jsonl")]
    print(name, method, [round(loss, 2) for loss in losses])
    assert sum(losses[-2:]) < sum(losses[:2])


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        pytest.param("imagenette_ceit:autoaugment", 10, marks=pytest.mark.exhaustive),
        pytest.param("cifar100_vit", 100, marks=pytest.mark.exhaustive),
        pytest.param("cifar10_fast", 10, marks=pytest.mark.slow),
    ],
)
def test_other_recipes_run_end_to_end(run, name, classes):
    short = {"data__train_examples": 8, "train__batch_size": 4, "train__epochs": 1}
    workdir = run(f"--config={name}", eval__examples=4, eval__suite="pgd", eval__norms="linf", **short)
    results = json.loads((workdir / "results.json").read_text())
    assert (results["examples"], results["step"]) == (4, 2)
    assert bool(results["data_notes"]) == (name != "cifar10_fast")  # the samples are not the whole data sets
    assert len(json.loads((workdir / "run.json").read_text())["class_names"]) == classes
    assert (workdir / "report.html").exists()


@pytest.mark.parametrize("name", ["rice2020", "wong2020", "wu2020", "rebuffi2021", "wang2023", "croce2022"])
@pytest.mark.parametrize(
    "is_whole", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.exhaustive)]
)
def test_each_baseline_takes_a_few_steps(name, is_whole, real_data, one_device, tmp_path, monkeypatch):
    """Unless `is_whole`, a tiny network stands in for the config's own."""
    monkeypatch.chdir(tmp_path)
    config = arobust.get_config(name)
    if not is_whole:
        config.model.name, config.model.options = "two_block", {}
    if config.model.weights:
        arobust.train({"model.name": config.model.name, "train.epochs": 0, "data.dir": real_data}, config.model.weights)
    if config.data.extra_fraction:
        images, labels = arobust.load_data("cifar10", "train", directory=real_data, examples=20)
        np.savez("extra.npz", image=np.rint(255 * images).astype(np.uint8), label=labels)
        config.data.extra = "extra.npz"
    config.data.train_examples, config.train.batch_size, config.train.epochs = 12, 4, 1
    config.data.validation_examples = min(config.data.validation_examples, 4)
    config.data.dir, config.train.monitor_every_epochs, config.train.log_every_steps = real_data, 0, 1
    config.train.awp_start_epoch, config.attack.steps, seen = 0, min(config.attack.steps, 4), []
    arobust.train(config, "run", callback=seen.append)
    assert [record["step"] for record in seen] == [1, 2, 3]
    assert all(0 < record["gradient_norm"] < np.inf for record in seen)
