"""Downloads, against a server on loopback."""

import runpy
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pooch
import pytest
from conftest import ROOT, voc_xml

from fgnb import UserError
from fgnb.data.benchmarks import BENCHMARKS
from fgnb.data.download import Archive, fetch
from fgnb.data.sources import open_data


@pytest.fixture
def serve(tmp_path):
    """Packs files, by their names in the archive, and gives the archive's address and sum."""
    site = tmp_path / "site"
    site.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def pack(members, name="set.tgz"):
        if name.endswith(".zip"):
            with zipfile.ZipFile(site / name, "w") as archive:
                for member, text in members.items():
                    archive.writestr(member, text)
        else:
            with tarfile.open(site / name, "w:gz") as archive:
                for member, text in members.items():
                    (site / "member").write_text(text)
                    archive.add(site / "member", member)
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return Archive(url, pooch.file_hash(site / name))

    yield pack
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("fault", ["sum", "address", "member"])
def test_a_failed_download_leaves_no_folder(serve, tmp_path, fault):
    sound = serve({"set/a": "a"}, "first.zip")
    url, checksum, _ = serve({"../../escaped" if fault == "member" else "set/b": "b"})
    faulty = Archive(url + "x" * (fault == "address"), "0" * 64 if fault == "sum" else checksum)
    with pytest.raises(UserError, match="Cannot fetch"):
        fetch([sound, faulty], tmp_path / "data", "set")
    assert {file.name for file in (tmp_path / "data").iterdir()} <= {"first.zip", "set.tgz"}
    assert not (tmp_path / "escaped").exists()


def voc_members(year):
    files = {"Annotations/a.xml": voc_xml([("cat", [0, 0, 5, 5], False)]), "JPEGImages/a.jpg": ""}
    return {f"VOCdevkit/VOC{year}/{name}": text for name, text in files.items()}


CUB_LISTS = ["images", "classes", "image_class_labels", "train_test_split"]
MEMBERS = {
    "cub": {f"CUB_200_2011/{name}.txt": "1 1" for name in CUB_LISTS},
    "voc2007": voc_members(2007),
    "voc2012": voc_members(2012),
    "coco2014": {
        "annotations/instances_val2014.json": '{"images": [], "categories": []}',
        "train2014/a.jpg": "",
        "val2014/b.jpg": "",
    },
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_script_unpacks_and_refuses_less_than_the_whole_set(
    name, serve, tmp_path, monkeypatch
):
    benchmark, members, local = BENCHMARKS[name], list(MEMBERS[name].items()), []
    for index, (url, _, under) in enumerate(benchmark.archives):
        share = dict(members[index :: len(benchmark.archives)])
        local.append(serve(share, url.rsplit("/", 1)[-1])._replace(under=under))
    monkeypatch.setitem(BENCHMARKS, name, benchmark._replace(archives=local))
    monkeypatch.setattr("sys.argv", ["script"])
    with pytest.raises(SystemExit, match="not the whole set"):
        runpy.run_path(str(ROOT / "data_scripts" / f"{name}.py"), run_name="__main__")
    root = open_data(name).root
    assert root == tmp_path / "data" / benchmark.folder
    assert sum(file.is_file() for file in root.rglob("*")) == len(members)
