"""Data sets, their augmentation, and the batches that training and evaluation consume.

Importing this package is cheap: grain, TFDS and scikit-learn are imported where they are used.
"""

from arobust.data.augmentation import AUGMENTATIONS
from arobust.data.pipeline import EvaluationImages, training_batches
from arobust.data.sources import DATASETS, load_split
from arobust.data.split import Split

__all__ = ["AUGMENTATIONS", "DATASETS", "EvaluationImages", "Split", "load_split", "training_batches"]
