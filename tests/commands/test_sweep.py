import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

import arobust
from arobust.cli import main
from arobust.commands.sweep import selection
from arobust.config import paper, studies
from arobust.report import published
from tests.commands.helpers import UNTRAINED, read, write_digits
from tests.helpers import ROOT, TINY_RUN, tiny_flags

TWENTY = [name.removeprefix("cifar10_") for name in arobust.list_configs() if re.match("cifar10_(?!fast)", name)]
STUDIES = {
    "table1": ("imagenette", TWENTY, ["vanilla", "pgd"]),
    "table2": ("imagenet", ["vit", "resnet"], ["pgd"]),
    "table3": ("cifar100", ["pvtv2", "coatnet", "vit", "resnet", "wideresnet", "cvt"], ["pgd"]),
    "table4": ("cifar10", TWENTY, ["vanilla", "trades"]),
    "table5": ("imagenette", ["pvtv2", "coatnet", "resnet", "wideresnet"], ["vanilla-autoaugment", "pgd-autoaugment"]),
    "table6": ("imagenette", TWENTY, ["vanilla", "pgd"]),
    "table7": ("cifar10", ["pvtv2", "coatnet"], ["pgd", "pgd-nodecay"]),
    "table8": ("cifar10", ["wideresnet", "botnet"], ["pgd"]),
    "figure1": ("cifar10", TWENTY, ["pgd"]),
    "quickstart": ("digits", ["cnn", "vit"], ["vanilla", "pgd", "trades"]),
}


def dry_run(capsys, *flags):
    assert main(["sweep", "--dry_run", *flags]) == 0
    return [os.path.basename(line) for line in capsys.readouterr().out.splitlines()]  # noqa: PTH119


def select_study(study, workdir, **flags):
    unset = {"patterns": None, "methods": None, "seeds": None, "overrides": {}, "grid": {}}
    return selection.select_runs(study=study, workdir=workdir, **unset | flags)


@pytest.mark.parametrize("study", STUDIES)
def test_each_study_names_the_runs_behind_its_table(study, tmp_path, capsys):
    dataset, architectures, kinds = STUDIES[study]
    expected = [f"{dataset}_{architecture}-{kind}-seed0" for architecture in architectures for kind in kinds]
    assert sorted(dry_run(capsys, f"--study={study}", f"--workdir={tmp_path / 'new'}")) == sorted(expected)
    assert not (tmp_path / "new").exists()
    [runs] = select_study(study, tmp_path)
    for name, settings in runs.items():
        assert (settings.eval.corruptions, settings.optimizer.weight_decay == 0) == (
            study == "table6",
            "nodecay" in name,
        )
        found = paper.counterpart(settings)
        assert not found.departures and bool(found.experiment) == (study != "quickstart")


def test_the_mixers_are_trained_alike_and_meet_both_sets_of_attacks(tmp_path):
    rounds = select_study("mixers", tmp_path)
    mixers = ("attention", "convolution", "pooling", "mlp", "identity")
    names = [f"laptop_mixers-pgd-model.options.mixer={mixer}-seed{seed}" for seed in (0, 1) for mixer in mixers]
    assert all(list(runs) == names for runs in rounds)
    assert (
        len({repr((run.data, run.train, run.optimizer, run.attack)) for runs in rounds for run in runs.values()}) == 1
    )
    assert [
        (options.suite, options.radii, options.examples) for options in (runs[names[0]].eval for runs in rounds)
    ] == [
        ("paper_pgd,fast", {"linf": 8 / 255, "l2": 1.5, "l1": 40}, 1000),
        ("fast", {"linf": 8 / 255, "l2": 0.5, "l1": 12}, 1000),
        ("distance", {"linf": 8 / 255, "l2": 0.5, "l1": 12, "l0": 20}, 200),
        ("fast", {"l0": 20, "rotation": 30, "stadv": 0.05, "recolor": 0.06}, 200),
    ]


@pytest.mark.parametrize(
    "flags",
    [
        {"seeds": "3", "grid": {"model.options.mixer": ["mlp"]}},
        {"overrides": {"seed": "3", "model.options.mixer": "mlp"}},
    ],
)
def test_flags_replace_a_studys_seeds_and_grid_and_keep_its_folders(flags, tmp_path):
    assert list(select_study("mixers", tmp_path, **flags)[0]) == ["laptop_mixers-pgd-model.options.mixer=mlp-seed3"]


def test_the_published_figures_are_those_of_the_studies():
    for number in "123457":
        listed = {name for name, row in published.table_rows().items() if row["table"] == number}
        assert listed == set(paper.EXPERIMENTS[f"table{number}"])
    assert published.figure("imagenette_densenet:pgd", "corruptions") == 66.49
    assert published.by_epoch("cifar10_botnet:pgd")[100] == (43.79, 47.64)


def test_patterns_methods_and_seeds_multiply(capsys):
    flags = (
        f"--configs=imagenet_*, {ROOT}/configs/cifar100_c?t.py:nodecay,imagenet_vit",
        "--methods=trades,PGD",
        "--seeds=3-4",
    )
    stems = ("imagenet_resnet-{}", "imagenet_vit-{}", "cifar100_cvt-{}-nodecay")
    expected = [
        f"{stem.format(method)}-seed{seed}" for seed in (3, 4) for stem in stems for method in ("trades", "pgd")
    ]
    assert dry_run(capsys, *flags) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either --configs"),
        ("--study=table9", "Did you mean 'table"),
        ("--configs=mnist_*", "matches 'mnist_"),
        ("--configs=quickstart --seeds=a", "--seeds takes"),
        ("--configs=quickstart --methods=trade", "Did you mean 'trades'"),
        ("--configs=quickstart --seeds=1 --config.seed=2", "disagree"),
        ("--study=table4 --config.data.dir=nowhere", "nowhere does not exist"),
        ("--study=quickstart --config.attack.eps=8", "8/255"),
    ],
)
def test_a_mistake_is_refused_before_any_run(flags, message, tmp_path, capsys):
    assert main(["sweep", *flags.split(), f"--workdir={tmp_path / 'new'}"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_sweep_follows_the_code_of_a_zoo_network(tmp_path, monkeypatch):
    """Its runs import a copy of the package, which is then edited."""
    source = shutil.copytree(ROOT / "arobust", tmp_path / "arobust") / "models/two_block.py"
    monkeypatch.syspath_prepend(tmp_path)
    flags = tiny_flags(model__name="two_block", train__method="vanilla", train__epochs=10, eval__norms="")[1:]
    clean = []
    for _ in range(2):
        assert main(["sweep", "--configs=quickstart", *flags, f"--workdir={tmp_path / 'sweep'}"]) == 0
        clean += [read(path)["accuracy"]["clean"] for path in tmp_path.glob("sweep/*/results.json")]
        source.write_text(source.read_text().replace("relu(", "relu(-"))
    assert clean[0] > 0.5 > 0.2 > clean[1]


@pytest.mark.slow
def test_a_study_gives_its_runs_every_evaluation(tmp_path, capsys, monkeypatch):
    flags = [flag for flag in UNTRAINED[1:] if "eval.eps" not in flag]
    words = ["sweep", "--study=two", *flags, *write_digits(tmp_path / "d.npz"), f"--workdir={tmp_path / 'sweep'}"]
    evaluations = ({"eval.eps.linf": 0.01}, {"eval.eps.linf": 0.5})
    monkeypatch.setitem(studies.STUDIES, "two", studies.Study(("quickstart",), evaluations))
    assert main(words) == 0
    lines = [line for line in csv.DictReader((tmp_path / "sweep/report.csv").open()) if line["column"] == "pgd_linf"]
    accuracy = {float(line["eps"]): float(line["accuracy"]) for line in lines}
    assert accuracy[0.01] > 0.7 and accuracy[0.5] == 0

    monkeypatch.setitem(studies.STUDIES, "three", studies.Study(("quickstart",), (*evaluations, {"eval.examples": 9})))
    for study, status in (("two", "finished"), ("three", "started")):
        capsys.readouterr()
        assert main(["sweep", f"--study={study}", *words[2:], "--dry_run"]) == 0
        assert capsys.readouterr().out.startswith(status)


def start(workdir, *flags):
    options = TINY_RUN | {"model.name": "small_cnn", "train.epochs": 8, "train.checkpoint_every_epochs": 1}
    command = [sys.executable, ROOT / "launch.py", "sweep", f"--workdir={workdir}"]
    command += [*(f"--config.{key}={value}" for key, value in options.items()), "--configs=quickstart", *flags]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(sweep, status=0):
    output = sweep.communicate(timeout=600)[0]
    assert sweep.returncode == status, output
    return output


def outcome(workdir):
    paths = [*workdir.glob("*/results.json"), *workdir.glob("*/metrics.jsonl"), *workdir.glob("report*")]
    return {str(path.relative_to(workdir)): path.read_bytes() for path in paths}


THREE = "--seeds=0-2"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    finish(start(workdir, THREE))
    assert len(outcome(workdir)) == 12
    return workdir


@pytest.mark.exhaustive
def test_a_killed_sweep_and_two_at_once_end_as_an_undisturbed_one(undisturbed, tmp_path):
    for seed, number, status in ((0, signal.SIGTERM, 143), (1, signal.SIGKILL, -9)):
        killed = start(tmp_path / "killed", THREE)
        while not any(path.name.isdecimal() for path in tmp_path.glob(f"killed/*seed{seed}/checkpoints/*")):
            assert killed.poll() is None
            time.sleep(0.02)
        killed.send_signal(number)
        finish(killed, status)  # which waits for its run to die too, since that holds the same pipe
        assert not list(tmp_path.glob(f"killed/*seed{seed}/results.json"))
    assert "2 of 3 runs remain" in finish(start(tmp_path / "killed", THREE))
    assert outcome(tmp_path / "killed") == outcome(undisturbed)

    outputs = [finish(sweep) for sweep in [start(tmp_path / "pair", THREE) for _ in range(2)]]
    shares = [re.findall(r"Run \d of 3: (\S+)", output) for output in outputs]
    assert all(shares) and sorted(shares[0] + shares[1]) == [f"quickstart-pgd-seed{seed}" for seed in range(3)]
    assert outcome(tmp_path / "pair") == outcome(undisturbed)

    assert "0 of 3 runs remain" in finish(start(tmp_path / "pair", THREE))
    assert outcome(tmp_path / "pair") == outcome(undisturbed)


@pytest.mark.slow
def test_a_sweep_carries_on_past_failures_and_lists_them(tmp_path):
    source = (
        "import arobust\ndef get_config():\n    config = arobust.recipe('digits')\n    config.{}\n    return config"
    )
    for name, line in {
        "a_diverges": "optimizer.learning_rate = 1e30",
        "b_invalid": "attack.eps = 8",
        "c_good": "seed = 5",
    }.items():
        (tmp_path / f"{name}.py").write_text(source.format(line))
    output = finish(start(tmp_path / "runs", f"--configs={tmp_path}/*.py"), status=2)
    listed = output[output.index("2 of 3 runs failed") :]
    assert "a_diverges-pgd-seed0: Training diverged" in listed and "b_invalid-pgd-seed0: attack.eps is 8" in listed
    assert json.loads((tmp_path / "runs/c_good-pgd-seed5/results.json").read_text())["seed"] == 5
    assert "c_good-pgd" in (tmp_path / "runs/report.csv").read_text()
