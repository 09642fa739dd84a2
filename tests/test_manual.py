"""The manual's examples, run as they stand."""

import json
import re
import shlex
import sys

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

import arobust
from arobust.cli import main
from tests.helpers import GRAY, ROOT, ZERO, linear


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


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
    for command in blocks("docs/extending.md", "sh")[0].splitlines():
        assert main(command.split()[1:]) == 0
    assert json.loads((tmp_path / "runs/mine/results.json").read_text())["accuracy"]["clean"] == 1
    assert json.loads((tmp_path / "runs/mine/run.json").read_text())["class_names"] == ["dark", "très clair"]
    assert load_file("mine.safetensors")["head.kernel"].shape == (64, 2)


def test_the_readmes_evaluation():
    names = {"arobust": arobust, "model": linear, "images": GRAY, "labels": ZERO}
    exec(blocks("README.md", "python")[0], names)
    assert sorted(names["result"].accuracy.values()) == [0, 0, 1, 1]  # it survives 8/255 in Linf, and not 0.5 in L2


def test_every_public_name_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    public = {*arobust.__all__, *(f"attacks.{name}" for name in arobust.attacks.__all__)} - {"attacks"}
    assert set(re.findall(r"\| `arobust\.([\w.]+)", manual)) == public


def test_the_manuals_sweeps_resolve(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert [main(shlex.split(command)[1:]) for command in blocks("docs/studies.md", "sh")[0].splitlines()] == [0, 0]
    assert len(capsys.readouterr().out.splitlines()) == 7 * 2 * 3 + 40
