"""Tells the user of each setting that they chose and that will have no effect."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from arobust.config import keys, recipes
from arobust.config.schema import Settings

logger = logging.getLogger(__name__)

_ONLY_FOR_TRAINING = (
    *("train.", "optimizer.", "attack.", "data.train_examples", "data.augmentation", "data.workers"),
    *("model.dtype", "model.fused_attention"),  # Evaluation is always in float32.
)


def chosen_keys(settings: Settings, overridden: Iterable[str] = ()) -> set[str]:
    """Returns the keys that were overridden by flags, or whose values are not those of the data set's recipe."""
    datasets = [settings.data.name] if settings.data.name in recipes.RECIPES else recipes.RECIPES
    usual = [keys.values(recipes.recipe_settings(name)) for name in datasets]
    changed = {key for key, value in keys.values(settings).items() if all(value != each[key] for each in usual)}
    return changed | set(overridden)


def warn(settings: Settings, chosen: Iterable[str], more_reasons: Mapping[str, str] = {}) -> None:
    """Logs a warning for the `chosen` keys that have no effect.

    `more_reasons` says, by key, why others have none, where that shows only from the network or the data.
    """
    reasons, by_reason = [*_reasons(settings), *(((key,), why) for key, why in more_reasons.items())], defaultdict(list)
    for key in sorted(set(chosen) - {"train.epochs"}):
        if why := next((why for prefixes, why in reasons if key.startswith(prefixes)), None):
            by_reason[why].append(key)
    for why, names in by_reason.items():
        logger.warning("%s %s no effect, since %s.", ", ".join(names), "has" if len(names) == 1 else "have", why)


def _reasons(settings: Settings) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields (key prefixes, reason) for each group of keys that has no effect under these settings."""
    train, optimizer, options = settings.train, settings.optimizer, settings.eval
    if not train.epochs:
        yield _ONLY_FOR_TRAINING, "train.epochs is 0"
    if train.method != "trades":
        yield ("train.trades_beta",), f"train.method is {train.method}"
    if train.method == "vanilla":
        monitored = ("attack.norm", "attack.eps") if train.monitor_every_epochs else ()
        yield (
            tuple(key for key in keys.KEYS if key.startswith("attack.") and key not in monitored),
            "train.method is vanilla",
        )
    if (train.method, settings.attack.norm) == ("trades", "l2"):
        yield ("attack.relative_step_size",), "TRADES in L2 always steps by 2 x eps / steps"
    if not train.monitor_every_epochs:
        yield ("train.monitor_examples",), "train.monitor_every_epochs is 0"
    if optimizer.final_learning_rate > optimizer.learning_rate:
        yield ("optimizer.final_learning_rate",), "the rate never rises above optimizer.learning_rate"
    if settings.data.name == "digits":
        yield ("data.dir",), "the digits come with scikit-learn"
    if not options.norms:
        yield ("eval.suite", "eval.curves", "eval.store_megabytes"), "eval.norms is empty"
    for norm in vars(options.eps).keys() - set(options.norms):
        yield (f"eval.eps.{norm}",), f"{norm} is not in eval.norms. Add it there to attack in that norm"
    if not options.corruptions:
        yield ("eval.corruptions_dir",), "eval.corruptions is false"
