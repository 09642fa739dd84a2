"""Exports for PyTorch."""

import numpy as np
import pytest

import arobust
from arobust.adapters import modules
from arobust.cli import main
from arobust.models import equivalents
from tests.commands.helpers import read
from tests.helpers import relative_error

IMAGES = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)


def untrained(workdir, *flags):
    common = ["train", "--config=quickstart", "--config.train.epochs=0", f"--workdir={workdir}"]
    assert main([*common, *(f"--config.{flag}" for flag in flags)]) == 0
    return f"--workdir={workdir}"


@pytest.mark.slow
def test_the_printed_lines_give_our_logits_and_the_file_loads_back(tmp_path, capsys, caplog, one_device):
    torch, path = pytest.importorskip("torch", reason="needs the `torch` extra"), tmp_path / "it's.pt"
    run = untrained(tmp_path / "run", "model.name=resnet18_cifar", "data.mean=0.1,0.2,0.3", "seed=3")
    assert main(["export", run, f"--output={path}"]) == 0
    capsys.readouterr()
    assert main(["export", run, f"--output={path}"]) == 0
    exec(capsys.readouterr().out, names := {})
    ours = arobust.load_model(tmp_path / "run")
    assert (
        relative_error(names["model"](torch.tensor(IMAGES).permute(0, 3, 1, 2)).detach().numpy(), ours(IMAGES)) < 1e-4
    )
    caplog.clear()
    again = arobust.load_weights(arobust.create_model("resnet18_cifar", num_classes=10, image_size=8), path)
    assert modules.fingerprint(again) == modules.fingerprint(ours) and not caplog.records
    other = untrained(tmp_path / "other", "model.name=resnet18_cifar", f"model.weights={path}")
    assert modules.fingerprint(arobust.load_model(tmp_path / "other")) == modules.fingerprint(ours)
    assert read(tmp_path / "other/run.json")["data_notes"] == []
    torch.save({"a.weight": torch.ones(2)}, path)
    assert main(["export", other, f"--output={path}"]) == 2 and "already exists" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "message"), [("w.pt", "arobust.to_torch"), ("w.onnx", "does not write .onnx")])
def test_what_cannot_be_written_is_refused(name, message, tmp_path, capsys, one_device):
    run = untrained(tmp_path / "run", "model.name=two_block")
    assert main(["export", run, f"--output={tmp_path / name}"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / name).exists()


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("resnet_cifar", 32, {"width": 0.5}),
        ("wrn_cifar", 64, {}),
        ("vgg16", 64, {}),
        ("preactresnet_cifar", 32, {"depth": 50}),
    ],
)
def test_a_variant_that_no_library_has_is_no_equivalent(name, size, options):
    assert equivalents.find(name, 10, size, options) is None
