"""Loads the data that a config's `data` section names."""

from collections.abc import Sequence

from arobust import data
from arobust.config.schema import DataSettings
from arobust.data.split import SplitName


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
