import base64
import dataclasses
import hashlib
import logging
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from arobust.data import load_split
from arobust.data.datasets import download, imagenette, resumable_transfer
from arobust.data.datasets.cifar_editions import CIFAR10, CIFAR100
from arobust.errors import UserError
from tests.data.helpers import ARCHIVE, archive_bytes, assert_is_miniature, binary_files, visible, write_folder

PARTIAL = f"{ARCHIVE}.part"


def load_test(path):
    return load_split("cifar10", str(path), "test")


def assert_finishes(mirror, folder):
    assert_is_miniature(load_test(folder), "test")
    assert (visible(folder), (folder / ARCHIVE).read_bytes()) == ([ARCHIVE], mirror.body)


def assert_fails_and_keeps_nothing(folder, reason):
    with pytest.raises(UserError, match=reason) as caught:
        load_test(folder)
    message = str(caught.value)
    assert "--config.data.dir" in message and "--config=quickstart" in message
    assert len(message.splitlines()) == 3
    assert visible(folder) == []


@pytest.fixture
def published(mirror, monkeypatch):
    """The loopback server's file as if it were the publisher's, to be given to `download.fetch` directly."""
    monkeypatch.delenv("AROBUST_DATA_MIRROR")
    return download.Download(mirror.url, ARCHIVE, len(mirror.body), hashlib.sha256(mirror.body).hexdigest())


def fetch(file, folder):
    return download.fetch("Data", file, folder, check=lambda archive: pytest.fail("Only a mirror's file is inspected."))


def test_first_use_downloads_once_and_keeps_the_archive(mirror, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    for split in ("test", "train"):
        data = load_split("cifar10", "", split)
        assert_is_miniature(data, split)
        assert "came from a mirror" in data.warnings[0]
    assert (mirror.starts, visible(tmp_path / "default")) == ([0], [ARCHIVE])
    source = "the mirror in AROBUST_DATA_MIRROR"
    assert caplog.messages == [f"Downloading CIFAR-10 (170 MB) from {source} into {tmp_path / 'default'}."]
    write_folder(tmp_path / "default", {ARCHIVE: archive_bytes(binary_files(), mode="w")})
    assert not any("mirror" in note for note in load_test("").warnings)


def test_stalls_drops_and_server_errors_cost_no_byte_twice(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(resumable_transfer, "FIRST_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(resumable_transfer, "TIMEOUT_SECONDS", 1)
    mirror.script = [503, "stall", "drop", "silent", 429, "redirect", "drop"]
    assert_finishes(mirror, tmp_path)
    assert mirror.starts == [0, 0, 1000, 2000, 2000, 2000, 2000, 3000]
    assert mirror.sent == len(mirror.body)


def test_a_download_that_has_begun_may_pause_for_longer(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(resumable_transfer, "FIRST_TIMEOUT_SECONDS", 0.4)
    mirror.script = ["drop", "pause"]
    assert_finishes(mirror, tmp_path)
    assert mirror.starts[-1] == 1000


def test_failures_are_endured_for_as_long_as_bytes_arrive(mirror, tmp_path):
    mirror.script = ["drop", *[503] * 9] * 3 + ["drop"] * 30
    assert_finishes(mirror, tmp_path)
    assert mirror.sent == len(mirror.body)


def test_the_next_call_continues_a_failed_download(mirror, tmp_path):
    mirror.script, mirror.afterwards = ["drop", "drop"], 503
    with pytest.raises(UserError, match=r"(?s)503.*2,000 bytes received are kept"):
        load_test(tmp_path)
    assert visible(tmp_path) == [PARTIAL]
    mirror.afterwards = "whole"
    assert_finishes(mirror, tmp_path)
    assert (mirror.starts[-1], mirror.sent) == (2000, len(mirror.body))


@pytest.mark.parametrize("announces_length", [False, True])
@pytest.mark.parametrize("honours_range", [False, True])
def test_servers_that_ignore_range_or_announce_no_length(mirror, tmp_path, honours_range, announces_length):
    mirror.script, mirror.honours_range, mirror.announces_length = ["drop"], honours_range, announces_length
    assert_finishes(mirror, tmp_path)
    assert mirror.starts[:2] == [0, 1000]


def test_a_server_that_only_repeats_itself_is_given_up(mirror, tmp_path):
    mirror.afterwards, mirror.honours_range = "drop", False
    with pytest.raises(UserError, match="closed after 1,000"):
        load_test(tmp_path)
    assert len(mirror.starts) == 1 + 10


@pytest.mark.parametrize("honours_range", [False, True])
@pytest.mark.parametrize("size", [500, 500_000])
def test_a_part_of_another_file_is_replaced(mirror, tmp_path, size, honours_range):
    mirror.honours_range = honours_range
    assert_finishes(mirror, write_folder(tmp_path, {PARTIAL: b"x" * size}))


def test_a_complete_part_needs_no_request(mirror, published, tmp_path):
    archive = fetch(published, write_folder(tmp_path, {PARTIAL: mirror.body}))
    assert (archive.read_bytes(), mirror.starts) == (mirror.body, [])


def test_simultaneous_loads_share_one_download(mirror, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    mirror.script = ["pause"]
    with ThreadPoolExecutor(3) as pool:
        for data in pool.map(load_test, [tmp_path] * 3):
            assert_is_miniature(data, "test")
    assert mirror.starts == [0]
    assert "Waiting for another process" in caplog.text


def test_a_mirror_may_be_a_local_folder(tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "mirror", {ARCHIVE: archive_bytes(binary_files())})
    monkeypatch.setenv("AROBUST_DATA_MIRROR", folder.as_uri())
    assert_is_miniature(load_test(""), "test")


def test_a_refused_connection(tmp_path):
    assert_fails_and_keeps_nothing(tmp_path, "refused")


def test_a_mirror_that_is_no_url(tmp_path, monkeypatch):
    monkeypatch.setenv("AROBUST_DATA_MIRROR", "no address")
    assert_fails_and_keeps_nothing(tmp_path, "not a usable URL")


@pytest.mark.parametrize(
    ("url", "behaviour"),
    [
        ("http://{host}/t/{token}", 404),
        ("http://me:{token}@{host}/?key={token}", 503),
        ("http://{host}/{token}?key={token}", "redirect"),
        ("http://{host}/{token}", "echo"),
        ("http://{host}/a b/{token}", 404),
        ("http://127.0.0.1:{token}/", 404),
        ("{host}/{token}", 404),
        ("{token}/data", 404),
        ("{folder}/{token}", 404),
    ],
)
def test_a_failure_shows_no_secret_of_the_mirror(mirror, tmp_path, monkeypatch, caplog, url, behaviour):
    caplog.set_level(logging.DEBUG)
    token, mirror.afterwards = "SECRET-123", behaviour
    parts = {"host": mirror.url.removeprefix("http://"), "folder": tmp_path.as_uri(), "token": token}
    monkeypatch.setenv("AROBUST_DATA_MIRROR", url.format(**parts))
    with pytest.raises(UserError, match="from the mirror in AROBUST_DATA_MIRROR failed") as caught:
        load_test(tmp_path)
    stored = [f"{path} {path.read_bytes()}" for path in tmp_path.iterdir()]
    assert token not in "".join([*traceback.format_exception(caught.value), caplog.text, *stored])


def test_a_mirror_gets_its_password_and_query(mirror, tmp_path, monkeypatch):
    mirror.archive = f"data/{ARCHIVE}?key=1"
    monkeypatch.setenv("AROBUST_DATA_MIRROR", mirror.url.replace("//", "//me:p%40ss@") + "/data?key=1")
    assert_finishes(mirror, tmp_path)
    assert mirror.login == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_a_silent_server_is_given_up_soon(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(resumable_transfer, "FIRST_TIMEOUT_SECONDS", 0.1)
    mirror.afterwards = "silent"
    assert_fails_and_keeps_nothing(tmp_path, "timed out")


@pytest.mark.parametrize(("status", "requests"), [(404, 1), (503, 3), (416, 1)])
def test_a_server_that_sends_nothing_is_given_up_soon(mirror, tmp_path, status, requests):
    mirror.afterwards = status
    assert_fails_and_keeps_nothing(tmp_path, str(status))
    assert len(mirror.starts) == requests


@pytest.mark.parametrize(
    ("body", "reason"),
    [(b"<html>Sign in</html>", "not a .tar.gz"), (archive_bytes({"readme": b"hi"}), "lacks data_batch_1")],
    ids=["page", "other archive"],
)
def test_a_wrong_file(mirror, tmp_path, body, reason):
    mirror.body = body
    assert_fails_and_keeps_nothing(tmp_path, reason)


def test_a_dangling_link_to_the_archive_is_not_overwritten(mirror, tmp_path):
    (tmp_path / ARCHIVE).symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match="unmounted, which does not exist"):
        load_test(tmp_path)
    assert mirror.starts == []


def test_the_publishers_file_must_match_its_checksum_and_size(mirror, published, tmp_path):
    with pytest.raises(UserError, match="published checksum"):
        fetch(dataclasses.replace(published, sha256="0" * 64), tmp_path)
    with pytest.raises(UserError, match="far larger"):
        fetch(dataclasses.replace(published, size=10), tmp_path)
    assert visible(tmp_path) == []
    archive = fetch(published, tmp_path)
    assert (archive.read_bytes(), download.notes(archive)) == (mirror.body, [])


@pytest.mark.parametrize(
    ("name", "file"),
    [("cifar10", CIFAR10.download), ("cifar100", CIFAR100.download), ("imagenette", imagenette.DOWNLOAD)],
)
def test_addresses_and_checksums_are_those_that_tfds_records(name, file):
    import tensorflow_datasets as tfds

    recorded = tfds.builder_cls(name).url_infos[f"{file.base_url}/{file.name}"]
    assert (recorded.size, recorded.checksum) == (file.size, file.sha256)
