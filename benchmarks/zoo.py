"""Times the zoo's networks, alone and beside their PyTorch equivalents, on one CPU or GPU. It needs the `torch` extra.

Each measurement runs in a fresh process, so that it starts with nothing compiled and has its own peak memory.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import arobust
from arobust.config import paper
from arobust.models import zoo
from arobust.runtime.memory import peak_bytes
from benchmarks import jax_work, timing

QUICK = ("pvtv2_b1_cifar", "vgg16_cifar", "vit_cifar")
LARGE = ("resnet50", "vit_s16", "swin_t", "pvtv2_b2")
PAPERS_STEPS = 15
_HOST_STEPS = 2
# These get smaller batches on CPU, where a whole step at batch 128 would take minutes.
_HEAVY = ("resnet50", "preactresnet50", "resnext29", "densenet", "vit", "cpvt", "swin_t", "cct7", "botnet50")
SMALLER_BATCHES = {"wrn40_10_cifar": 8} | {f"{name}_cifar": 32 for name in _HEAVY}


def _batch(name: str, flags: argparse.Namespace, *, whole_steps: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns random images and labels, as many as this network is timed on."""
    size, rng = zoo.find(name).image_size, np.random.default_rng(0)
    count = 128 if size == 32 else 16
    if whole_steps and jax.default_backend() == "cpu":
        count = SMALLER_BATCHES.get(name, count)
    count = flags.batch_size or count
    return rng.random((count, size, size, 3), np.float32), rng.integers(10, size=count, dtype=np.int32)


def _medians(work: dict[Any, jax_work.Work], rounds: int) -> dict[Any, float]:
    """Returns the median seconds of each piece of work, after one call of each to warm it up."""
    timing.time_in_turns(work, 1)
    return {name: statistics.median(times) for name, times in timing.time_in_turns(work, rounds).items()}


def _best_time(work: jax_work.Work, repeats: int) -> float:
    """Returns the least seconds of consecutive calls. As in training, all but the first run with warm memory."""
    return min(timing.time_once(work) for _ in range(repeats))


def alone(name: str, flags: argparse.Namespace) -> dict[str, Any]:
    """Times a network's training step, and returns its row of the table.

    An iteration's time is what each further attack iteration adds to the step. The update is the rest of the step.
    """
    batch, rate = _batch(name, flags, whole_steps=True), jax_work.matrix_product_rate()
    model = arobust.create_model(name, num_classes=10, image_size=batch[0].shape[1])
    pgd, compiling = jax_work.training_step(model, *batch, "pgd", PAPERS_STEPS)
    seconds = {"one": _best_time(partial(pgd, 1), flags.rounds + 2)}
    seconds["whole"], peak = _best_time(partial(pgd, PAPERS_STEPS), flags.rounds), peak_bytes()
    from_host, operations = jax_work.attack_from_host(model, *batch, _HOST_STEPS)
    seconds["host"] = _best_time(from_host, flags.rounds + 2)
    iteration = (seconds["whole"] - seconds["one"]) / (PAPERS_STEPS - 1)
    row = {
        "Network": f"`{name}`",
        "Batch": len(batch[0]),
        "Iteration, ms": f"{1000 * iteration:.0f}",
        "In the loop / outside": f"{iteration * _HOST_STEPS / seconds['host']:.2f}",
        "Update, iterations": f"{seconds['one'] / iteration - 1:.1f}",
        "Share of product rate": f"{operations / iteration / rate:.0%} of {rate / 1e9:.0f} GFLOP/s",
        "Peak memory, GB": f"{peak / 1e9:.1f}",
        "PGD step, s": f"{seconds['whole']:.1f}",
        "Compiling it, s": f"{compiling:.0f}",
    }
    if flags.trades:
        del pgd, from_host
        trades, compiling = jax_work.training_step(model, *batch, "trades", PAPERS_STEPS)
        trades(1)
        row["TRADES step, s"] = f"{_best_time(partial(trades, PAPERS_STEPS), flags.rounds):.1f}"
        row["Compiling that, s"] = f"{compiling:.0f}"
    return row


def beside_equivalent(name: str, flags: argparse.Namespace, dtype: str, task: str) -> dict[str, Any]:
    """Times an attack iteration or a whole step in arobust and in PyTorch, and returns its row of the table."""
    from benchmarks import equivalents, torch_work

    batch, (ours, equivalent) = _batch(name, flags, whole_steps=task != "iteration"), equivalents.random_pair(name)
    errors = (
        equivalents.relative_errors(ours, equivalent, batch[0][:4])
        if (dtype, task) == ("float32", "iteration")
        else None
    )
    ours.dtype = jax.numpy.dtype(dtype)
    theirs = {
        mode: torch_work.Contender(equivalent, *batch, compiled=mode == "compile", dtype=dtype) for mode in flags.modes
    }
    if task == "iteration":
        work = {mode: contender.attack(flags.steps) for mode, contender in theirs.items()}
        work["arobust"], per_call = jax_work.attack(ours, *batch, flags.steps), flags.steps
    else:
        work = {mode: contender.pgd_step(PAPERS_STEPS) for mode, contender in theirs.items()}
        whole_step, _ = jax_work.training_step(ours, *batch, "pgd", PAPERS_STEPS)
        work["arobust"], per_call = partial(whole_step, PAPERS_STEPS), 1
    times = {mode: 1000 * seconds / per_call for mode, seconds in _medians(work, flags.rounds).items()}
    return {
        "Network": f"`{name}`",
        "Work": f"{task}, {dtype}",
        "Batch": len(batch[0]),
        **{f"{mode}, ms": f"{times[mode]:.0f}" for mode in ("arobust", *flags.modes)},
        **{f"Speed-up over {mode}": f"{times[mode] / times['arobust']:.2f}" for mode in flags.modes},
        "Error of logits, gradients": "{:.0e}, {:.0e}".format(*errors) if errors else "",
    }


def _table(function: Callable[..., dict[str, Any]], cases: list[tuple[Any, ...]]) -> str:
    """Calls `function` on each case in a fresh process, and returns the rows as a Markdown table."""
    rows = []
    for case in cases:
        rows.append(timing.in_new_process(function, *case))
        print(rows[-1], file=sys.stderr, flush=True)
    return timing.markdown_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}, in float32")
    parser.add_argument("--models", nargs="+", help="by default, the 20 CIFAR networks and four at 224 px")
    parser.add_argument("--tables", nargs="+", default=("alone", "twins"), choices=("alone", "twins"))
    parser.add_argument("--dtypes", nargs="+", choices=zoo.DTYPES)
    parser.add_argument("--tasks", nargs="+", choices=("iteration", "step"), help="what to time beside the equivalents")
    parser.add_argument("--modes", nargs="+", default=("eager", "compile"), choices=("eager", "compile"))
    parser.add_argument("--trades", action=argparse.BooleanOptionalAction, default=True, help="also time TRADES")
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("--steps", type=int, help="attack iterations timed beside the equivalents (15; 3 if quick)")
    parser.add_argument("--rounds", type=int, help="how often each timing is repeated (3; 1 if quick)")
    flags = parser.parse_args()
    flags.steps = flags.steps or (3 if flags.quick else PAPERS_STEPS)
    flags.rounds = flags.rounds or (1 if flags.quick else 3)
    cifar = [arobust.get_config(f"cifar10_{name}").model.name for name in paper.ARCHITECTURES]
    names = flags.models or (QUICK if flags.quick else [*cifar, *LARGE])
    dtypes = flags.dtypes or zoo.DTYPES[: 1 if flags.quick else None]
    tasks = flags.tasks or ("iteration", "step")[: 1 if flags.quick else None]
    tables = []
    if "alone" in flags.tables:
        tables.append(_table(alone, [(name, flags) for name in names if flags.models or name not in LARGE]))
    if "twins" in flags.tables:
        with_equivalent = [name for name in names if zoo.find(name).pytorch_names]
        tables.append(
            _table(beside_equivalent, [(name, flags, d, t) for name in with_equivalent for d in dtypes for t in tasks])
        )
    rivals = ("torch", "timm") if "twins" in flags.tables else ()
    print(timing.in_new_process(timing.describe_machine, *rivals), *tables, sep="\n\n")


if __name__ == "__main__":
    main()
