"""Stores one of everything that users keep: `python -m tests.compatibility.make_fixture DIR`.

It uses the public interface alone, so that any release can run it.
"""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

from flax import nnx

import arobust
from tests.compatibility.network import StoredNet

SETTINGS = {
    "model.name": "tests.compatibility.network:StoredNet",
    "data.train_examples": 96,
    "train.batch_size": 16,
    "train.epochs": 6,
    "train.keep_checkpoints": 1,
    "train.monitor_every_epochs": 0,
    "optimizer.learning_rate": 0.1,
    "attack.steps": 2,
    "attack.eps": 0.02,
    "eval.suite": "pgd",
    "eval.examples": 16,
    "eval.norms": "linf",
    "eval.eps.linf": 0.05,
}
# What each run of the fixture changes.
RUN = {"data.validation_examples": 8, "train.monitor_every_epochs": 3, "train.monitor_examples": 16}
RUN |= {"eval.curves": True, "eval.corruptions": True}
INTERRUPTED = {"eval.suite": "fast", "eval.norms": "linf,l2", "eval.eps.l2": 0.4}
SWEEP = {"model.name": "two_block", "train.epochs": 2}


def flags(changes):
    return [f"--config.{key}={value}" for key, value in (SETTINGS | changes).items()]


def sweep_arguments(folder):
    return ["sweep", "--configs=quickstart", "--seeds=0,1", *flags(SWEEP), f"--workdir={folder / 'sweep'}"]


def transfer_arguments(folder):
    return ["transfer", str(folder / "sweep"), f"--output={folder / 'transfer'}"]


def evaluate_a_function(folder, **options):
    """Evaluates the exported network as a plain function, with no run behind it."""
    model = arobust.load_weights(StoredNet(nnx.Rngs(0)), folder / "export.safetensors")
    model.eval()
    task = arobust.load_data("digits", examples=16)
    return arobust.evaluate(lambda images: model(images), *task, eps={"linf": 0.05}, suite="pgd", **options)


def command(*arguments):
    subprocess.run([sys.executable, "-m", "arobust", *arguments], check=True)


def interrupt(*arguments):
    """Stops a command once the first stage in L2 has ended."""
    with subprocess.Popen([sys.executable, "-m", "arobust", *arguments], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("fast_l2") and "broke" in line)
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM


def make(folder):
    run = f"--workdir={folder / 'run'}"
    command("--config=quickstart", *flags(RUN), run)
    command("eval", run, "--checkpoint=best", "--noconfig.eval.curves", "--noconfig.eval.corruptions")
    command("export", run, f"--output={folder / 'export.safetensors'}")
    interrupt("--config=quickstart", *flags(INTERRUPTED), f"--workdir={folder / 'interrupted'}")
    evaluate_a_function(folder, workdir=folder / "evaluate")
    command(*sweep_arguments(folder))
    command(*transfer_arguments(folder))
    # These are large or name the machine, and arobust never reads them.
    for pattern in ("tensorboard", "*.html", "report*", "*.lock"):
        for path in list(folder.rglob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in folder.rglob("commit_success.txt"):
        path.write_text("")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
