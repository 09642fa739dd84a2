"""Every threat, distances and targets through the commands: stored, resumed, verified and reported."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import arobust
from arobust.cli import main
from arobust.evaluation import evaluator
from arobust.evaluation.engine.progress import Progress
from arobust.runtime import files
from tests.commands.helpers import UNTRAINED, edit, run_untrained
from tests.helpers import ROOT, results_and_folder, verdicts

pytestmark = pytest.mark.slow
FURTHER = ["--config.eval.suite=fast", "--config.eval.norms=l0,rotation,stadv,recolor", "--config.eval.curves"]
FURTHER += ["--config.eval.eps.l0=12", "--config.eval.eps.rotation=10", "--config.eval.eps.recolor=0.15"]


@pytest.fixture(scope="module")
def further(tmp_path_factory):
    """On all four devices."""
    workdir = tmp_path_factory.mktemp("further")
    assert run_untrained(workdir, *FURTHER) == 0
    return workdir


def test_each_threat_has_a_column_a_witness_and_a_part_in_the_worst_case(further, tmp_path, capsys):
    (results, folder), page = results_and_folder(further), (further / "report.html").read_text()
    accuracy = results["accuracy"]
    assert all(accuracy["worst_case"] <= accuracy[name] < accuracy["clean"] for name in results["columns"])
    assert "The worst case is over L0, Rotation, StAdv and ReColorAdv." in page and "The worst class is" in page
    assert re.findall("<p>Fast, (.*)</p>", page) == [
        *("L0 at 12 values", "Rotation at 10 degrees", "StAdv at 0.05", "ReColorAdv at 0.15")
    ]
    assert (folder / "adversarial/fast_recolor_parameters.npz").stat().st_size < 4000 * 32
    assert main(["verify", f"--workdir={further}"]) == 0 and ": verified, on 32" in capsys.readouterr().out
    joint = arobust.write_report([further], tmp_path).read_text()
    assert all(
        f"<h3>{title}</h3>" in joint for title in ("Median distance", "Accuracy by class", "Accuracy against radius")
    )


@pytest.mark.parametrize("threat", ["rotation", "stadv", "recolor"])
def test_verify_refuses_parameters_that_are_too_large_or_give_another_image(threat, further, tmp_path, capsys):
    run = shutil.copytree(further, tmp_path / "run")
    path = results_and_folder(run)[1] / f"adversarial/fast_{threat}_parameters.npz"
    stored = files.read_arrays(path)
    for factor, problem in ((100, "outside their limits"), (0.5, "not the one that its parameters give")):
        files.write_arrays(path, {example: factor * each for example, each in stored.items()})
        assert main(["verify", f"--workdir={run}"]) == 2 and problem in capsys.readouterr().err


def test_verify_refuses_a_distance_that_its_witness_does_not_have(further, tmp_path, capsys):
    run = shutil.copytree(further, tmp_path / "run")
    path = results_and_folder(run)[1] / "distances.npz"
    distances = files.read_arrays(path)["l0"]
    distances[distances.argmax()] -= 0.5  # which changes neither the curve nor the median
    files.write_arrays(path, {"l0": distances})
    assert main(["verify", f"--workdir={run}"]) == 2 and "is outside the radius" in capsys.readouterr().err


def test_a_killed_evaluation_resumes_with_the_same_results(further, tmp_path, monkeypatch):
    record, calls = Progress.record, []

    def die_now_and_then(self, stage, outcome, eps):
        record(self, stage, outcome, eps)
        calls.append(bool(outcome.witness) and (outcome.witness.parameters is not None or stage == "approach"))
        if calls[-1] and sum(calls) in (10, 30, 60):
            raise KeyboardInterrupt

    monkeypatch.setattr(evaluator, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(Progress, "record", die_now_and_then)
    kills = next(count for count in range(20) if run_untrained(tmp_path, *FURTHER) == 0)
    assert kills >= 2
    np.testing.assert_equal(verdicts(tmp_path), verdicts(further))
    np.testing.assert_equal(
        *(files.read_arrays(results_and_folder(run)[1] / "distances.npz") for run in (tmp_path, further))
    )
    assert main(["verify", f"--workdir={tmp_path}"]) == 0


def test_a_targeted_evaluation_stands_beside_the_runs_own(finished, capsys):
    before = results_and_folder(finished)[0]
    assert main(["eval", f"--workdir={finished}", "--config.eval.targets=random"]) == 0
    assert results_and_folder(finished)[0] == before
    assert "towards target classes" in (finished / "report.html").read_text()
    assert main(["verify", f"--workdir={finished}"]) == 0 and capsys.readouterr().out.count(": verified, on") == 2
    [path] = [each for each in finished.glob("evaluations/*/verdicts.npz") if "target" in files.read_arrays(each)]
    arrays = files.read_arrays(path)
    assert (arrays["target"] != arrays["label"]).all() and arrays["pgd_linf"].mean() > before["accuracy"]["pgd_linf"]
    edit(path.with_name("results.json"), worst_class=9 - before["worst_class"])
    assert main(["verify", f"--workdir={finished}"]) == 2


def test_the_manuals_threat_takes_one_file_and_one_line(tmp_path):
    package, page = shutil.copytree(ROOT / "arobust", tmp_path / "arobust"), (ROOT / "docs/extending.md").read_text()
    [(path, source)], [line] = (
        re.findall(r"```py\n# (\S+)\n(.*?)```", page, re.DOTALL),
        re.findall('`(".*:.*",)`', page),
    )
    (package / path).write_text(source)
    table = package / "attacks/threats/__init__.py"
    table.write_text(table.read_text().replace('Recolor",\n', f'Recolor",\n    {line}\n'))
    flags = [f"--config={ROOT}/configs/quickstart.py", *UNTRAINED[1:], "--config.eval.suite=fast"]
    flags += ["--config.eval.norms=brightness", "--config.eval.eps.brightness=0.9"]
    start = f"import sys; sys.path.append({str(ROOT)!r}); from arobust.cli import main; sys.exit(main(sys.argv[1:]))"
    for command in (flags, ["verify"], ["report", "--output=joint"]):
        done = subprocess.run(
            [sys.executable, "-c", start, *command, "--workdir=run"], cwd=tmp_path, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
    accuracy = results_and_folder(tmp_path / "run")[0]["accuracy"]
    assert accuracy["fast_brightness"] < accuracy["clean"]
    assert "Fast, Brightness" in (tmp_path / "joint/report.html").read_text()
