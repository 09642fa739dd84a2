"""`sweep --grid`: which runs it makes, what their folders are called, and how the report tells them apart."""

import csv
import os
import signal
import subprocess
import sys
import time

import pytest

from arobust.cli import main
from arobust.commands.sweep import selection
from arobust.config import config_files, keys
from arobust.runtime import files
from tests.helpers import ROOT

TUNABLE = """
import arobust
def get_config(text):
    config = arobust.get_config("quickstart")
    config.model.weights = text
    return config
"""


def folders(capsys, *flags):
    assert main(["sweep", "--dry_run", *flags]) == 0
    return [line.rpartition(os.sep)[2] for line in capsys.readouterr().out.splitlines()]


def test_every_combination_gets_a_readable_folder(capsys):
    grid = "--grid=optimizer.learning_rate=1e-3,0.001,1e-5", "--grid=attack.eps=8/255, 0.1"
    assert folders(capsys, "--configs=digits_cnn", *grid) == [
        f"digits_cnn-pgd-attack.eps={eps}-optimizer.learning_rate={rate}-seed0"
        for rate in ("0.001", "1e-05")
        for eps in ("8over255", "0.1")
    ]
    grid = "--grid=model.options.depth=1", "--grid=eval.norms=[linf,l2],l1", "--grid=seed=3", "--methods=trades"
    assert folders(capsys, "--configs=digits_vit", *grid) == ["digits_vit-trades-model.options.depth=1-seed3"]


def test_a_grid_over_eval_gives_one_run_several_evaluations_unless_it_is_stored_as_several(tmp_path):
    def rounds():
        flags = dict.fromkeys(("study", "methods", "seeds")) | {"overrides": {}, "workdir": tmp_path}
        found = selection.select_runs(patterns="quickstart", grid={"eval.eps.l2": ["1", "2"]}, **flags)
        return [{name: settings.eval.eps.l2 for name, settings in runs.items()} for runs in found]

    assert rounds() == [{"quickstart-pgd-seed0": 1}, {"quickstart-pgd-seed0": 2}]
    (tmp_path / "quickstart-pgd-eval.eps.l2=1-seed0").mkdir()
    assert rounds() == [{f"quickstart-pgd-eval.eps.l2={eps}-seed0": eps for eps in (1, 2)}]


def test_texts_that_differ_never_share_a_folder(tmp_path, capsys):
    (tmp_path / "hp.py").write_text(TUNABLE)
    texts = ["lr=1e-3+eps=0.1", "lr=1e+eps=0.1-3", "a/b", "a_b", "A_b", "é" * 100, "x" * 230, "x" * 231]
    found = folders(capsys, "--configs=" + ",".join(f"{tmp_path}/hp.py:{text}" for text in texts))
    assert found[0] == "hp-pgd-lr=1e-3+eps=0.1-seed0" and len({name.lower() for name in found}) == len(texts)
    assert all(len(name.encode()) < 230 for name in found)


def test_a_run_keeps_the_folder_that_the_first_release_gave_it(tmp_path, capsys):
    (tmp_path / "hp.py").write_text(TUNABLE)
    (old := tmp_path / "runs/hp-pgd-3-eps=0.1-lr=1e-seed0").mkdir(parents=True)
    names = [f"{tmp_path}/hp.py:{text}" for text in ("lr=1e-3+eps=0.1", "lr=1e+eps=0.1-3")]
    files.write_json(old / "config.json", keys.nested(config_files.load_settings(names[0])))
    found = folders(capsys, f"--configs={','.join(names)}", f"--workdir={old.parent}")
    assert found == [old.name, "hp-pgd-lr=1e+eps=0.1-3-seed0"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=attack.steps"], "a key and its values"),
        (["--grid=attack.stepz=1,2"], "attack.steps"),
        (["--grid=attack.steps=1,many"], "whole number"),
        (["--grid=attack.steps=1", "--grid=attack.steps=2"], "twice"),
        (["--grid=attack.steps=1", "--config.attack.steps=2"], "disagree about attack.steps"),
        (["--grid=seed=1,2", "--seeds=0"], "disagree about seed"),
        (["--grid=model.options.depht=1,2"], "has no option 'depht'"),
    ],
)
def test_a_bad_grid_is_refused(flags, message, capsys):
    assert main(["sweep", "--configs=digits_vit", "--dry_run", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_grid_that_is_killed_and_restarted_ends_in_one_report(tmp_path):
    keys = {"model.name": "metaformer", "model.options.width": 16, "train.epochs": 1, "train.monitor_every_epochs": 0}
    keys |= {"data.train_examples": 128, "eval.examples": 16, "eval.norms": "linf"}
    words = ["sweep", "--configs=quickstart", f"--workdir={tmp_path}", *(f"--config.{k}={v}" for k, v in keys.items())]
    words += ["--grid=model.options.mixer=identity,mlp", "--grid=model.options.depth=1,2"]
    with subprocess.Popen([sys.executable, "-m", "arobust", *words], cwd=ROOT, start_new_session=True) as first:
        while len(list(tmp_path.glob("*/config.json"))) < 2 and first.poll() is None:
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)
    assert not (tmp_path / "report.csv").exists() and main(words) == 0
    with (tmp_path / "report.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert {
        (line["table"], line["run"], line["model.options.mixer"], line["model.options.depth"]) for line in lines
    } == {("1", f"mixer={mixer}, depth={depth}", mixer, depth) for mixer in ("identity", "mlp") for depth in "12"}
    page, markdown, latex = ((tmp_path / f"report.{ending}").read_text() for ending in ("html", "md", "tex"))
    assert all("mixer=mlp, depth=2" in text and "†" not in text for text in (page, markdown, latex))
    assert "model.options.depth" not in markdown  # The rows' names say it already.
    assert "Accuracy against the grid" in page and "Liu et al" not in page
    assert page.index("<h3>Training") < page.index("Adversarial examples") < page.index("Weight sparsity")
