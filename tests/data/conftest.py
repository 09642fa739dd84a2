"""Keeps every test here away from the real download and from the user's own TFDS directory and cache."""

import http.server
import socket
import threading

import pytest

from arobust.data.datasets import resumable_transfer
from tests.data.helpers import ARCHIVE, archive_bytes, binary_files


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """Unless a test asks for `mirror`, downloads go to a port that we hold and that refuses them."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AROBUST_DATA_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "default"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(resumable_transfer, "FIRST_WAIT_SECONDS", 0)
        yield


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        asked = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        server.starts.append(asked)
        server.login = self.headers["Authorization"]
        behaviour = server.script.pop(0) if server.script else server.afterwards
        start, size = asked if server.honours_range else 0, len(server.body)
        if behaviour == "silent":
            server.finished.wait()
        elif behaviour == "echo":
            self.send_error(403, f"No access to {self.path}")
        elif behaviour == "redirect":
            self.send_response(302)
            self.send_header("Location", self.path)
            self.end_headers()
        elif isinstance(behaviour, int) or self.path != f"/{server.archive}":
            self.send_error(behaviour if isinstance(behaviour, int) else 404)
        elif start >= size:
            self.send_error(416)
        else:
            self.send_response(206 if start else 200)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
            if server.announces_length:
                self.send_header("Content-Length", str(size - start))
            self.end_headers()
            self._send_body(server.body[start:], behaviour)

    def _send_body(self, body, behaviour):
        self.server.sent += len(body if behaviour in ("whole", "pause") else body[:1000])
        self.wfile.write(body[:1000])
        if behaviour == "stall":
            self.server.finished.wait()
        elif behaviour != "drop":
            self.server.finished.wait(0.5 if behaviour == "pause" else 0)
            self.wfile.write(body[1000:])

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(_offline, monkeypatch):
    """A loopback server of `body` under the name `archive`, which records each request's first byte in `starts`.

    It treats requests as `script` lists, and then as `afterwards` says: "whole", "silent", "redirect", an HTTP status,
    "echo" (an error that quotes the path), or after 1,000 bytes "pause" (half a second), "stall" (for good) or "drop".
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.archive, server.body = ARCHIVE, archive_bytes(binary_files())
        server.script, server.afterwards = [], "whole"
        server.honours_range = server.announces_length = True
        server.starts, server.sent, server.finished = [], 0, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AROBUST_DATA_MIRROR", server.url + "/")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()
