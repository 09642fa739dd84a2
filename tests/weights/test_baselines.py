"""RobustBench's entries by name. Their files are our own, on disk or on a loopback server."""

import functools
import http.server
import threading

import numpy as np
import pytest

import arobust
from arobust.cli import main
from arobust.commands import train
from arobust.models import baselines, zoo
from arobust.weights import downloads
from tests.commands.helpers import read
from tests.helpers import relative_error

STATISTICS = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
TINY = baselines.Baseline(
    "cifar10", "Linf", "Tiny", "wrn_cifar", {"depth": 10, "width": 1}, *STATISTICS, 1 / 255, 75.0, 43.21, None, "id"
)


@pytest.fixture(autouse=True)
def served(tmp_path, monkeypatch):
    """The folder that stands in for Google Drive."""
    (folder := tmp_path / "drive").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(downloads, "DRIVE_URL", f"http://127.0.0.1:{server.server_port}/{{}}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder
        server.shutdown()


@pytest.fixture
def tiny(monkeypatch):
    """Returns the PyTorch network behind the entry `TINY`, and a function that saves it."""
    networks = pytest.importorskip("tests.weights.torch_networks", reason="needs the `torch` extra")
    monkeypatch.setattr(baselines, "table", lambda: [TINY])
    network = networks.randomised(lambda: networks.WideResNet(10, 1))
    state = {f"module.{name}": tensor for name, tensor in network.state_dict().items()}
    checkpoint = {"state_dict": state, "state_dict_ema": {name: 0 * tensor for name, tensor in state.items()}}

    def logits(images):
        return networks.logits_and_gradient(network, images, *STATISTICS, np.zeros((len(images), 10), np.float32))[0]

    return logits, functools.partial(networks.torch.save, checkpoint)


def test_every_entry_names_a_network_of_the_zoo(capsys):
    assert main(["list", "baselines"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith(baselines.PREFIX)]
    assert sorted(baselines.find(name, "digits").path for name in listed) == sorted(
        each.path for each in baselines.table()
    )
    assert len(listed) == 128
    for entry in baselines.table():
        assert zoo.resolve_options(entry.model, entry.options) and entry.robust < entry.clean


@pytest.mark.parametrize(
    ("name", "dataset", "clean", "robust"),
    [
        ("Rice2020Overfitting", "cifar10", 85.34, 53.42),
        ("Rice2020Overfitting", "cifar100", 53.83, 18.95),
        ("L2/Rice2020Overfitting", "cifar10", 88.67, 67.68),
        ("Wong2020Fast", "cifar100", 83.34, 43.21),
    ],
)
def test_a_name_means_the_data_sets_entry_and_then_linfs(name, dataset, clean, robust):
    entry = baselines.find(baselines.PREFIX + name, dataset)
    assert (entry.clean, entry.robust) == (clean, robust)


def test_an_entry_brings_its_network_and_radius():
    flags = {"model.weights": "robustbench:Rony2019Decoupling", "train.epochs": "0"}
    settings = train.resolve("cifar10_vit", None, flags)[0]
    assert (settings.model.name, settings.model.options) == ("wrn_cifar", {"depth": 28, "width": 10})
    assert settings.eval.radii["l2"] == 0.5
    for more, message in (
        ({"model.name": "vgg16_cifar"}, "is a wrn_cifar"),
        ({"model.weights": "robustbench:Wong2020"}, "Wong2020Fast"),
    ):
        with pytest.raises(arobust.UserError, match=message):
            train.resolve("cifar10_vit", None, flags | more)


def test_a_file_is_fetched_once_and_a_web_page_is_not_kept(tiny, served):
    (logits, save), images = tiny, np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
    model = arobust.create_model("wrn_cifar", num_classes=10, image_size=8, **TINY.options)
    (served / "id").write_text("<html>Too many users have viewed this file.</html>")
    with pytest.raises(arobust.UserError, match=r"save it as models/cifar10/Linf/Tiny\.pt"):
        arobust.load_weights(model, "robustbench:Tiny")
    save(served / "id")
    arobust.load_weights(model, "robustbench:Tiny")
    (served / "id").unlink()
    assert relative_error(arobust.load_weights(model, "robustbench:Tiny")(images), logits(images)) < 1e-4


@pytest.mark.slow
def test_the_leaderboard_stands_beside_a_run_that_reproduces_it(tiny, tmp_path, capsys, one_device):
    def evaluate(labels, name):
        (folder := tmp_path / name / "cifar-10-batches-bin").mkdir(parents=True)
        rows = np.column_stack([labels.astype(np.uint8), pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1)])
        (folder / "test_batch.bin").write_bytes(rows.tobytes())
        flags = f"model.weights=robustbench:Tiny train.epochs=0 eval.suite=fast eval.norms=linf data.dir={name}".split()
        return main(["--config=cifar10_resnet", *(f"--config.{flag}" for flag in flags), f"--workdir={name}/run"])

    (logits, save), pixels = tiny, np.random.default_rng(0).integers(0, 256, (16, 32, 32, 3), np.uint8)
    (tmp_path / "models/cifar10/Linf").mkdir(parents=True)
    save(tmp_path / "models/cifar10/Linf/Tiny.pt")
    answers = logits(pixels / np.float32(255)).argmax(-1)
    assert evaluate((answers + 1) % 10, "wrong") == 2 and "has published 75.0%" in capsys.readouterr().err
    assert not (tmp_path / "wrong/run/results.json").exists()
    assert evaluate((answers + (np.arange(16) < 4)) % 10, "right") == 0
    assert read(tmp_path / "right/run/results.json")["accuracy"]["clean"] == 0.75
    assert (
        "75.00% clean, and 43.21% under AutoAttack in Linf at 1/255" in (tmp_path / "right/run/report.html").read_text()
    )
    page = arobust.write_report(["right/run"], "joint").read_text()
    assert page.count(">RobustBench 75.00<") == page.count(">RobustBench 43.21<") == 1
