"""Tells the user of each setting that they chose and that will have no effect."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from arobust.attacks.threats import BALLS
from arobust.config import keys, recipes
from arobust.config.schema import Settings
from arobust.runtime.user_code import is_import_path

logger = logging.getLogger(__name__)

_ONLY_FOR_TRAINING = (
    *("train.", "optimizer.", "attack.", "data.train_examples", "data.augmentation", "data.workers"),
    *("data.validation_examples", "data.extra"),
    *("model.dtype", "model.fused_attention"),  # Evaluation is always in float32.
)


def chosen_keys(settings: Settings) -> set[str]:
    """Returns the keys that the user has set, or whose values are not those of the data set's recipe."""
    options = {f"train.options.{name}" for name in settings.train.options}  # each may be unused by itself
    derived = {
        key for key in keys.KEYS if key.startswith("eval.eps.") and settings.train.method in recipes.SEVERAL_NORMS
    }
    return ((recipes.departing_keys(settings) - derived) | settings.chosen | options) - {"train.options"}


def warn(settings: Settings, chosen: Iterable[str], more_reasons: Mapping[str, str] = {}) -> None:
    """Logs a warning for the `chosen` keys that have no effect.

    `more_reasons` says, by key, why others have none, where that shows only from the network, objective or data.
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
    if not train.awp_gamma:
        yield ("train.awp_start_epoch",), "train.awp_gamma is 0"
    if train.awp_start_epoch >= train.epochs:
        yield ("train.awp_gamma",), "training ends before train.awp_start_epoch"
    if not train.monitor_every_epochs:
        yield ("train.monitor_examples",), "train.monitor_every_epochs is 0"
    if optimizer.final_learning_rate > optimizer.learning_rate:
        yield ("optimizer.final_learning_rate",), "the rate never rises above optimizer.learning_rate"
    if optimizer.schedule == "step":
        yield ("optimizer.final_learning_rate",), "the schedule `step` ends where optimizer.drops leave it"
    else:
        yield ("optimizer.drops",), "optimizer.schedule is not `step`"
    if not optimizer.is_cyclic:
        yield ("optimizer.peak_momentum",), "momentum moves only under the schedules `triangle` and `one_cycle`"
    if optimizer.name == "muon":
        yield ("optimizer.nesterov",), "Muon always uses Nesterov's momentum"
    if is_import_path(optimizer.name):
        own = ("weight_decay", "decay_norms_and_biases", "momentum", "peak_momentum", "nesterov")
        yield tuple(f"optimizer.{key}" for key in own), f"{optimizer.name} is given only the learning rate"
    if not optimizer.weight_decay:
        yield ("optimizer.decay_norms_and_biases",), "optimizer.weight_decay is 0"
    if settings.data.name == "digits":
        yield ("data.dir",), "the digits come with scikit-learn"
    if not options.norms:
        yield ("eval.suite", "eval.curves", "eval.store_megabytes", "eval.targets"), "eval.norms is empty"
    if not set(options.norms) & set(BALLS):
        yield ("eval.curves",), f"distances are measured only in {', '.join(BALLS)}"
    for norm in vars(options.eps).keys() - set(options.norms):
        yield (f"eval.eps.{norm}",), f"{norm} is not in eval.norms. Add it there to attack in that norm"
    if not options.corruptions:
        yield ("eval.corruptions_dir",), "eval.corruptions is false"
