"""CIFAR through tensorflow-datasets: a thin builder over our own reader, and the way back."""

import functools
import io
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from arobust.data import prepared
from arobust.data.cifar import IMAGE_SHAPE, Cifar, read_cifar
from arobust.data.download import DownloadError, fetch
from arobust.data.split import Split, SplitName
from arobust.errors import UserError


def read(cifar: Cifar, version: Path, split: SplitName) -> Split:
    """A split of a prepared directory, put back in the official order."""
    examples = prepared.read_examples(version, cifar.tfds_name, split, functools.partial(_decode, cifar))
    if not examples:
        raise UserError(f"The {split} split in {version} is empty. Delete that folder to prepare it again.")
    _, images, labels = zip(*sorted(examples, key=lambda example: example[0]), strict=True)
    return Split(
        np.stack(images), np.array(labels, np.int32), cifar.class_names, prepared.read_notes(version)
    )


def download_and_prepare(cifar: Cifar, root: Path) -> Path:
    """Prepares the data set under `root` as the stock builder would, and returns its version's folder."""
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".arobust-download-", dir=root) as name:
        scratch = Path(name)
        archive = scratch / cifar.download.name
        try:
            notes = fetch(cifar.download, archive)
            splits = {split: read_cifar(cifar, archive, split) for split in cifar.batches}
        except (DownloadError, UserError) as error:
            reason = str(error).partition("\n")[0].replace(str(archive), archive.name).rstrip(".")
            raise UserError(
                f"{cifar.title} is not in {root}, and downloading {cifar.download.url} failed: {reason}.\n"
                "If you have a copy (a folder, a .tar.gz or a TFDS directory), pass --config.data.dir=PATH.\n"
                "To try arobust without a download, use --config=quickstart."
            ) from error
        print(f"Preparing {cifar.title} in {root}. This is done once.", file=sys.stderr)
        return prepared.prepare(functools.partial(_builder, cifar, splits), scratch, root, notes)


def _decode(cifar: Cifar, features: Any) -> tuple[int, np.ndarray, int]:
    """An example's official position (from an id such as "test_00042"), image and label."""
    if not all(key in features for key in ("id", "image", "label")):
        raise ValueError("its examples lack an id, an image or a label")
    position = int(features["id"].bytes_list.value[0].rpartition(b"_")[2])
    label = features["label"].int64_list.value[0]
    if not 0 <= label < len(cifar.class_names):
        raise ValueError(f"it has the label {label}, outside 0 to {len(cifar.class_names) - 1}")
    with Image.open(io.BytesIO(features["image"].bytes_list.value[0]), formats=["PNG"]) as image:
        if image.size != IMAGE_SHAPE[:2]:
            raise ValueError(f"it has an image of {image.width}x{image.height} pixels")
        return position, np.asarray(image.convert("RGB")), label


def _builder(cifar: Cifar, splits: Mapping[SplitName, Split], data_dir: Path) -> Any:
    """The stock builder's name, version, features and keys, without its need for TensorFlow."""
    import tensorflow_datasets as tfds

    stock: Any = tfds.builder_cls(cifar.tfds_name)
    with tfds.core.registered.skip_registration():

        class Builder(stock):
            name = cifar.tfds_name

            def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
                self.info.features["label"].names = cifar.class_names
                return {split: self._generate_examples(split) for split in splits}

            def _generate_examples(self, split: SplitName) -> Iterator[tuple[int, dict[str, Any]]]:
                data = splits[split]
                for index, label in enumerate(data.labels):
                    image = Image.fromarray(data.images[index])  # TFDS encodes arrays with TensorFlow
                    yield index, {"id": f"{split}_{index:05d}", "image": image, "label": int(label)}

    return Builder(data_dir=data_dir)
