"""The benchmarks' way of running commands in turns. Nothing here depends on how long they take."""

import subprocess
import sys

import psutil
import pytest

from benchmarks import timing


def python(code):
    return [sys.executable, "-c", code]


def test_a_command_is_repeated_until_all_have_ended(tmp_path):
    marks = str(tmp_path / "marks")
    quick = python(f"print('a'); open({marks!r}, 'a').write('x')")
    slow = python(f"print('b', flush=True)\nwhile open({marks!r}, 'a').tell() < 3: pass\nprint('c')")
    runs = timing.time_commands_in_turns({"quick": quick, "slow": slow}, turn=0.05)
    assert len(runs["quick"]) >= 2 and {run.output for run in runs["quick"]} == {"a\n"}
    assert [run.output for run in runs["slow"]] == ["b\nc\n"]


def test_a_failure_is_raised_and_leaves_no_process_behind():
    before = psutil.Process().children()
    with pytest.raises(subprocess.CalledProcessError):
        timing.time_commands_in_turns({"endless": python("while True: pass"), "failing": python("exit(3)")}, turn=0.05)
    assert set(psutil.Process().children()) <= set(before)
