"""All that programs may rely on, a line for each fact. `python -m tests.compatibility.surface` adds the new ones."""

import dataclasses
import functools
import hashlib
import inspect
import json
import tempfile
from pathlib import Path

from flax import nnx

import arobust
from arobust import cli, data
from arobust.adapters import modules
from arobust.attacks.base import Feedback, Trial
from arobust.attacks.threats import Linf
from arobust.commands import usage
from arobust.config import keys, recipes, studies
from arobust.config.schema import Settings
from arobust.evaluation import suites
from arobust.models import zoo
from arobust.runtime import files
from arobust.training.attacker import Attacker
from arobust.training.objectives import OBJECTIVES
from arobust.training.objectives.base import Batch, Network
from tests.helpers import results_and_folder, tiny_flags

SNAPSHOT = Path(__file__).with_name("surface.txt")


def python_names():
    yield f"name arobust.__version__ is a {type(arobust.__version__).__name__}"
    for package in (arobust, arobust.attacks):
        for name in package.__all__:
            yield f"name {package.__name__}.{name}"
            if inspect.isfunction(function := getattr(package, name)):
                for place, parameter in enumerate(inspect.signature(function).parameters.values()):
                    where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {place}"
                    yield f"argument {name}: {parameter.replace(annotation=parameter.empty)}, {where}"
    yield from (
        f"attribute Attack.{name}"
        for name in ("threat", "steps", "queries", "norms")
        if name in arobust.attacks.Attack.__dataclass_fields__
    )
    for name in ("init", "loss", "update"):
        yield f"method Attack.{name}({', '.join(inspect.signature(getattr(arobust.attacks.Attack, name)).parameters)})"
    for name in ("init", "attack", "loss", "update"):
        yield f"method Objective.{name}({', '.join(inspect.signature(getattr(arobust.Objective, name)).parameters)})"
    for name in ("pgd", "apgd", "run", "logits"):
        yield f"method attacker.{name}({', '.join(inspect.signature(getattr(Attacker, name)).parameters)})"
    handed_over = {"batch": Batch, "trial": Trial, "feedback": Feedback, "network": Network}
    yield from (f"attribute {word}.{name}" for word, kind in handed_over.items() for name in kind._fields)
    taught = {
        "batch": (Batch, "cross_entropy"),
        "threat": (Linf(0.1), "eps", "name", "sample", "ascent", "project", "norm"),
        "attacker": (Attacker, "threat"),
        "Objective": (arobust.Objective, "radii"),
    }
    for word, (owner, *names) in taught.items():
        for name in names:
            if callable(member := getattr(owner, name)):
                yield f"method {word}.{name}({', '.join(inspect.signature(member).parameters)})"
            else:
                yield f"attribute {word}.{name}"
    attributes = [*(field.name for field in dataclasses.fields(arobust.Evaluation)), *dir(arobust.Evaluation)]
    yield from (f"attribute Evaluation.{name}" for name in attributes if not name.startswith("_"))


def commands_and_choices():
    for name, command in usage.COMMANDS.items():
        yield f"command {name or '(none)'} needs {', '.join(command.needs) or 'nothing'}"
        for flag in command.takes:
            yield f"command {name or '(none)'} takes {'config.' if flag == usage.OVERRIDES else flag}"
    yield from (f"flag --{flag}" for flag in usage.define_flags() if flag not in usage.COMMAND_FLAGS)
    yield from (f"key {key} = {json.dumps(value)}" for key, value in keys.values(Settings()).items())
    choices = {
        "config": arobust.list_configs(),
        "variation": recipes.VARIATIONS,
        "dataset": data.DATASETS,
        "augmentation": data.AUGMENTATIONS,
        "objective": OBJECTIVES,
        "suite": suites.SUITES,
        "study": studies.STUDIES,
    }
    yield from (f"{kind} {name}" for kind, names in choices.items() for name in names)


def networks():
    """Stored weights fit a network by their paths and shapes."""
    for name, entry in zoo.MODELS.items():
        create = functools.partial(arobust.create_model, name, num_classes=10, image_size=entry.image_size)
        shapes = sorted((path, value.shape) for path, value in modules.get_weights(nnx.eval_shape(create)).items())
        yield f"model {name} has the weights {hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]}"


def fields(value, path):
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields(inner, f"{path}.{name}")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from fields(value[-1], f"{path}[]")
    elif ".corruptions.accuracy." not in path or path.endswith("fog"):
        yield f"field {path}"


def stored_fields(run):
    flags = tiny_flags(train__monitor_every_epochs=2, eval__corruptions=True, train__monitor_examples=16)
    assert cli.main([*flags, f"--workdir={run}"]) == 0
    folder = results_and_folder(run)[1]
    for path in (run / "results.json", run / "run.json", run / "analysis.json", folder / "settings.json"):
        yield from fields(json.loads(path.read_text()), path.stem)
    yield from fields(files.read_json_lines(run / "metrics.jsonl"), "metrics")
    yield from fields(files.read_arrays(folder / "verdicts.npz"), "verdicts")


def describe(scratch):
    return {*python_names(), *commands_and_choices(), *networks(), *stored_fields(scratch)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = describe(Path(scratch)) | set(SNAPSHOT.read_text().splitlines())
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(lines)))
