"""The manual's examples, run as they stand."""

import base64
import contextlib
import json
import re
import shlex
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import arobust
from arobust import cli
from arobust.cli import main
from arobust.commands import train
from tests.helpers import GRAY, ROOT, ZERO, final_state, linear, tiny_flags

PAGES = ["README.md", "CHANGELOG.md", "benchmarks/README.md"]
PAGES += sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_a_users_own_network_and_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for source in blocks("docs/extending.md", "python"):
        (tmp_path / source.split()[1]).write_text(source)
    for split in ("train", "val"):
        for name, level in (("dark", 30), ("très clair", 220)):
            (folder := tmp_path / "photos" / split / name).mkdir(parents=True)
            for index in range(8):
                Image.fromarray(np.full((20, 24 + index), level, np.uint8)).save(folder / f"{index}.JPG")
    for command in "".join(blocks("docs/extending.md", "sh")).splitlines():
        assert main(command.split()[1:]) == 0
    assert json.loads((tmp_path / "runs/mine/results.json").read_text())["accuracy"]["clean"] == 1
    assert json.loads((tmp_path / "runs/mine/run.json").read_text())["class_names"] == ["dark", "très clair"]
    assert "<td>carlini_wagner, Linf</td>" in (tmp_path / "runs/mine/report.html").read_text()
    assert load_file("mine.safetensors")["head.kernel"].shape == (64, 2)


@pytest.mark.slow
def test_a_users_own_objective_and_optimizer_train_and_are_reported(tmp_path, monkeypatch, capsys, one_device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "alp.py").write_text(source := blocks("docs/training.md", "python")[0])
    assert len(source.splitlines()) < 20
    quick = tiny_flags(model__name="small_cnn", train__checkpoint_every_epochs=1)[1:]
    command, run = [*blocks("docs/training.md", "sh")[0].split()[1:], *quick], tmp_path / "runs/alp"
    assert main(command) == 0
    whole = final_state(run)
    shutil.rmtree(run / "checkpoints/6")
    (tmp_path / "alp.py").write_text(f"{source}# A comment is no edit.")
    assert main(command) == 0
    assert "Resuming from step 3" in capsys.readouterr().err
    np.testing.assert_equal(final_state(run), whole)

    assert "pairing" in (run / "metrics.jsonl").read_text()

    (tmp_path / "signed.py").write_text(blocks("docs/training.md", "python")[1])
    assert main([*shlex.split(blocks("docs/training.md", "sh")[1].replace("\\\n", ""))[1:], *quick]) == 0
    weights = final_state(tmp_path / "runs/frozen")["weights"]
    moved = {name for name, value in weights.items() if (value != whole["weights"][name]).any()}
    assert moved == {f"network.{layer}.{name}" for layer in ("hidden", "head") for name in ("kernel", "bias")}

    (tmp_path / "alp.py").unlink()  # What was trained can be evaluated and reported without its objective.
    monkeypatch.delitem(sys.modules, "alp")
    assert main(["eval", f"--workdir={run}"]) == main(["verify", f"--workdir={run}"]) == 0
    assert "2 epochs of LogitPairing training" in (run / "report.html").read_text()
    assert "LogitPairing" in arobust.write_report([run], tmp_path / "joint").read_text()


@pytest.mark.slow
def test_the_manuals_plot_of_robust_overfitting(tmp_path, monkeypatch, one_device):
    monkeypatch.chdir(tmp_path)
    command = shlex.split(blocks("docs/training.md", "sh")[3].replace("\\\n", ""))[1:]
    assert (
        main([*command, *tiny_flags(train__epochs=8, train__monitor_every_epochs=4, train__monitor_examples=16)[1:]])
        == 0
    )
    page = (tmp_path / "runs/epochs/report.html").read_text()
    [plot] = re.findall(r'base64,([^"]*)" alt="Accuracy by checkpoint"', page)
    assert b"the monitor's PGD-20" in base64.b64decode(plot)


@pytest.mark.slow
def test_the_readmes_evaluation(tmp_path, monkeypatch, one_device):
    monkeypatch.chdir(tmp_path)
    names = {"arobust": arobust, "model": linear, "images": GRAY, "labels": ZERO}
    exec(blocks("README.md", "python")[0], names)
    assert sorted(names["result"].accuracy.values()) == [0, 0, 1, 1]  # it survives 8/255 in Linf, and not 0.5 in L2


@pytest.mark.slow
def test_the_manuals_own_model(one_device):
    # With a quarter of the deviation, the linear model breaks at 0.0125.
    names = {"network": lambda normalised: linear(normalised + 0.5), "images": GRAY, "labels": ZERO}
    exec(blocks("docs/your-model.md", "python")[0], names)
    assert names["adversarial"].shape == GRAY.shape
    assert 0.0125 <= np.abs(names["adversarial"] - GRAY).max() <= 8 / 255 + 1e-6


def test_the_manuals_loop_sends_a_runs_log_to_wandb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/compatibility/format1", "runs/quickstart")
    sent = {}
    wandb = SimpleNamespace(init=contextlib.nullcontext, log=lambda record, step: sent.update({step: record["loss"]}))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    exec(blocks("docs/training.md", "python")[-1], {})
    assert list(sent) == [2, 3, 4, 6] and min(sent.values()) > 0


def test_every_public_name_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    public = {*arobust.__all__, *(f"attacks.{name}" for name in arobust.attacks.__all__)} - {"attacks"} | {
        "__version__"
    }
    assert set(re.findall(r"\| `arobust\.([\w.]+)", manual)) == public


def test_the_manuals_sweeps_resolve(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert [main(shlex.split(command)[1:]) for command in blocks("docs/studies.md", "sh")[0].splitlines()] == [0, 0]
    assert len(capsys.readouterr().out.splitlines()) == 7 * 2 * 3 + 40


@pytest.mark.slow
def test_the_manuals_evaluation(tmp_path, monkeypatch, one_device):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *tiny_flags(train__epochs=0), "--workdir=runs/cifar10_pvtv2"]) == 0
    assert main(shlex.split(blocks("docs/evaluation.md", "sh")[0])[1:]) == 0
    [path] = tmp_path.glob("runs/*/evaluations/*/results.json")
    results = json.loads(path.read_text())
    assert {column["attack"] for column in results["columns"].values()} == {"fast"}
    assert results["accuracy"]["worst_case"] < results["accuracy"]["clean"]


def test_the_manuals_config_is_the_flagships():
    names = {}
    exec(blocks("docs/configuration.md", "python")[0], names)
    assert names["get_config"]() == arobust.get_config("cifar10_pvtv2")


@pytest.mark.parametrize("page", PAGES)
def test_every_command_in_the_manual_is_accepted(page, monkeypatch):
    """As far as its flags and its config: most would take hours."""
    started = []

    def check_config(command, values):
        started.append(values["config"] and train.resolve(values["config"], values["workdir"], values["overrides"]))

    monkeypatch.setattr(cli, "_run", check_config)
    monkeypatch.setattr(cli, "_with_other_hosts", contextlib.nullcontext)
    monkeypatch.chdir(ROOT)
    commands = re.findall(
        r"(?:\barobust|launch\.py) (.*?)(?:(?<!\*)'| &)?$",
        "".join(blocks(page, "sh")).replace("\\\n", ""),
        re.MULTILINE,
    )
    for command in commands:
        assert main(shlex.split(command.replace("mine.py", "quickstart"), comments=True)) == 0, command
    assert len(started) == len(commands)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        text = ((ROOT / page).parent / target if target else ROOT / page).read_text()
        headings = [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in re.findall(r"#+ (.*)", text)]
        assert not anchor or anchor in headings, f"{target}#{anchor}"
