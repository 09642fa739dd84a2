"""What can be derived is rebuilt, and what cannot gets a message."""

import csv
import shutil

import pytest

from arobust.cli import main
from tests.commands.helpers import edit, read, run_untrained

DAMAGE = {"cut": '{"format_version": 1, "accur', "of another shape": '{"format_version": 1, "accuracy": 3}'}


@pytest.mark.parametrize("content", DAMAGE.values(), ids=DAMAGE)
def test_derived_files_are_rebuilt_together(finished, untouched_run, content):
    names = "analysis.json", "results.json", "run.json"
    for name in names:
        (finished / name).write_text(content)
    assert run_untrained(finished) == 0
    assert [read(finished / name) for name in names] == [read(untouched_run / name) for name in names]


def test_the_top_results_are_rebuilt_by_another_evaluation_too(finished, untouched_run):
    (finished / "results.json").write_text("")
    assert main(["eval", "--config.eval.eps.linf=0.05", f"--workdir={finished}"]) == 0
    assert read(finished / "results.json") == read(untouched_run / "results.json")


@pytest.mark.parametrize(
    ("name", "is_repeated"), [("results.json", False), ("verdicts.npz", True), ("signature.npz", True)]
)
def test_a_damaged_evaluation_is_mended_or_done_again(finished, untouched_run, name, is_repeated):
    next(finished.glob(f"evaluations/*/{name}")).write_text("x")
    assert main(["eval", f"--workdir={finished}"]) == 0
    assert read(finished / "results.json") == read(untouched_run / "results.json")
    assert (finished / "evaluations/outdated").exists() == is_repeated
    assert main(["verify", f"--workdir={finished}"]) == 0


@pytest.mark.parametrize("words", ["eval", "verify", "analyze", "export --output=w.safetensors"])
def test_a_missing_run_json_is_explained(finished, words, capsys, monkeypatch):
    monkeypatch.chdir(finished.parent)
    (finished / "run.json").unlink()
    assert main([*words.split(), f"--workdir={finished}"]) == 2
    assert "run.json is missing. It alone records" in capsys.readouterr().err


def test_damaged_runs_do_not_stop_a_joint_report(finished):
    shown = {"analysis.json": True, "results.json": True, "metrics.jsonl": True, "evaluations/*/samples.npz": True}
    shown |= dict.fromkeys(
        ("run.json", "config.json", "evaluations/*/results.json", "evaluations/*/verdicts.npz"), False
    )
    for number, pattern in enumerate(shown):
        next(shutil.copytree(finished, finished.with_name(f"a{number}")).glob(pattern)).write_text("[1]\n")
    (shutil.copytree(finished, finished.with_name("no_metadata")) / "run.json").unlink()
    edit(shutil.copytree(finished, finished.with_name("wrong_type")) / "run.json", parameters="many")
    assert main(["report", str(finished.parent)]) == 0
    names = {line["run"] for line in csv.DictReader((finished.parent / "report.csv").open())}
    assert names == {"finished", *(f"a{number}" for number, is_shown in enumerate(shown.values()) if is_shown)}
    assert (finished.parent / "report.html").read_text().count(" is left out: ") == 6
