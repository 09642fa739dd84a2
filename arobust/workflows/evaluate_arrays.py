"""Provides `evaluate`, which attacks a model that is in memory, on images that are in memory."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from arobust.adapters import torch_data
from arobust.adapters.kinds import kind_of
from arobust.adapters.tensors import to_numpy
from arobust.errors import UserError
from arobust.evaluation import model_checks, suites
from arobust.evaluation.evaluator import Evaluator
from arobust.evaluation.results import Evaluation
from arobust.evaluation.suite_runner import run_columns, threat_models


def evaluate(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    eps: Mapping[str, float | str],
    suite: suites.Choice | Sequence[suites.Choice] = "autoattack",
    targets: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    workdir: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Measures a model's accuracy on clean images and under attack.

    Args:
        model: An NNX module, a JAX function or a `torch.nn.Module`, from pixels in [0, 1] to logits. Any normalisation
            goes inside it. A module is run in evaluation mode, and is left unchanged. It runs in float32: in JAX on
            all local devices, and in PyTorch where its weights are. A single logit stands for class 1 against 0.
        images: Floats in [0, 1], of shape (examples, height, width, channels). For a PyTorch module they may be a
            tensor of shape (examples, channels, height, width), and `adversarial` then comes back as one too.
            They may also be a PyTorch `Dataset` or `DataLoader` of (image, label), and then there are no `labels`.
        labels: One integer class for each image, of shape (examples,) or (examples, 1).
        eps: The radius for each norm to attack in, in pixel units, such as `{"linf": 8 / 255, "l2": 0.5, "l1": 12}`.
            The suite "fast" also takes "l0" (a count of values), "rotation" (degrees), "stadv" and "recolor".
        suite: The attacks to run. "autoattack" is the standard for publishing, and "fast" aims at the same verdicts
            for far less work. "pgd" runs PGD alone, which gives only an upper bound on robust accuracy. "paper"
            reproduces the paper's tables, whose L2 and L1 figures are such upper bounds too, and "paper_pgd" is its
            PGD alone. "rand" is for randomised models, and calls a JAX function as `model(images, key)`. "distance"
            finds each image's nearest adversarial one. "apgd-ce", "apgd-t", "fab-t" and "square" are AutoAttack's
            members. It may also be your own subclass of `Attack`, or a list of any of these, with one worst case.
        targets: A wrong class for each image. An attack then succeeds only if the image is classified as that.
        batch_size: How many images go through the model at once. None chooses by the device and the image size.
        seed: The seed of the attacks' randomness. `batch_size` and the devices change only rounding, which on a GPU
            can turn a few close verdicts. Under "rand", a PyTorch module's draws also depend on `batch_size`.
        workdir: A folder in which the evaluation saves its progress, and leaves results.json and report.html. The
            same call then resumes it. It may be the run that trained `model`.

    Returns:
        An `Evaluation`, with a column `<attack>_<norm>` for each attack and norm. It prints as a table. Read its
        `warnings` before you trust its figures.

    Raises:
        UserError: If an argument has the wrong shape, type or range, or the model fails on the images, or its
            figures would not be valid: it is randomised outside "rand", mixes images, or gives saturated probabilities.

    Example:
        >>> import numpy as np
        >>> def model(images):
        ...     brightness = images.mean(axis=(1, 2, 3))
        ...     return (brightness[:, None] - 0.5) * np.array([1, -1])
        >>> images = np.stack([np.full((8, 8, 3), level) for level in (0.52, 0.9)])
        >>> evaluate(model, images, np.array([0, 0]), eps={"linf": 8 / 255}, suite="pgd").accuracy
        {'clean': 1.0, 'pgd_linf': 0.5, 'worst_case': 0.5}
    """
    chosen, threats, kind = suites.find(suite), threat_models(eps), kind_of(model)
    if torch_data.is_data(images):
        pixels, labels, as_given = torch_data.read(images, labels)
    elif labels is None:
        raise UserError("Give the images' labels too. Only a PyTorch Dataset or DataLoader brings its own.")
    else:
        pixels, as_given = kind.take_images(images)
    with kind.evaluation_mode(model):
        options: dict[str, Any] = {"batch_size": batch_size, "seed": seed, "randomised": chosen.randomised}
        options["targets"] = to_numpy(targets)
        if jax.default_matmul_precision.value in ("highest", "float32"):
            options["search_precision"] = "highest"
        evaluator = Evaluator.start(model, to_numpy(pixels), to_numpy(labels), saves_on_stop=bool(workdir), **options)
        evaluator.warnings += model_checks.of_classes(evaluator.answers, evaluator.driver.labels, evaluator.classes)
        columns = chosen.columns_for(threats, evaluator.classes)
        chosen.revision_for(columns, evaluator.driver.images.shape[1:], evaluator.classes, targets is not None)
        if workdir is None:
            return run_columns(evaluator, columns, as_given=as_given)
        # Imported here, so that a plain evaluation needs none of the libraries for configs, files and plots.
        from arobust.workflows.evaluate_in_workdir import evaluate_in_workdir

        return evaluate_in_workdir(workdir, evaluator, chosen, {each.name: each.eps for each in threats}, as_given)
