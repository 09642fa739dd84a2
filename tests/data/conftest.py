"""Keeps every test here away from the real download and from the user's own TFDS directory and cache."""

import http.server
import socket
import threading

import pytest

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
        yield


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if server.fault == "silent":
            server.finished.wait()
        elif server.fault == "404" or self.path != f"/{server.archive}":
            self.send_error(404)
        else:
            self.send_response(200)
            self.send_header("Content-Length", str(len(server.body)))
            self.end_headers()
            self.wfile.write(server.body[:1000] if server.fault else server.body)
            if server.fault == "stall":
                server.finished.wait()

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(_offline, monkeypatch):
    """A loopback server of the miniature archive. Set `archive` and `body`, or `fault`: silent, 404, cut or stall."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.body, server.fault = archive_bytes(binary_files()), None
        server.archive = ARCHIVE
        server.requests, server.finished = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AROBUST_DATA_MIRROR", server.url + "/")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()
