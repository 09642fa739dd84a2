"""The command for whoever has a GPU, in the form that a CPU can manage."""

import importlib.util
import re
import subprocess
import sys
from functools import partial

import pytest

from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import checks
from tests.helpers import ROOT


@pytest.mark.slow
def test_the_small_form_passes_every_check_and_times_the_rest():
    words = [sys.executable, "-m", "benchmarks.accelerator", "--small", "--minutes=20"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall("^ok: ", done.stdout, re.MULTILINE)) == 9 + 2 * bool(importlib.util.find_spec("torch"))
    assert len(re.findall(r"(iterations?|images): [\d,.]+ ms", done.stdout)) == 3


def test_a_device_that_disagrees_with_the_cpu_fails(monkeypatch, capsys):
    answers = iter(checks.np.float32([[[[1.0, 2.0]], [[3.0, 4.0]]], [[[1.0, 2.1]], [[3.0, 4.0]]]]))
    monkeypatch.setattr(checks, "_answer", lambda model, device: next(answers))
    assert command.work("checks", "against_the_cpu", "two_block") == 1
    assert capsys.readouterr().out.startswith("FAILED: two_block differs from the CPU by 4e-02")


def test_libraries_for_two_editions_of_cuda_are_refused(tmp_path, monkeypatch, capsys):
    def install(name):
        (tmp_path / f"{name}-9.dist-info").mkdir()
        (tmp_path / f"{name}-9.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 9\n")

    monkeypatch.setattr(
        command.metadata, "distributions", partial(command.metadata.distributions, path=[str(tmp_path)])
    )
    install("nvidia_cudnn_cu13")
    install("nvidia_nccl_cu12")
    assert not command.clashing_libraries()
    install("nvidia_cudnn_cu12")
    with pytest.raises(SystemExit, match="2"):
        command.main(["--small"])
    assert "files: nvidia-cudnn-cu12, nvidia-cudnn-cu13." in capsys.readouterr().err


def test_the_full_form_checks_every_family():
    names = [job.arguments[0] for job in command.list_checks(small=False) if job.function == "against_the_cpu"]
    assert {checks.zoo.find(name).family for name in names} == {each.family for each in checks.zoo.MODELS.values()}
