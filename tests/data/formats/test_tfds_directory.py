import dataclasses
import hashlib
import json
import logging
import socket
import sys
import threading
import time

import numpy as np
import pytest

from arobust.data import load_split
from arobust.data.datasets import cifar_tfds, download
from arobust.data.datasets.cifar import CIFAR10
from arobust.errors import UserError
from tests.data.helpers import (
    ARCHIVE,
    IMAGES,
    LABELS,
    ROWS,
    archive_bytes,
    assert_is_miniature,
    binary_files,
    convert_to_tfrecord,
    write_folder,
)


def load_test(path):
    return load_split("cifar10", str(path), "test")


@pytest.fixture
def version(mirror, tmp_path):
    load_test(tmp_path)
    return tmp_path / "cifar10" / "3.0.2"


def test_first_use_downloads_once_and_agrees_with_the_files(mirror, tmp_path, capfd, caplog):
    caplog.set_level(logging.INFO)
    folder = write_folder(tmp_path / "files", binary_files())
    for split in ("test", "train"):
        data = load_split("cifar10", "", split)
        assert_is_miniature(data, split)
        assert data.fingerprint() == load_split("cifar10", str(folder), split).fingerprint()
        assert "came from a mirror" in data.notes[0]
    assert mirror.requests == [f"/{ARCHIVE}"]
    assert [path.name for path in (tmp_path / "default").iterdir()] == ["cifar10"]
    assert "tensorflow" not in sys.modules
    assert capfd.readouterr() == ("", f"Preparing CIFAR-10 in {tmp_path / 'default'}. This is done once.\n")
    assert not caplog.records


def test_tfds_itself_reads_what_we_prepare(version, tmp_path):
    import tensorflow_datasets as tfds

    source = tfds.data_source("cifar10", split="test", data_dir=tmp_path, download=False)
    examples = sorted(source, key=lambda example: example["id"])
    np.testing.assert_array_equal([example["image"] for example in examples], IMAGES[ROWS["test"]])
    np.testing.assert_array_equal([example["label"] for example in examples], LABELS[ROWS["test"]])


def test_any_level_of_a_prepared_directory_without_training_files(version, mirror):
    next(version.glob("*-train.*")).unlink()
    (version.parent / "incomplete.X_3.0.2").mkdir()
    for path in (version, version.parent, version.parent.parent):
        assert_is_miniature(load_test(path), "test")
    assert len(mirror.requests) == 1
    with pytest.raises(UserError, match=r"cifar10-train.* is missing"):
        load_split("cifar10", str(version), "train")


@pytest.mark.parametrize("old", [False, True])
def test_tfrecord(version, old):
    convert_to_tfrecord(version)
    if old:  # Early releases had one format and one naming scheme, and recorded neither.
        info = json.loads((version / "dataset_info.json").read_text())
        del info["fileFormat"]
        for split in info["splits"]:
            del split["filepathTemplate"]
        (version / "dataset_info.json").write_text(json.dumps(info))
    for split in ("train", "test"):
        assert_is_miniature(load_split("cifar10", str(version), split), split)


@pytest.mark.parametrize("tfrecord", [False, True])
@pytest.mark.parametrize("size", [0, 5, 5000])
def test_a_truncated_shard_is_named(version, tfrecord, size):
    if tfrecord:
        convert_to_tfrecord(version)
    shard = next(version.glob("*-test.*"))
    shard.write_bytes(shard.read_bytes()[:size])
    with pytest.raises(UserError, match=f"Cannot read .*{shard.name}"):
        load_test(version)


def test_wrong_or_damaged_metadata(version):
    info = version / "dataset_info.json"
    info.write_text(info.read_text().replace('"cifar10"', '"cifar100"'))
    with pytest.raises(UserError, match="holds cifar100, not cifar10"):
        load_test(version)
    info.write_text("{")
    with pytest.raises(UserError, match=r"Delete .*3\.0\.2"):
        load_test(version)


def test_a_process_that_finishes_second_uses_the_first_ones_copy(version, tmp_path):
    assert cifar_tfds.download_and_prepare(CIFAR10, tmp_path) == version
    assert_is_miniature(load_test(tmp_path), "test")


def assert_download_fails(folder, reason):
    start = time.monotonic()
    with pytest.raises(UserError, match=reason) as caught:
        load_test(folder)
    assert time.monotonic() - start < 5
    message = str(caught.value)
    assert "--config.data.dir" in message and "--config=quickstart" in message
    assert len(message.splitlines()) == 3
    assert not any(folder.iterdir())


def test_refused(tmp_path):
    assert_download_fails(tmp_path, "refused")


@pytest.mark.parametrize(("hang", "reason"), [(0, "not known"), (10, "no answer")])
def test_no_dns(tmp_path, monkeypatch, hang, reason):
    finished = threading.Event()

    def lookup(*args, **kwargs):
        finished.wait(hang)
        raise socket.gaierror("Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    assert_download_fails(tmp_path, reason)
    finished.set()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("404", "404"), ("silent", "no answer"), ("cut", "closed after 1,000"), ("stall", "timed out")],
)
def test_a_failed_download_does_not_block_the_next(mirror, tmp_path, monkeypatch, fault, reason):
    mirror.fault = fault
    with monkeypatch.context() as patch:
        patch.setattr(download, "TIMEOUT_SECONDS", 0.5)
        assert_download_fails(tmp_path, reason)
    mirror.fault = None
    assert_is_miniature(load_test(tmp_path), "test")


@pytest.mark.parametrize(
    ("body", "reason"),
    [(b"<html>Sign in</html>", "not a .tar.gz"), (archive_bytes({"readme": b"hi"}), "lacks data_batch_1")],
    ids=["page", "other archive"],
)
def test_a_wrong_file(mirror, tmp_path, body, reason):
    mirror.body = body
    assert_download_fails(tmp_path, reason)


def test_the_publishers_file_must_match_its_checksum_and_size(mirror, tmp_path, monkeypatch):
    monkeypatch.delenv("AROBUST_DATA_MIRROR")
    file = download.Download(mirror.url, ARCHIVE, len(mirror.body), hashlib.sha256(mirror.body).hexdigest())
    assert download.fetch(file, tmp_path / "file") == ()
    assert (tmp_path / "file").read_bytes() == mirror.body
    with pytest.raises(download.DownloadError, match="checksum"):
        download.fetch(dataclasses.replace(file, sha256="0" * 64), tmp_path / "file")
    with pytest.raises(download.DownloadError, match="far larger"):
        download.fetch(dataclasses.replace(file, size=10), tmp_path / "file")


def test_address_and_checksum_are_those_that_tfds_records():
    import tensorflow_datasets as tfds

    file = CIFAR10.download
    recorded = tfds.builder_cls("cifar10").url_infos[f"{file.base_url}/{file.name}"]
    assert (recorded.size, recorded.checksum) == (file.size, file.sha256)
