import hashlib
import http.server
import io
import random
import tarfile
import threading
import zipfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from driving import launcher

from launcher.data.download import Archive, fetch
from launcher.errors import RequestError

PHOTO = random.Random(0).randbytes(5000)


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.content`, but breaks off each response after as many bytes as the next of `server.budgets`."""

    def do_GET(self):
        server = self.server
        start = int(self.headers["Range"][6:-1]) if server.ranges else 0
        server.starts.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(server.content) - start))
        self.end_headers()
        self.wfile.write(server.content[start:][: server.budgets.pop(0) if server.budgets else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.starts, server.budgets, server.ranges = [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def serve_archive(server, suffix, *names):
    """Make the server offer a zip or tgz with files of these names, and return its Archive."""
    content = io.BytesIO()
    if suffix == "zip":
        with zipfile.ZipFile(content, "w") as zipped:
            for name in names:
                zipped.writestr(name, PHOTO)
    else:
        with tarfile.open(fileobj=content, mode="w:gz") as tar:
            (link := tarfile.TarInfo("set/train/link")).type, link.linkname = tarfile.SYMTYPE, "../../.."
            tar.addfile(link)
            for name in names:
                (member := tarfile.TarInfo(name)).size = len(PHOTO)
                tar.addfile(member, io.BytesIO(PHOTO))
    server.content = content.getvalue()
    return Archive(f"{server.url}/set.{suffix}", hashlib.md5(server.content).hexdigest(), ("set/train",))


def fetch_quietly(archive):
    return fetch(archive, Path("data"), None, lambda *_: nullcontext(lambda count: None))


@pytest.mark.parametrize("suffix", ["tgz", "zip"])
def test_a_broken_download_continues_where_it_stopped_even_in_a_later_command(suffix, server):
    archive = serve_archive(server, suffix, "set/train/a/1.jpg", "set/README")
    server.budgets = [1000, 500, 0, 0, 0]
    with pytest.raises(RequestError, match="The same command continues"):
        fetch_quietly(archive)
    assert fetch_quietly(archive) and not fetch_quietly(archive) and server.starts == [0, 1000, 1500, 1500, 1500, 1500]
    assert sorted(path.name for path in Path("data").rglob("*") if path.is_file()) == ["1.jpg", f"set.{suffix}.fetched"]
    assert Path("data/train/a/1.jpg").read_bytes() == PHOTO


def test_a_folder_with_other_files_is_left_alone(server):
    Path("data/train/mine").mkdir(parents=True)
    with pytest.raises(RequestError, match="Give another folder"):
        fetch_quietly(serve_archive(server, "tgz", "set/train/1.jpg"))


def test_a_server_without_ranges_starts_over(server):
    server.ranges, server.budgets = False, [1000]
    assert fetch_quietly(serve_archive(server, "tgz", "set/train/1.jpg"))
    assert Path("data/train/1.jpg").read_bytes() == PHOTO


@pytest.mark.parametrize("suffix", ["tgz", "zip"])
def test_nothing_is_unpacked_outside_the_folder(suffix, server, tmp_path):
    for name in ("../../../outside", str(tmp_path / "outside")):
        with pytest.raises(RequestError, match="outside"):
            fetch_quietly(serve_archive(server, suffix, "set/train/1.jpg", name))
        assert not Path("outside").exists() and not Path("data/train").exists()
        Path(f"data/.archives/set.{suffix}").unlink()


def test_a_mirror_with_other_bytes_is_refused(server):
    serve_archive(server, "tgz", "imagenette2/train/1.jpg")
    stderr = launcher("data", "fetch", "Imagenette", "data", "--mirror", server.url, status=2).stderr
    assert "imagenette2.tgz does not have its published checksum" in stderr and not Path("data/train").exists()
