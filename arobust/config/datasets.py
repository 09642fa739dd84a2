"""Loads the data that a config's `data` section names."""

from collections.abc import Sequence

from arobust import data
from arobust.config.schema import DataSettings, Settings
from arobust.data.split import SplitName
from arobust.errors import UserError


def load_split(options: DataSettings, name: SplitName, class_names: Sequence[str] | None = None) -> data.Split:
    """Returns a whole split. Its labels follow the order of `class_names`, those of a network that already exists."""
    return data.load_split(
        options.name,
        options.dir,
        name,
        class_names=class_names,
        image_list=options.test_list,
        exif_rotation=options.exif_rotation,
    )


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
