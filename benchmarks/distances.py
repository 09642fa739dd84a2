"""Compares the suite `distance` with `adv-lib`'s attacks, and the further threats with their authors' code.

`adv-lib` needs the extra `torch`, and `pip install --no-deps adv-lib`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

MAIN_MODEL = "cnn_a_pgd_2px"
RADII = {"linf": 2 / 255, "l2": 0.5, "l1": 12.0, "l0": 8.0}
# Each model that the settings were not chosen on, whether its pixels are rounded to 8 bits, and its number of images.
OTHER_MODELS = (("resnet2b_pgd_2px", False, 50), ("resnet20_pgd_8px", False, 16), (MAIN_MODEL, True, 16))
_CHILD = "import sys; from benchmarks.distances import attack_in_l2; attack_in_l2(*sys.argv[1:])"

Row = dict[str, Any]


def adv_lib_distances(module: Any, images: np.ndarray, labels: np.ndarray, norm: str) -> np.ndarray:
    """Returns what 500 steps of FMN, or in L0 of sigma-zero, find on the correct images. A failure is infinity."""
    import torch

    sys.modules.setdefault("visdom", types.ModuleType("visdom"))  # It is imported only for plots.
    from adv_lib import attacks

    x, y = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    is_correct, order = module(x).argmax(1) == y, float(norm[1:])
    x, y = x[is_correct], y[is_correct]
    if order:  # AttackBench's first step in Linf, under its Greek name.
        found = attacks.fmn(module, x, y, norm=order, steps=500, **{"\u03b1_init": 10 if order == np.inf else 1})
    else:
        found = attacks.sigma_zero(module, x, y, num_steps=500)
    return torch.where(module(found).argmax(1) != y, (found - x).flatten(1).norm(order, dim=1), np.inf).numpy(
        force=True
    )


def attack_in_l2(contender: str, task: str, models: str) -> None:
    """Prints the median distance of the correct images in the file `task`. It imports only what it needs."""
    arrays = np.load(task)
    if contender == "adv-lib":
        from benchmarks import robust_models

        module = robust_models.load_module(Path(models), MAIN_MODEL)
        found = adv_lib_distances(module, arrays["images"], arrays["labels"], "l2")
    else:
        import arobust
        from benchmarks import robust_models

        model = robust_models.load(Path(models), MAIN_MODEL)
        found = arobust.evaluate(model, *arrays.values(), eps={"l2": 0.5}, suite="distance").distances["l2"]
    print(np.median(found[found > 0]))


def _compare(name: str, model: Any, images: np.ndarray, labels: np.ndarray, norm: str, theirs: np.ndarray) -> Row:
    import arobust

    found = arobust.evaluate(model, images, labels, eps={norm: RADII[norm]}, suite="distance")
    ours, known = found.distances[norm][found.correct["clean"]], np.isfinite(theirs)
    return {
        "Model": name,
        "Norm": norm,
        "Correct images": len(ours),
        "Median": f"{np.median(ours):.4g}",
        "Mean ratio": f"{(ours[known] / theirs[known]).mean():.3f}",
        "Failures, ours / theirs": f"{np.isinf(ours).sum()} / {(~known).sum()}",
        "Passes an image": (found.forward_passes + found.backward_passes) // len(ours),
        "Warnings": len(found.warnings),
    }


def _on_main_model(flags: argparse.Namespace, images: np.ndarray, labels: np.ndarray) -> Iterator[Row]:
    from benchmarks import robust_models

    known = json.loads((flags.models / "distances.json").read_text())["norms"]
    for norm in RADII:
        least, model = np.array(known[norm]["minimum"]), robust_models.load(flags.models, MAIN_MODEL)
        yield _compare(MAIN_MODEL, model, images[:100], labels[:100], norm, least[least > 0])


def _on_other_models(flags: argparse.Namespace, images: np.ndarray, labels: np.ndarray) -> Iterator[Row]:
    """Attacks live PyTorch modules. Rounding leaves `adv-lib` no gradient, so there it attacks the plain network."""
    from benchmarks import robust_models

    for name, is_rounded, count in OTHER_MODELS:
        module, plain = (robust_models.load_module(flags.models, name) for _ in range(2))
        if is_rounded:
            module.register_forward_pre_hook(lambda _, inputs: (255 * inputs[0]).round() / 255)
        for norm in RADII:
            theirs = adv_lib_distances(plain, images[:count], labels[:count], norm)
            yield _compare(name + ", rounded" * is_rounded, module, images[:count], labels[:count], norm, theirs)


def _threats(flags: argparse.Namespace, images: np.ndarray, labels: np.ndarray) -> Iterator[Row]:
    import arobust
    from benchmarks import robust_models

    known, model = (
        json.loads((flags.models / "distances.json").read_text()),
        robust_models.load(flags.models, MAIN_MODEL),
    )
    recipes = {"rotation": known["rotation_shift"]} | known["perceptual"]
    for threat, eps, count in (("rotation", 30, 50), ("stadv", 0.05, 100), ("recolor", 0.06, 100)):
        found = arobust.evaluate(model, images[:count], labels[:count], eps={threat: eps}, suite="fast")
        theirs = (f"{name} {len(each['robust_indices'])}" for name, each in recipes.items() if name.startswith(threat))
        yield {"Threat": threat, "Images": count, "`fast` leaves": found.robust.sum(), "Others": ", ".join(theirs)}


def _times(flags: argparse.Namespace, images: np.ndarray, labels: np.ndarray) -> Iterator[Row]:
    from benchmarks import timing

    with tempfile.TemporaryDirectory() as scratch:
        np.savez(task := f"{scratch}/task.npz", images=images, labels=labels)

        def run(contender: str) -> Any:
            return lambda: subprocess.run([sys.executable, "-c", _CHILD, contender, task, flags.models], check=True)

        for name, seconds in timing.time_in_turns({name: run(name) for name in ("arobust", "adv-lib")}, 3).items():
            each = ", ".join(f"{value:.1f}" for value in seconds)
            yield {"1,000 images in L2": name, "Median seconds": f"{statistics.median(seconds):.1f}", "Each": each}


def main() -> None:
    from benchmarks import timing
    from benchmarks.autoattack_strength import first_images, parser_with_folders

    tables = {"main": _on_main_model, "others": _on_other_models, "threats": _threats, "times": _times}
    parser = parser_with_folders(__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    flags = parser.parse_args()
    print(timing.describe_machine())
    for name in flags.tables:
        print(
            "", timing.markdown_table(list(tables[name](flags, *first_images(flags.data, 1000)))), sep="\n", flush=True
        )


if __name__ == "__main__":
    main()
