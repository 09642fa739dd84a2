"""Loads data sets, and turns them into the batches that training and evaluation consume.

`datasets/` finds each data set's files, `formats/` reads them into a `Split`, and `pipeline.py` makes batches of it
with the help of `transforms/`. `corruptions/` provides corrupted test sets.

Importing this package is cheap: grain, TFDS and scikit-learn are imported where they are used.
"""

# ruff: noqa: F401 (the imports are what the package offers)
from arobust.data.class_matching import match_classes
from arobust.data.datasets.catalog import DATASETS, check_name, load_split, resolve_directory
from arobust.data.formats.class_order import ClassOrder
from arobust.data.formats.extra_npz import ExtraImages
from arobust.data.image_sizes import own_size, resizing_note
from arobust.data.overlap import check_no_overlap
from arobust.data.pipeline import EvaluationImages, training_batches
from arobust.data.split import Split
from arobust.data.transforms.augmentation import AUGMENTATIONS, check_augmentations
from arobust.data.transforms.resize_and_crop import INTERPOLATIONS, Interpolation
