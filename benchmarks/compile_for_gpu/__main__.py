"""Reads the flags, compiles the config's programs, and prints a row of a table for each part of each."""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax

from arobust import cli
from arobust.commands import train
from arobust.config import validation
from arobust.errors import UserError
from arobust.models.layers import fusion
from arobust.runtime import logs
from arobust.weights import networks
from arobust.workflows import job
from benchmarks.compile_for_gpu import cards, hlo, programs

_TRAINING_STEP = "training step"
_COLUMNS = ("Program", "Compiling, CPU s", "Memory, MB", "Part", "Kernels", "Moved, MB", "Exchanges")


def _lower(flags: argparse.Namespace, overrides: Mapping[str, str]) -> Iterator[tuple[str, jax.stages.Lowered]]:
    """Checks the flags and builds the network, and returns an iterator that traces each program when it is reached."""
    settings = train.resolve(flags.config, None, overrides)[0]
    job.check_settings(settings)
    trains = bool(settings.train.epochs) and flags.only != "evaluation"
    if not trains and (flags.hlo or flags.only == "training"):
        raise UserError("There is no training step to compile, since train.epochs is 0 or --only is evaluation.")
    if flags.every_attack and flags.only == "training":
        raise UserError("--every_attack is about the evaluation, which --only=training leaves out. Remove one of them.")
    if trains:
        validation.check_batch(settings, flags.cards)
    if trains and settings.model.fused_attention and not (jax.__version__.startswith("0.10.") and fusion.has_cudnn()):
        raise UserError(
            "Without a GPU, model.fused_attention compiles only with jax 0.10 and cuDNN; newer XLA needs the driver.\n"
            "With Python 3.11, run: pip install '.[gpu-compiler]' nvidia-cudnn-cu13"
        )
    mesh, data = cards.h100_mesh(flags.cards), programs.describe_data(settings)
    model = networks.build(settings, data.classes)
    networks.check_output(model, settings, data.classes)

    def lowered() -> Iterator[tuple[str, jax.stages.Lowered]]:
        if trains:
            yield _TRAINING_STEP, programs.training_step(model, settings, data, mesh)
        if flags.only != "training":
            rounds = programs.evaluation_rounds(model, settings, data, mesh)
            yield from itertools.islice(rounds, None if flags.every_attack else 1)

    return lowered()


def _cpu_seconds() -> float:
    """Counts all threads, and the child processes in which NVIDIA's assembler runs."""
    return sum(os.times()[:4])


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _compile_all(flags: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    lowered = _lower(flags, overrides)
    print(
        f"{flags.config} on {flags.cards} x H100, jax {jax.__version__}: compiled, not run. Figures are for each card."
    )
    print("Memory is the compiler's figure, without cuDNN's workspace. Kernels include the exchanges between cards.\n")
    _print_row(*_COLUMNS)
    _print_row("---", "--:", "--:", "---", "--:", "--:", "--:")
    start = _cpu_seconds()
    for title, program in lowered:
        compiled = program.compile()
        seconds, text, memory = _cpu_seconds() - start, compiled.as_text() or "", compiled.memory_analysis()
        if flags.hlo and title == _TRAINING_STEP:
            flags.hlo.write_text(text)
        assert memory is not None
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        first_cells = [title, f"{seconds:.0f}", f"{(held + memory.temp_size_in_bytes) / 1e6:,.0f}"]
        iterations, rest = hlo.count(text)
        for part, work in [
            *(("attack iteration", each) for each in iterations),
            ("rest" if iterations else "all", rest),
        ]:
            _print_row(*first_cells, part, f"{work.kernels:,}", f"{work.bytes / 1e6:,.0f}", work.exchanges)
            first_cells = [""] * len(first_cells)
        start = _cpu_seconds()


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=f"python -m {__package__}",
        description=sys.modules[__package__].__doc__,
        epilog="--config.KEY=VALUE changes a key of the config, as for arobust itself.",
    )
    parser.add_argument("--config", required=True, help="a config's name or file, as for arobust itself")
    parser.add_argument("--cards", type=int, default=1, help="how many H100s share the batch (1)")
    parser.add_argument("--hlo", type=Path, help="a file for the training step's optimised HLO")
    parser.add_argument("--only", choices=("training", "evaluation"))
    parser.add_argument("--every_attack", action="store_true", help="the suite's other attacks and the verdict too")
    rest, overrides = cli.take_overrides(words)
    flags = parser.parse_args(rest)
    if flags.cards < 1:
        parser.error("--cards must be at least 1.")
    if flags.hlo and (flags.hlo.is_dir() or not flags.hlo.parent.is_dir()):
        parser.error(f"--hlo must be a file in a folder that exists, not {flags.hlo}.")
    jax.config.update("jax_platforms", "cpu")  # A real GPU is left alone, and none is looked for.
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        _compile_all(flags, overrides)
    except UserError as error:
        logs.print_error(f"Error: {error}")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
