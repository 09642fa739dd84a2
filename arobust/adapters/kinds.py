"""The table of the kinds of model that can be attacked. To add one, subclass `Classifier` and list it in `KINDS`."""

from typing import Any

from arobust.adapters.classifier import Classifier
from arobust.adapters.jax_classifier import JaxClassifier
from arobust.adapters.pytorch import TorchClassifier

KINDS: tuple[type[Classifier], ...] = (TorchClassifier, JaxClassifier)  # The last accepts anything.


def kind_of(model: Any) -> type[Classifier]:
    return next(kind for kind in KINDS if kind.accepts(model))


def adapt(model: Any, shape: tuple[int, ...], **options: Any) -> Classifier:
    """Returns the model as a classifier of batches of this shape. `options` are those of `Classifier`."""
    return kind_of(model)(model, shape, **options)
