"""Loads CIFAR-10 or CIFAR-100 from whichever copy is on disk, and downloads it if there is none."""

import functools
from pathlib import Path

from arobust.data.datasets import cifar_tfds, download
from arobust.data.datasets.cifar_editions import Cifar, difference_notes, read_cifar
from arobust.data.formats import tfds_directory
from arobust.data.split import Split, SplitName


def load_cifar(cifar: Cifar, path: Path, split: SplitName) -> Split:
    """Loads a split from `path`, with notes on how it differs from the official one."""
    data = _find_and_read(cifar, path, split)
    return data.with_notes(*difference_notes(cifar, data, split))


def _find_and_read(cifar: Cifar, path: Path, split: SplitName) -> Split:
    """Tries the places that may hold the data, fastest to read first."""
    if path.is_file():
        return _read_archive(cifar, path, split)
    folders = [path, *(path / name for name in cifar.folders)]
    for folder in folders:
        if any(all((folder / name).is_file() for name in names) for names in cifar.editions(split)):
            return read_cifar(cifar, folder, split)
    for name in cifar.archives:
        if (path / name).is_file():
            return _read_archive(cifar, path / name, split)
    if version := tfds_directory.find(path, cifar.tfds_name):
        return cifar_tfds.read(cifar, version, split)
    # Part of a copy is a mistake to report (reading it names the missing files), not a reason to download.
    files = [name for each in cifar.batches for names in cifar.editions(each) for name in names]
    for folder in folders:
        if (folder.name in cifar.folders and folder.is_dir()) or any((folder / f).is_file() for f in files):
            return read_cifar(cifar, folder, split)
    archive = download.fetch(cifar.title, cifar.download, path, functools.partial(_check_archive, cifar))
    return _read_archive(cifar, archive, split)


def _read_archive(cifar: Cifar, archive: Path, split: SplitName) -> Split:
    return read_cifar(cifar, archive, split).with_notes(*download.notes(archive))


def _check_archive(cifar: Cifar, archive: Path) -> None:
    for split in cifar.batches:
        read_cifar(cifar, archive, split)
