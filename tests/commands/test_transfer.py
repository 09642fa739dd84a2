"""The `transfer` command, on linear models of two classes, for which the attack's result has a closed form."""

import csv
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from arobust.attacks.base import Feedback, Trial
from arobust.attacks.projected_gradient import MomentumFgsm
from arobust.attacks.threats import Linf
from arobust.cli import main
from arobust.config import parsing
from arobust.config.schema import Settings
from arobust.evaluation import transfer
from arobust.report import varied_keys
from arobust.report.stored_run import StoredRun
from arobust.runs.provenance import Training

pytestmark = pytest.mark.usefixtures("one_device")

EPS, RNG = 0.03, np.random.default_rng(0)
COMMON, IMAGES = RNG.normal(size=192), RNG.integers(256, size=(100, 8, 8, 3), dtype=np.uint8)
SLOPES = {name: COMMON + 0.8 * RNG.normal(size=192) for name in "ab"}
PIXELS = IMAGES.reshape(100, -1) / 255
LABELS = ((PIXELS - 0.5) @ COMMON > 0).astype(int)
FLAW = {"gradient": 1.0}  # of the network "b". Tests patch it, as a user would edit their file.


class Line(nnx.Module):
    def __init__(self, name):
        self.name, self.slope = name, nnx.Param(jnp.asarray(SLOPES[name], jnp.float32))

    def __call__(self, images):
        frozen = jax.lax.stop_gradient(images)
        images = frozen + (FLAW["gradient"] if self.name == "b" else 1) * (images - frozen)
        return (images.reshape(len(images), -1) - 0.5) @ self.slope[...]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    np.savez(folder / "data.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES, y_test=LABELS)
    flags = {"model.name": "tests.commands.test_transfer:Line", "train.epochs": 0, "eval.eps.linf": EPS}
    flags |= {"data.name": "custom", "data.dir": folder / "data.npz"}
    for name in SLOPES:
        words = [f"--config.{key}={value}" for key, value in (flags | {"model.options.name": name}).items()]
        assert main(["train", "--config=quickstart", *words, f"--workdir={folder / 'runs' / name}"]) == 0
    return folder / "runs"


def matrix(runs, output, *flags):
    assert main(["transfer", str(runs), f"--output={output}", *flags]) == 0
    with (output / "transfer.csv").open(newline="") as file:
        return {(line["source"], line["target"]): float(line["accuracy"]) for line in csv.DictReader(file)}


def closed_form(source, target, eps=EPS):
    attacked = np.clip(PIXELS + eps * np.outer(1 - 2 * LABELS, np.sign(SLOPES[source])), 0, 1)
    return (((attacked - 0.5) @ SLOPES[target] > 0) == LABELS).mean()


def test_momentum_sums_gradients_over_their_mean_magnitude():
    attack, trial = MomentumFgsm(Linf(0.3), 2, 0.1), Trial(jnp.full((1, 2, 1), 0.5), 0, 0, None)
    state = attack.init(trial)
    for gradient in ([3.0, -1.0], [-1.0, -1.0]):
        state = attack.update(state, trial, Feedback(None, None, jnp.array(gradient).reshape(1, 2, 1)))
    np.testing.assert_allclose([state.momentum.ravel(), state.point.ravel()], [[0.5, -1.5], [0.7, 0.3]], rtol=1e-6)


def test_runs_of_a_grid_are_named_as_the_report_names_them(tmp_path):
    def stored(steps, seed):
        settings = parsing.override(Settings(), {"attack.steps": steps, "seed": seed})
        return StoredRun(f"a-pgd-attack.steps={steps}-seed{seed}", Training(settings, None), [], None, [], [])

    runs = [stored(1, 0), stored(1, 1), stored(5, 0)]
    assert varied_keys.run_labels(runs) == ["steps=1, seed 0", "steps=1, seed 1", "steps=5"]


def test_the_matrix_of_two_linear_models_is_its_closed_form(runs, tmp_path, capsys):
    found = matrix(runs, tmp_path)
    assert found == {(source, target): closed_form(source, target) for source in "ab" for target in "ab"}
    assert len(set(found.values())) == 4 and "Warning" not in capsys.readouterr().out
    assert "data:image/svg" in (tmp_path / "transfer.html").read_text()


@pytest.mark.slow
def test_it_resumes_and_repeats_only_what_has_changed(runs, tmp_path, monkeypatch, capsys):
    attacked, attack = [], transfer._attacked

    def stopping_once(name, *arguments):
        attacked.append(name)
        if len(attacked) == 2:
            raise KeyboardInterrupt
        return attack(name, *arguments)

    monkeypatch.setattr(transfer, "_attacked", stopping_once)
    assert main(["transfer", str(runs), f"--output={tmp_path}"]) == 130
    assert matrix(runs, tmp_path) == matrix(runs, tmp_path) and attacked == ["a", "b", "b"]
    assert matrix(runs, tmp_path, "--config.eval.eps.linf=0.01")["a", "b"] == closed_form("a", "b", 0.01)

    monkeypatch.setitem(sys.modules["tests.commands.test_transfer"].FLAW, "gradient", 0.0)
    found, printed = matrix(runs, tmp_path), capsys.readouterr().out
    assert found["b", "b"] == closed_form("b", "b", 0) and found["a", "b"] == closed_form("a", "b")
    assert "under those of a. That is a sign of masked gradients" in printed and "not finite for 100 images" in printed


def test_mistakes_are_told_before_anything_is_written(runs, tmp_path, capsys):
    other = shutil.copytree(runs, tmp_path / "other")
    (other / "b/config.json").write_text((runs / "b/config.json").read_text().replace(f": {EPS}", ": 0.5"))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/transfer.csv").write_text("mine")
    for words, message in (
        ([runs / "a", f"--output={tmp_path / 'new'}"], "two or more runs"),
        ([other, f"--output={tmp_path / 'new'}"], "a and b differ in eval.eps.linf"),
        ([runs, f"--output={tmp_path / 'new'}", "--config.eval.suite=fast"], "eval.suite"),
        ([runs, f"--output={tmp_path / 'mine'}"], "not written by `arobust transfer`"),
    ):
        assert main(["transfer", *map(str, words)]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists() and (tmp_path / "mine/transfer.csv").read_text() == "mine"
