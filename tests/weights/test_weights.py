import json

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import arobust
from arobust.adapters import modules
from arobust.cli import main
from arobust.config import parsing
from arobust.models import pytorch, resnet
from arobust.weights import loading
from tests.helpers import tiny_config

IMAGENETTE = "n01440764 n02102040 n02979186 n03000684 n03028079 n03394916 n03417042 n03425413 n03445777 n03888257"


def start_from(model, source, class_names, *, epochs):
    return loading.start_from(
        model, parsing.to_settings({"model.weights": source, "train.epochs": epochs}), class_names
    )


def small_cnn(classes=10):
    return arobust.create_model("small_cnn", num_classes=classes, image_size=8, seed=9)


def resnet18(classes=10):
    return arobust.create_model("resnet18", num_classes=classes, image_size=32)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A run, with its export beside it."""
    run = tmp_path_factory.mktemp("export") / "run"
    arobust.train(tiny_config(model__name="small_cnn", train__epochs=0), run)
    assert main(["export", f"--workdir={run}", f"--output={run}.safetensors"]) == 0
    return run, run.with_suffix(".safetensors")


@pytest.fixture(scope="module")
def torch_tensors():
    """A 1000-class ResNet-18 in torchvision's names and layouts. Each row of the head holds its class index."""
    tensors = {"bn1.num_batches_tracked": np.array(5)}
    for path, value in modules.get_weights(resnet18(1000).network).items():
        shape = np.transpose(value, (3, 2, 0, 1) if value.ndim == 4 else None).shape
        tensors[pytorch.state_dict_name(path, resnet.PYTORCH_NAMES)] = np.full(shape, 0.5, np.float16)
    return tensors | {"fc.weight": np.arange(1000, dtype=np.float32).repeat(512).reshape(1000, 512)}


@pytest.fixture
def torch_file(torch_tensors, tmp_path):
    save_file(torch_tensors, tmp_path / "model.safetensors")
    return str(tmp_path / "model.safetensors")


def test_an_export_and_its_run_give_the_same_network(exported):
    expected = modules.fingerprint(arobust.load_model(exported[0]))
    assert modules.fingerprint(small_cnn()) != expected
    for source in exported:
        assert modules.fingerprint(arobust.load_weights(small_cnn(), source)) == expected
    assert load_file(exported[1])["std"] == pytest.approx([0.4] * 3)


def test_weights_are_evaluated_without_training(exported, tmp_path):
    config = tiny_config(seed=5, model__name="small_cnn", model__weights=exported[1], train__epochs=0)
    assert modules.fingerprint(arobust.train(config, tmp_path)) == modules.fingerprint(arobust.load_model(exported[0]))


def test_export_overwrites_nothing(exported, tmp_path, capsys):
    (tmp_path / "w.safetensors").write_text("mine")
    assert main(["export", f"--workdir={exported[0]}", f"--output={tmp_path / 'w.safetensors'}"]) == 2
    assert (tmp_path / "w.safetensors").read_text() == "mine"


def test_other_class_names_get_a_new_head_or_are_refused(exported):
    model, trained = small_cnn(), arobust.load_model(exported[0])
    fresh_head = np.array(model.network.head.kernel[...])
    with pytest.raises(arobust.UserError, match="class names differ"):
        start_from(model, exported[1], list("abcdefghij"), epochs=0)
    start_from(model, exported[1], list("abcdefghij"), epochs=1)
    np.testing.assert_array_equal(model.network.head.kernel[...], fresh_head)
    np.testing.assert_array_equal(model.network.hidden.kernel[...], trained.network.hidden.kernel[...])


def test_pytorch_weights_are_fine_tuned_under_a_new_head(torch_file):
    model = resnet18(3)
    start_from(model, torch_file, list("abc"), epochs=1)
    assert (model.network.stem.conv.kernel[...] == 0.5).all()
    assert abs(model.network.head.kernel[...]).max() < 0.1


def test_an_imagenet_head_is_cut_down_to_evaluate_on_imagenette(torch_file):
    model = resnet18()
    start_from(model, torch_file, IMAGENETTE.split(), epochs=0)
    assert model.network.head.kernel[0].tolist() == [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer2.0.conv1.weight": None}, r"lacks layer2\.0\.conv1\.weight"),
        ({"layer9.weight": np.ones(3)}, r"no place for layer9\.weight"),
        ({"bn1.bias": np.ones(3)}, r"bn1\.bias has shape \(3,\) where the network needs \(64,\)"),
        ({"bn1.bias": np.full(64, np.nan)}, r"NaNs in bn1\.bias"),
    ],
)
def test_a_mismatch_names_the_tensor(torch_tensors, tmp_path, change, message):
    save_file({k: v for k, v in (torch_tensors | change).items() if v is not None}, tmp_path / "w.safetensors")
    with pytest.raises(arobust.UserError, match=message):
        arobust.load_weights(resnet18(1000), tmp_path / "w.safetensors")


def test_bfloat16_weights_saved_from_data_parallel_load(torch_tensors, tmp_path):
    save_file({f"module.{k}": v.astype(jnp.bfloat16) for k, v in torch_tensors.items()}, tmp_path / "w.safetensors")
    kernel = arobust.load_weights(resnet18(1000), tmp_path / "w.safetensors").network.stem.conv.kernel[...]
    assert kernel.dtype == np.float32 and (kernel == 0.5).all()


def test_a_hub_name_brings_its_normalisation(torch_file, tmp_path, monkeypatch):
    def download(name, file, local_files_only, revision="v1"):
        if (name, revision) != ("timm/known", "v1"):
            raise OSError("404")
        (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}))
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert arobust.load_weights(resnet18(1000), "timm/known").std[...].tolist() == [0.25] * 3
    arobust.load_weights(resnet18(1000), "timm/known@v1")
    arobust.load_weights(resnet18(1000), "hf://timm/known@v1/model.safetensors")
    for name in ("timm/unknown", "timm/known@v2", "hf://timm/unknown/a/b.pt"):
        with pytest.raises(arobust.UserError, match="could not be downloaded from Hugging Face"):
            arobust.load_weights(small_cnn(), name)


def test_another_architecture_of_timm_is_refused_though_its_tensors_fit(torch_file, tmp_path):
    def describe(architecture):
        config = {"architecture": architecture, "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
        (tmp_path / "config.json").write_text(json.dumps(config))

    describe("resnet18")
    assert arobust.load_weights(resnet18(1000), torch_file).std[...].tolist() == [0.25] * 3
    describe("resnetblur18")
    with pytest.raises(arobust.UserError, match="'resnetblur18', which resnet18 does not compute"):
        arobust.load_weights(resnet18(1000), torch_file)
    with pytest.raises(arobust.UserError, match="resnetblur18"):
        start_from(resnet18(), torch_file, IMAGENETTE.split(), epochs=0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("w.pth", "no weights"),
        ("cut.safetensors", "not a whole"),
        ("none", "no weights"),
        ("model.safetensors", "no PyTorch equivalent"),
    ],
)
def test_unusable_files_are_explained(torch_file, tmp_path, name, message):
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:100_000])
    with pytest.raises(arobust.UserError, match=message):
        arobust.load_weights(small_cnn(), tmp_path / name)
