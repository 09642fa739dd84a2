"""The paper's configs, run from the command line on a few real images."""

import json

import pytest

from arobust.cli import main
from arobust.config import paper
from arobust.runtime import files


@pytest.fixture
def run(real_data, tmp_path, one_device, quick_compilation):
    def run(*words, **overrides):
        overrides |= {"data__dir": real_data, "attack__steps": 1, "attack__relative_step_size": 1}
        overrides |= {"train__monitor_every_epochs": 0, "train__checkpoint_every_epochs": 100}
        flags = [f"--config.{key.replace('__', '.')}={value}" for key, value in overrides.items()]
        assert main([*words, *flags, f"--workdir={tmp_path}"]) == 0
        return tmp_path

    return run


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["pgd", "trades"])
@pytest.mark.parametrize("name", [f"cifar10_{name}" for name in paper.ARCHITECTURES])
def test_every_architecture_lowers_its_loss(run, name, method):
    one_batch = {"data__train_examples": 4, "train__batch_size": 4, "data__augmentation": ""}
    workdir = run("train", f"--config={name}:{method}", train__epochs=8, optimizer__learning_rate=1e-4, **one_batch)
    losses = [record["loss"] for record in files.read_json_lines(workdir / "metrics.jsonl")]
    print(name, method, [round(loss, 2) for loss in losses])
    assert sum(losses[-2:]) < sum(losses[:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "classes"), [("imagenette_ceit:autoaugment", 10), ("cifar100_vit", 100), ("cifar10_fast", 10)]
)
def test_other_recipes_run_end_to_end(run, name, classes):
    short = {"data__train_examples": 8, "train__batch_size": 4, "train__epochs": 1}
    workdir = run(f"--config={name}", eval__examples=4, eval__suite="pgd", eval__norms="linf", **short)
    results = json.loads((workdir / "results.json").read_text())
    assert (results["examples"], results["step"]) == (4, 2)
    assert bool(results["data_notes"]) == (name != "cifar10_fast")  # the samples are not the whole data sets
    assert len(json.loads((workdir / "run.json").read_text())["class_names"]) == classes
    assert (workdir / "report.html").exists()
