"""The package as users install it, away from the checkout. Its dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_wheel_built_from_a_git_url_works_in_an_empty_directory(tmp_path):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    for name in ("arobust", "configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit --no-gpg-sign -m test"):
        run("git", *words.split(), cwd=source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run(*pip, f"--target={site}", f"git+{source.as_uri()}")
    shutil.rmtree(source)

    empty.mkdir()
    away = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(site), "JAX_PLATFORMS": "cpu"}}
    assert run(sys.executable, "-c", "import arobust; print(arobust.__file__)", **away).startswith(str(site))
    assert "cifar10_fast" in run(site / "bin/arobust", "list", "configs", **away)
    run(site / "bin/arobust", "--config=quickstart", "--config.train.epochs=1", "--config.eval.norms=linf", **away)
    assert json.loads((empty / "runs/quickstart/results.json").read_text())["accuracy"]["clean"] > 0.3
    assert (empty / "runs/quickstart/report.html").exists()
