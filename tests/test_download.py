"""Downloads, against a server on loopback."""

import runpy
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pooch
import pytest
from conftest import ROOT

from fgnb import UserError
from fgnb.data import cub
from fgnb.data.download import fetch_archive


@pytest.fixture
def serve(tmp_path):
    """Packs files, by their names in the archive, and gives the archive's address and sum."""
    site = tmp_path / "site"
    site.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def pack(members):
        with tarfile.open(site / "set.tgz", "w:gz") as archive:
            for name, text in members.items():
                (site / "member").write_text(text)
                archive.add(site / "member", name)
        return f"http://127.0.0.1:{server.server_port}/set.tgz", pooch.file_hash(site / "set.tgz")

    yield pack
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("fault", ["sum", "address", "member"])
def test_a_failed_download_leaves_no_folder(serve, tmp_path, fault):
    url, checksum = serve({"set/a": "a", "../../escaped" if fault == "member" else "set/b": "b"})
    with pytest.raises(UserError, match="Cannot fetch"):
        fetch_archive(
            url + "x" if fault == "address" else url,
            "0" * 64 if fault == "sum" else checksum,
            tmp_path / "data" / "set",
        )
    assert {file.name for file in (tmp_path / "data").iterdir()} <= {"set.tgz"}
    assert not (tmp_path / "escaped").exists()


def test_the_cub_script_unpacks_and_refuses_less_than_the_whole_set(serve, tmp_path, monkeypatch):
    lists = ["images", "classes", "image_class_labels", "train_test_split"]
    url, checksum = serve({f"{cub.FOLDER}/{name}.txt": "1 1" for name in lists})
    monkeypatch.setattr(cub, "URL", url)
    monkeypatch.setattr(cub, "CHECKSUM", checksum)
    monkeypatch.setattr("sys.argv", ["cub.py"])
    with pytest.raises(SystemExit, match="not the whole set"):
        runpy.run_path(str(ROOT / "data_scripts" / "cub.py"), run_name="__main__")
    assert (tmp_path / "data" / cub.FOLDER / "images.txt").read_text() == "1 1"
