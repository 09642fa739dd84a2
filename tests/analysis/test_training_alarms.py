import pytest

import arobust
from arobust.analysis import training_alarms
from arobust.cli import main
from arobust.config import parsing
from tests.helpers import tiny_config


def first_alarm(own, robust, split="train", **keys):
    """The epoch at which an alarm first stands, for these accuracies in percent."""
    log = [
        {"step": epoch, "epoch": epoch, "attack_steps": 1, "accuracy": a / 100, f"{split}_robust_accuracy": b / 100}
        for epoch, (a, b) in enumerate(zip(own, robust, strict=True), start=1)
    ]
    settings = parsing.to_settings(keys)
    return next((each["step"] for each in log if training_alarms.at_step(log, each["step"], settings)), None)


def test_a_sudden_or_a_slow_fall_raises_the_alarm_and_sound_training_does_not():
    assert first_alarm([50, 55, 56], [41, 44, 20]) == 3
    assert first_alarm([50, 52, 54], [44, 25, 6]) == 3
    assert first_alarm([92], [0]) == 1
    assert first_alarm([40, 60, 75, 85], [30, 45, 52, 46]) is None  # robust overfitting, which is another matter
    held_out = {"split": "validation", "data.validation_examples": 1000}
    assert [first_alarm([40, 80], [27, last], **held_out) for last in (21, 1)] == [None, 2]
    assert first_alarm([95, 80, 60], [5, 20, 50], **{"attack.warmup_epochs": 2}) is None


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_one_long_step_on_the_digits_is_not_silent(tmp_path, capsys, one_device):
    attack = ["--config.attack.steps=1", "--config.attack.relative_step_size=2", "--config.attack.eps=0.5"]
    evaluation = ["--config.eval.norms=linf", "--config.eval.eps.linf=0.5", "--config.eval.examples=32"]
    assert main(["--config=quickstart", *attack, *evaluation, f"--workdir={tmp_path}"]) == 0
    assert main(["report", str(tmp_path), f"--output={tmp_path / 'joint'}"]) == 0
    for text in (*capsys.readouterr(), *(path.read_text() for path in tmp_path.rglob("report.html"))):
        assert "Catastrophic overfitting" in text


@pytest.mark.slow
def test_collapse_to_one_class_is_told_even_without_the_monitor(tmp_path, caplog, one_device):
    config = tiny_config(attack__eps=0.9, train__epochs=30, optimizer__weight_decay=30)
    config.train.checkpoint_every_epochs, config.optimizer.learning_rate = 30, 0.03
    config.optimizer.decay_norms_and_biases = False
    arobust.train(config, tmp_path)
    assert "collapsed to one class" in caplog.text
