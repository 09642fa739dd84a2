"""Loads the data that a config's `data` section names."""

from collections.abc import Sequence

from arobust import data
from arobust.config.schema import DataSettings, Settings
from arobust.data.split import SplitName
from arobust.errors import UserError


def load_split(settings: Settings, name: SplitName, class_names: Sequence[str] | None = None) -> data.Split:
    """Returns a whole split. Its labels follow the order of `class_names`, those of a network that already exists."""
    options = settings.data
    return data.load_split(
        options.name,
        options.dir,
        name,
        class_names=class_names,
        image_list=options.test_list,
        exif_rotation=options.exif_rotation,
        class_order=options.class_order,
        strict=not settings.is_from_format_1,
    )


def training_part(settings: Settings, train: data.Split) -> tuple[data.Split, data.Split | None]:
    """Returns the images of the training split that are trained on, and those that are held out for validation."""
    kept, held_out = train.hold_out(settings.data.validation_examples)
    return kept.first(settings.data.train_examples or 0), held_out


def test_view(options: DataSettings, split: data.Split, size: int | None = None) -> data.EvaluationImages:
    """Returns the split's images as they are evaluated: resized and cropped, to `size` if that is given."""
    return data.EvaluationImages(
        split, size or options.image_size, options.test_crop_fraction, interpolation=options.interpolation
    )


def attacked_size(settings: Settings, test: data.Split) -> int | None:
    """Returns the side of test images that are smaller than the network's input, at which they are attacked."""
    size = settings.data.image_size
    own = size if settings.is_from_format_1 else data.own_size(test, size, settings.data.test_crop_fraction)
    return own if own < size else None


def load_extra(settings: Settings, classes: int) -> data.ExtraImages | None:
    """Opens the extra training images, or returns None if the config mixes in none."""
    if not settings.data.extra_fraction:
        return None
    if not settings.data.extra:
        raise UserError(
            f"data.extra_fraction is {settings.data.extra_fraction:g}, but data.extra names no images.\n"
            "Set it to an .npz file (docs/training.md says where the published ones are), or the fraction to 0."
        )
    return data.ExtraImages(settings.data.extra, classes)
