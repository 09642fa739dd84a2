"""Times arobust and `pyautoattack` on the same live PyTorch module. It needs the `torch` extra.

Each contender runs in a new Python process, so its time includes its imports and all compilation. The processes
take turns of two seconds.
"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

CONTENDERS = ("fast", "autoattack", "pyautoattack")
_CHILD = "import sys; from benchmarks.live_pytorch import attack; attack(*sys.argv[1:])"


def attack(contender: str, task: str, models: str, name: str, norm: str, eps: str) -> None:
    """Prints how many of the images in the file `task` the contender leaves robust."""
    import torch

    from benchmarks import robust_models

    model, arrays = robust_models.load_module(Path(models), name), np.load(task)
    images, labels = (
        torch.tensor(arrays["images"]).permute(0, 3, 1, 2).contiguous(),
        torch.tensor(arrays["labels"]).long(),
    )
    if contender == "pyautoattack":
        import pyautoattack

        logging.disable(logging.INFO)
        adversary = pyautoattack.AutoAttack(model, norm=norm.capitalize(), eps=float(eps), seed=0, version="standard")
        attacked, _ = adversary.run_standard_evaluation(images, labels)
        print(int((model(attacked).argmax(1) == labels).sum()))
    else:
        import arobust

        print(int(arobust.evaluate(model, images, labels, eps={norm: eps}, suite=contender).robust.sum()))


def _rows(task: str, case: dict[str, Any], flags: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from benchmarks import timing

    words = [str(each) for each in (task, flags.models, case["model"], case["norm"], case["eps"])]
    commands = {contender: [sys.executable, "-c", _CHILD, contender, *words] for contender in flags.contenders}
    for contender, runs in timing.time_commands_in_turns(commands).items():
        about = {"Model": f"`{case['model']}`", "Radius": f"{case['norm']} {case['eps']:.3g}", "Attack": contender}
        seconds = f"{np.mean([run.seconds for run in runs]):.1f}"
        yield about | {"Robust": int(runs[0].output.split()[-1]), "Seconds": seconds, "Runs": len(runs)}


def main() -> None:
    from benchmarks import robust_models, timing
    from benchmarks.autoattack_strength import first_images, parser_with_folders

    parser = parser_with_folders(__doc__)
    parser.add_argument("--cases", nargs="+", type=int, help="places in autoattack.json; by default resnet20's")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--images", type=int, help="by default, as many as the reference has")
    flags, rows = parser.parse_args(), list[dict[str, Any]]()
    cases = robust_models.reference_cases(flags.models)
    for case in [cases[place] for place in flags.cases or ()] or [
        each for each in cases if "resnet20" in each["model"]
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            images, labels = first_images(flags.data, flags.images or case["images"])
            np.savez(task := f"{scratch}/task.npz", images=images, labels=labels)
            rows += _rows(task, case, flags)
    print(timing.describe_machine("torch", "pyautoattack"), timing.markdown_table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
