"""Data sets, their augmentation, and the batches that training and evaluation consume.

Importing this package is cheap: grain, TFDS and scikit-learn are imported where they are used.
"""

from arobust.data.datasets.catalog import DATASETS, load_split, resolve_directory
from arobust.data.pipeline import EvaluationImages, training_batches
from arobust.data.split import Split
from arobust.data.transforms.augmentation import AUGMENTATIONS

__all__ = [
    "AUGMENTATIONS",
    "DATASETS",
    "EvaluationImages",
    "Split",
    "load_split",
    "resolve_directory",
    "training_batches",
]
