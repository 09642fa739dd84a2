"""CIFAR through tensorflow-datasets: a thin builder over our own reader, and the way back."""

import functools
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from arobust.data.datasets.cifar import IMAGE_SHAPE, Cifar, read_cifar
from arobust.data.formats import tfds_directory
from arobust.data.split import Split, SplitName


def read(cifar: Cifar, version: Path, split: SplitName) -> Split:
    """Reads a split from the TFDS directory `version`, and undoes TFDS's shuffling of the examples."""
    shards, _ = tfds_directory.describe(version, cifar.tfds_name, split)
    decode = functools.partial(_decode, cifar)
    examples = [each for shard in shards for each in tfds_directory.read_shard(shard, shards[shard], decode).values()]
    _, images, labels = zip(*sorted(examples, key=lambda example: example[0]), strict=True)
    return Split(np.stack(images), np.array(labels, np.int32), cifar.class_names, tfds_directory.read_notes(version))


def download_and_prepare(cifar: Cifar, root: Path) -> Path:
    """Prepares the data set under `root` as the stock builder would, and returns its version's folder."""

    def read_archive(archive: Path) -> tfds_directory.BuilderFactory:
        return functools.partial(_builder, cifar, {split: read_cifar(cifar, archive, split) for split in cifar.batches})

    return tfds_directory.download_and_prepare(cifar.title, cifar.download, root, read_archive)


def _decode(cifar: Cifar, features: Any) -> tuple[int, np.ndarray, int]:
    """Returns an example's official position (from an id such as "test_00042"), its image and its label."""
    if "id" not in features:
        raise ValueError("its examples lack an id")
    position = int(features["id"].bytes_list.value[0].rpartition(b"_")[2])
    content, label = tfds_directory.image_and_label(features, len(cifar.class_names))
    with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
        if image.size != IMAGE_SHAPE[:2]:
            raise ValueError(f"it has an image of {image.width}x{image.height} pixels")
        return position, np.asarray(image.convert("RGB")), label


def _builder(cifar: Cifar, splits: Mapping[SplitName, Split], data_dir: Path) -> Any:
    """The stock builder's name, version, features and keys, without its need for TensorFlow."""
    import tensorflow_datasets as tfds

    superclass = {name: group for group, names in cifar.superclasses.items() for name in names}
    stock: Any = tfds.builder_cls(cifar.tfds_name)
    with tfds.core.registered.skip_registration():

        class Builder(stock):
            name = cifar.tfds_name

            def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
                self.info.features["label"].names = cifar.class_names
                if superclass:
                    self.info.features["coarse_label"].names = tuple(cifar.superclasses)
                return {split: self._generate_examples(split) for split in splits}

            def _generate_examples(self, split: SplitName) -> Iterator[tuple[int, dict[str, Any]]]:
                data = splits[split]
                for index, label in enumerate(data.labels):
                    image = Image.fromarray(data.images[index])  # TFDS encodes arrays with TensorFlow
                    example = {"id": f"{split}_{index:05d}", "image": image, "label": int(label)}
                    if superclass:
                        example["coarse_label"] = superclass[cifar.class_names[label]]
                    yield index, example

    return Builder(data_dir=data_dir)
