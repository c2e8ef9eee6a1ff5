import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from egowatch.errors import EgowatchError


def test_only_complete_downloads_are_cached(read_events, elliptic_directory, tmp_path, monkeypatch):
    for path in elliptic_directory.iterdir():
        with zipfile.ZipFile(tmp_path / f"{path.name}.zip", "w") as archive:
            archive.write(path, path.name)
    classes_zip = tmp_path / "elliptic_txs_classes.csv.zip"
    complete_bytes = classes_zip.read_bytes()
    classes_zip.write_bytes(complete_bytes[:100])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("EGOWATCH_ELLIPTIC_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        with pytest.raises(EgowatchError, match=r"cannot download .*classes"):
            read_events("elliptic")
        classes_zip.write_bytes(complete_bytes)
        assert read_events("elliptic") == read_events(elliptic_directory)
        classes_zip.unlink()
        assert read_events("elliptic") == read_events(elliptic_directory)
        server.shutdown()
