"""A run takes from its weights what they record, and asks for what they do not."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import arobust
from arobust.adapters import modules
from arobust.cli import main
from arobust.config import config_files, parsing, recipes
from arobust.models import pytorch, zoo
from arobust.weights import starting_weights
from arobust.workflows import training
from tests.commands.helpers import read
from tests.helpers import tiny_config
from tests.weights.test_weights import IMAGENETTE

pytestmark = pytest.mark.usefixtures("one_device")

SMALL = {"wrn_cifar": {"depth": 10, "width": 1}, "dm_wrn_cifar": {"depth": 10, "width": 1}}
SMALL["preactresnet_cifar"] = {"depth": 10, "width": 1 / 16}
RAW = "--config.data.mean=0,0,0", "--config.data.std=1,1,1"


def save_as_pytorch(model, path):
    names, weights = zoo.find(model.name).robustbench.names, modules.get_weights(model.network)
    layouts = {4: (3, 2, 0, 1), 2: (1, 0), 1: (0,)}
    tensors = {
        pytorch.state_dict_name(key, names): np.asarray(x).transpose(layouts[x.ndim]) for key, x in weights.items()
    }
    save_file({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, path)


def start(tmp_path, name, *flags, run="run"):
    options = [f"--config.model.options.{key}={value}" for key, value in SMALL[name].items()]
    source = f"--config.model.name={name}", f"--config.model.weights={tmp_path / 'w.safetensors'}", *options
    return main(
        [
            "--config=quickstart",
            "--config.train.epochs=0",
            "--config.eval.norms=",
            *source,
            *flags,
            f"--workdir={tmp_path / run}",
        ]
    )


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("wrn_cifar", {}),
        pytest.param("dm_wrn_cifar", {"activation": "relu"}, marks=pytest.mark.slow),
        pytest.param("preactresnet_cifar", {"shortcut": "raw"}, marks=pytest.mark.slow),
    ],
)
def test_each_usual_choice_is_shown_with_its_accuracy_and_the_right_one_then_runs(tmp_path, capsys, name, option):
    model = arobust.create_model(
        name, num_classes=10, image_size=8, mean=(0,) * 3, std=(1,) * 3, **SMALL[name], **option
    )
    images = np.random.default_rng(0).integers(0, 256, (32, 8, 8, 3), np.uint8)
    model.network.head.bias[...] -= model(images / 255).mean(0)  # so that its answers vary
    save_as_pytorch(model, tmp_path / "w.safetensors")
    labels = np.asarray(model(images / 255)).argmax(-1)
    np.savez(
        tmp_path / "d.npz", x_test=images, y_test=labels, x_train=images, y_train=labels, class_names=list("abcdefghij")
    )
    data = "--config.data.name=custom", f"--config.data.dir={tmp_path / 'd.npz'}"

    assert start(tmp_path, name, *data) == 2 and not (tmp_path / "run").exists()
    [right] = re.findall(r"100\.0%  (.*)", capsys.readouterr().err)
    assert right.split() == [*(f"--config.model.options.{key}={value}" for key, value in option.items()), *RAW]
    assert start(tmp_path, name, *data, *right.split()) == 0
    assert (read(tmp_path / "run/results.json")["accuracy"], read(tmp_path / "run/results.json")["data_notes"]) == (
        {"clean": 1},
        [],
    )


def test_the_recipes_own_normalisation_counts_once_it_is_assigned(tmp_path):
    save_as_pytorch(
        arobust.create_model("wrn_cifar", num_classes=3, image_size=8, **SMALL["wrn_cifar"]), tmp_path / "w"
    )
    config = arobust.get_config("quickstart")
    config.model.update(name="wrn_cifar", options=SMALL["wrn_cifar"], weights=str(tmp_path / "w"))
    with (
        pytest.raises(arobust.UserError, match="usual choices are"),
        training.prepared(recipes.read(config), tmp_path / "run"),
    ):
        pass
    config.data.mean, config.data.std = (0.3,) * 3, (0.4,) * 3
    with training.prepared(recipes.read(config), tmp_path / "run") as job:
        assert job.origin.has_new_head


def test_size_crop_and_interpolation_come_from_timm_unless_they_are_chosen(tmp_path):
    save_file({}, tmp_path / "model.safetensors")
    recorded = {
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
        "input_size": [3, 288, 288],
        "interpolation": "bicubic",
        "crop_pct": 0.95,
    }
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": recorded}))

    def view(flags):
        settings = parsing.choose(config_files.load_settings("imagenet_resnet"), {"model.weights": tmp_path} | flags)
        found = starting_weights.as_recorded(settings).data
        return found.image_size, found.test_crop_fraction, found.interpolation

    assert view({"train.epochs": 0}) == (288, 0.95, "bicubic")
    assert view({"train.epochs": 0, "data.test_crop_fraction": 0.875}) == (288, 0.875, "bicubic")
    assert view({}) == (224, 0.875, "bilinear")


def test_a_cut_head_is_named_wherever_its_figure_stands_and_travels_with_an_export(tmp_path, capsys):
    for name in IMAGENETTE.split():
        (folder := tmp_path / "imagenette2/val" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(folder / "a.JPEG")
    save_as_pytorch(
        arobust.create_model("wrn_cifar", num_classes=1000, image_size=8, **SMALL["wrn_cifar"]),
        tmp_path / "w.safetensors",
    )
    data = "--config.data.name=imagenette", f"--config.data.dir={tmp_path}"
    assert start(tmp_path, "wrn_cifar", *data, *RAW, "--config.data.interpolation=bicubic", run="runs/a") == 0
    (tmp_path / "w.safetensors").unlink()
    assert main(["export", f"--workdir={tmp_path / 'runs/a'}", f"--output={tmp_path / 'w.safetensors'}"]) == 0
    for _ in range(2):  # The second start resumes with what the first took from the weights.
        assert start(tmp_path, "wrn_cifar", *data, run="runs/b") == 0
    assert read(tmp_path / "runs/b/config.json")["data"]["interpolation"] == "bicubic"
    capsys.readouterr()
    assert main(["report", str(tmp_path / "runs")]) == 0
    shown = [path.read_text() for path in tmp_path.glob("runs/**/*") if path.name.startswith(("report.", "results."))]
    assert len(shown) == 10 and all(
        "1,000 ImageNet logits compete" in text for text in [*shown, capsys.readouterr().out]
    )


@pytest.mark.parametrize(("order", "label"), [(None, None), ("numeric", 2), ("alphabetical", 4)])
def test_numbered_class_folders_need_their_order_for_weights_from_outside(tmp_path, capsys, order, label):
    for number in range(12):
        (folder := tmp_path / "data/val" / str(number)).mkdir(parents=True)
        Image.new("RGB", (8, 8), (20 * number, 200, 0)).save(folder / "a.png")
    save_as_pytorch(
        arobust.create_model("wrn_cifar", num_classes=12, image_size=8, **SMALL["wrn_cifar"]),
        tmp_path / "w.safetensors",
    )
    flags = "--config.data.name=custom", f"--config.data.dir={tmp_path / 'data'}", f"--config.data.class_order={order}"
    assert start(tmp_path, "wrn_cifar", *RAW, *flags) == (0 if order else 2)
    assert (
        read(tmp_path / "run/run.json")["class_names"].index("2") == label
        if order
        else "class_order" in capsys.readouterr().err
    )


def test_our_weights_bring_their_options_and_refuse_a_network_with_others(tmp_path):
    config = tiny_config(model__name="metaformer", model__options={"mixer": "pooling", "depth": 1}, train__epochs=0)
    arobust.train(config, tmp_path / "a")
    again = tiny_config(model__name="metaformer", model__weights=tmp_path / "a", train__epochs=0)
    assert dict(arobust.train(again, tmp_path / "b").options)["mixer"] == "pooling"
    with pytest.raises(arobust.UserError, match="trained with mixer=pooling"):
        arobust.load_weights(
            arobust.create_model("metaformer", num_classes=10, image_size=8, depth=1, mixer="identity"), tmp_path / "a"
        )
