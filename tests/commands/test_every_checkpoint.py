"""`eval.checkpoint`, and what the reports make of earlier checkpoints."""

import csv
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

import arobust
from arobust.cli import main
from arobust.runs import checkpoint_files
from tests.commands.helpers import read
from tests.helpers import tiny_flags


def scalars(run):
    """Each (tag, step, value) in the run's event files, whose records are a length, the event and two checksums."""
    for path in (run / "tensorboard").iterdir():
        content = path.read_bytes()
        while content:
            [length] = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            yield from ((each.tag, event.step, each.simple_value) for each in event.summary.value)


@pytest.mark.slow
def test_all_are_evaluated_logged_and_reported_but_only_the_last_is_ranked(tmp_path, one_device, capsys):
    keys = {"train__epochs": 3, "train__checkpoint_every_epochs": 1, "train__keep_checkpoints": 3}
    run = tmp_path / "run"
    assert main([*tiny_flags(**keys), f"--workdir={run}"]) == 0
    assert main(["eval", f"--workdir={run}", "--checkpoint=all"]) == 0
    assert "run (step 3)" in capsys.readouterr().out
    found = {each["step"]: each["accuracy"]["worst_case"] for each in map(read, run.glob("evaluations/*/results.json"))}
    assert sorted(found) == [3, 6, 9] and read(run / "results.json")["step"] == 9
    assert sorted(each[1:] for each in scalars(run) if each[0] == "eval/worst_case") == sorted(found.items())
    for page in (run / "report.html", arobust.write_report([run], tmp_path / "joint")):
        assert "Accuracy by checkpoint" in page.read_text() and "run (step 6)" in page.read_text()
    lines = csv.DictReader((tmp_path / "joint/report.csv").read_text().splitlines())
    shown = [(line["best_rank"], float(line["accuracy"])) for line in lines if line["column"] == "worst_case"]
    assert shown == [("1", found[9]), ("", found[3]), ("", found[6])]

    assert main([*tiny_flags(**keys | {"train__epochs": 5}), f"--workdir={run}"]) == 2
    assert f"--config.model.weights={run} --config.train.epochs=2" in capsys.readouterr().err


@pytest.mark.slow
def test_a_config_that_chooses_a_checkpoint_leads_with_it(tmp_path, one_device):
    assert main([*tiny_flags(eval__checkpoint=3, train__checkpoint_every_epochs=1), f"--workdir={tmp_path}"]) == 0
    assert read(tmp_path / "results.json")["step"] == 3
    assert main(["eval", f"--workdir={tmp_path}", "--checkpoint=last"]) == 0
    assert read(tmp_path / "results.json")["step"] == 3 and len(list(tmp_path.glob("evaluations/*"))) == 2


@pytest.mark.parametrize(
    ("choice", "message"),
    [("best", "data.validation_examples"), ("4", "keep only the steps 6."), ("first", "last, best, all or a step")],
)
def test_a_checkpoint_that_will_not_be_there_is_refused_before_training(choice, message, tmp_path, capsys, one_device):
    assert main([*tiny_flags(eval__checkpoint=choice), f"--workdir={tmp_path / 'run'}"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_saves_by_the_clock_push_no_epoch_out(tmp_path):
    for step in (10, 13, 17, 20, 23, 27, 30):
        (tmp_path / str(step)).mkdir()
        checkpoint_files.keep_newest(tmp_path, 4, (10, 20, 30), lambda step: None)
    assert checkpoint_files.saved_steps(tmp_path) == [10, 20, 27, 30]
