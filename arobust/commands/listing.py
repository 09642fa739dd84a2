"""The `list` command: prints the shipped configs, the networks of the zoo, and RobustBench's baselines."""

from flax import nnx

from arobust.adapters import modules
from arobust.config import config_files, recipes
from arobust.errors import unknown
from arobust.models import baselines, options, zoo


def _show_configs() -> None:
    print(f"{'Config':28}{'Data':12}Model")
    for name in config_files.list_configs():
        settings = config_files.load_settings(name)
        print(f"{name:28}{settings.data.name:12}{settings.model.name}")
    print(f"\nVariations follow a colon, as in cifar10_pvtv2:trades+nodecay: {', '.join(recipes.VARIATIONS)}\n")


def _show_models() -> None:
    print(f"{'Model':24}{'Family':14}{'Input':>7}{'Classes':>9}{'Parameters':>13}  PyTorch equivalent")
    for name, entry in zoo.MODELS.items():
        count, loads = count_parameters(name, entry.classes), "yes" if entry.pytorch_names or entry.robustbench else ""
        print(f"{name:24}{entry.family:14}{entry.image_size:>4} px{entry.classes:>9}{count:>13,}  {loads}", flush=True)
    print("\nThese networks take options, as model.options.NAME or as arguments of create_model. Defaults are shown.")
    for name, entry in zoo.MODELS.items():
        for number, line in enumerate(options.describe(entry.options)):
            print(f"  {'' if number else name:24}{line}")


def _show_baselines() -> None:
    print(f"{'model.weights':78}{'Clean':>7}{'Robust':>8}  Network")
    for each in sorted(
        baselines.table(), key=lambda each: (each.dataset, each.threat != "Linf", each.threat, -each.robust)
    ):
        network = " ".join([each.model, *(f"{key}={options.spelled(value)}" for key, value in each.options.items())])
        print(f"{baselines.PREFIX + each.path:78}{each.clean:7.2f}{each.robust:8.2f}  {network}")
    print(
        "\nThese are RobustBench's percentages, under AutoAttack or corruptions. The last part of a name is enough for"
    )
    print("an entry of your data set's Linf leaderboard, or one that has no namesake.")


def count_parameters(name: str, num_classes: int) -> int:
    """Counts a zoo network's parameters from their shapes alone, without initialising them."""
    size = zoo.find(name).image_size
    return modules.count_parameters(
        nnx.eval_shape(lambda: zoo.create_model(name, num_classes=num_classes, image_size=size))
    )


_SUBJECTS = {"configs": _show_configs, "models": _show_models, "baselines": _show_baselines}


def main(subjects: list[str]) -> None:
    for name in subjects or ("configs", "models"):
        if name not in _SUBJECTS:
            raise unknown("list", name, _SUBJECTS)
        _SUBJECTS[name]()
