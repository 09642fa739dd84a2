"""Twenty times `kill -9`, at random moments of training, of evaluation and of writing the results."""

import contextlib
import multiprocessing
import os
import random
import sys
import time

import jax
import numpy as np
import pytest

from arobust.cli import main
from arobust.evaluation import evaluator
from arobust.runs.directory import RunDirectory
from tests.helpers import final_state, results_and_folder, tiny_flags, verdicts

# It saves all the time, so that most kills fall in the middle of a save.
FLAGS = tiny_flags(
    data__augmentation="flip",
    data__train_examples=256,
    train__epochs=8,
    train__checkpoint_every_minutes=1e-9,
    train__monitor_every_epochs=2,
    train__monitor_examples=8,
    attack__eps=0.03,
    eval__examples=300,
    eval__batch_size=8,
    eval__eps__linf=0.03,
)
# How many kills, the files whose change shows that this part has begun, and the most seconds to wait from then.
PARTS = [
    (2, ["checkpoints/*", "config.json"], 0.4),
    # On a busy machine, every other kill may come before the first save is complete.
    (1, ["checkpoints/[0-9]", "checkpoints/[0-9][0-9]"], 0.1),
    (7, ["checkpoints/*"], 0.4),
    (6, ["evaluations/*/progress/*.npz"], 0.1),
    (4, ["evaluations/*/*verdicts*", "*results.json*"], 0.01),
]


def work(workdir, cache):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    evaluator.SAVE_EVERY_SECONDS = 0
    # However fast the machine, the evaluation outlasts its kills.
    RunDirectory.publish_progress = lambda self: time.sleep(0.01)
    sys.exit(main([*FLAGS, f"--workdir={workdir}"]))


def stamps(workdir, patterns):
    with contextlib.suppress(FileNotFoundError):  # which is a change too
        return {path: path.stat().st_mtime_ns for pattern in patterns for path in workdir.glob(pattern)}


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_twenty_kills_end_where_an_undisturbed_run_does(tmp_path, capfd):
    whole, run, rng = tmp_path / "whole", tmp_path / "run", random.Random(0)
    context = multiprocessing.get_context("forkserver")  # so that the libraries are imported only once
    context.set_forkserver_preload(["arobust.commands.train_and_evaluate", "grain", "sklearn.datasets"])

    def start(workdir):
        child = context.Process(target=work, args=(workdir, str(tmp_path / "xla")), daemon=True)
        child.start()
        return child

    def finish(child):
        child.join(600)
        return child.exitcode

    assert finish(start(whole)) == 0
    for kills, patterns, seconds in PARTS:
        for _ in range(kills):
            before, child = stamps(run, patterns), start(run)
            while stamps(run, patterns) == before and child.is_alive():
                time.sleep(0.002)
            time.sleep(rng.uniform(0, seconds))
            child.kill()
            assert finish(child) == -9
    assert finish(start(run)) == 0

    log = capfd.readouterr().err
    assert "Resuming from step" in log and "Resuming the evaluation" in log and "damaged" not in log
    np.testing.assert_equal(final_state(run), final_state(whole))
    np.testing.assert_equal(verdicts(run), verdicts(whole))
    for name in ("metrics.jsonl", "analysis.json", "config.json", "run.json"):
        assert (run / name).read_bytes() == (whole / name).read_bytes()
    # Trials that were open at a kill ran twice. The hash of the adversarial images is among the rest.
    passes = dict.fromkeys(("forward_passes", "backward_passes"))
    assert results_and_folder(run)[0] | passes == results_and_folder(whole)[0] | passes
    assert results_and_folder(run)[0]["stored"]["pgd_linf"]["images"] > 10
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"127", "128"}
