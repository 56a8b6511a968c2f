"""Downloads, against a server on loopback."""

import hashlib
import random
import runpy
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from pathlib import Path

import pytest
from conftest import ROOT, voc_xml
from PIL import Image
from scipy.io import savemat

from fgnb import UserError
from fgnb.data.benchmarks import download, layouts
from fgnb.data.benchmarks.download import ARCHIVES, Archive, fetch
from fgnb.data.benchmarks.subsets import CUB40_CLASSES
from fgnb.data.sources import FOLDERS, open_data


def packed(members, name):
    """The bytes of an archive of that name."""
    file = BytesIO()
    members = {k: v.encode() if isinstance(v, str) else v for k, v in members.items()}
    if name.endswith(".mat"):
        return members[name]
    if name.endswith(".zip"):
        with zipfile.ZipFile(file, "w") as archive:
            for member, content in members.items():
                archive.writestr(member, content)
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            for member, content in members.items():
                entry = tarfile.TarInfo(member)
                entry.size = len(content)
                archive.addfile(entry, BytesIO(content))
    return file.getvalue()


@pytest.fixture
def serve():
    """Packs files, and gives the archive's address and sum. The server may answer badly."""
    site = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content, fault = site[self.path]
            if fault == "page":
                content = b"\n<!DOCTYPE html><p>Please log in</p>"
            self.send_response(404 if fault == "address" else 200)
            if fault != "drop unannounced":
                self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if "drop" in fault else content)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def pack(members, name="set.tgz", fault=""):
        site[f"/{name}"] = packed(members, name), fault
        md5 = hashlib.md5(site[f"/{name}"][0]).hexdigest()
        return Archive(f"http://127.0.0.1:{server.server_port}/{name}", md5)

    yield pack
    server.shutdown()
    server.server_close()


def visible(folder):
    return sorted(file.name for file in folder.iterdir() if file.suffix != ".lock")


@pytest.mark.parametrize("has_sum", [True, False])
@pytest.mark.parametrize("fault", ["address", "member", "page", "drop", "drop unannounced"])
def test_a_failed_download_leaves_nothing_that_looks_whole(serve, tmp_path, fault, has_sum, capsys):
    sound, home = serve({"set/a": "a"}, "first.zip"), tmp_path / "data"
    member = "../../escaped" if fault == "member" else "set/b"
    faulty = serve({member: random.Random(0).randbytes(50_000)}, fault=fault)
    cause = {"page": "web page", "member": "outside the destination"}.get(fault, "Cannot fetch")
    with pytest.raises(UserError, match=cause):
        fetch([sound, faulty if has_sum else faulty._replace(md5=None)], home, "set")
    if fault == "member" and has_sum:
        (home / "set.tgz").unlink()  # it had its sum, and was kept
    assert visible(home) == ["first.zip"] and not (tmp_path / "escaped").exists()
    assert visible(fetch([sound, serve({"set/b": "b"})], home, "set")) == ["a", "b"]
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("has_sum", [True, False])
@pytest.mark.parametrize("stop", [OSError(28, "No space left"), KeyboardInterrupt(), TypeError()])
def test_a_finished_download_outlives_a_failure_to_unpack(
    serve, tmp_path, monkeypatch, stop, has_sum
):
    def fail(*arguments):
        raise stop

    archive = serve({"set/a": "a"})
    archive = archive if has_sum else archive._replace(md5=None)
    with monkeypatch.context() as patch, pytest.raises((UserError, type(stop))):
        patch.setattr(download, "_untar", fail)
        fetch([archive], tmp_path, "set")
    serve({}, fault="address")  # the server no longer has it
    assert visible(fetch([archive], tmp_path, "set")) == ["a"]


def test_unpacking_makes_no_link(tmp_path):
    Path("note").write_text("hello")
    Path("link").symlink_to(tmp_path / "note")
    with tarfile.open("set.tgz", "w:gz") as archive:
        for name in ("note", "link"):
            archive.add(name, f"set/{name}")
    assert visible(fetch([Archive("set.tgz", None)], tmp_path, "set")) == ["note"]


def test_a_wrong_sum_is_refused(serve, tmp_path):
    with pytest.raises(UserError, match="its MD5 sum is"):
        fetch([serve({"set/a": "a"})._replace(md5="0" * 32)], tmp_path, "set")
    assert not visible(tmp_path)


def test_a_users_archives_are_used_and_never_changed(serve, tmp_path):
    first, second = (serve({f"set/{n}": n}, f"{n}.zip", "address") for n in "ab")
    mine = tmp_path / "b (1).zip"
    mine.write_bytes(packed({"set/b": "b"}, "b.zip"))
    second = second._replace(md5=hashlib.md5(mine.read_bytes()).hexdigest())
    (tmp_path / "a.zip").write_text("someone's own")
    with pytest.raises(UserError, match="Cannot use .*a.zip"):
        fetch([first, second], tmp_path, "set", [mine])
    assert (tmp_path / "a.zip").read_text() == "someone's own"
    assert visible(fetch([serve({"set/c": "c"}), second], tmp_path, "set", [mine])) == ["b", "c"]


def test_a_set_behind_a_login_asks_for_its_archive(command):
    assert "--archive" in command("download", "imagenet-loc")[1]


def matlab(**variables):
    savemat(file := BytesIO(), variables)
    return file.getvalue()


CAT = voc_xml([("cat", [0, 0, 5, 5], False)])
CAR = {"bbox_x1": 1, "bbox_y1": 1, "bbox_x2": 9, "bbox_y2": 9, "class": 1, "fname": "1.jpg"}
CARS, DOG = matlab(annotations=CAR), matlab(file_list="n01-pug/a.jpg")
CUB_LISTS = ["images", "classes", "image_class_labels", "train_test_split"]
AIR_LISTS = ["variant_trainval", "variant_test", "box"]
MEMBERS = {  # of each archive, in their order
    "cub": [{f"CUB_200_2011/{name}.txt": "1 1" for name in CUB_LISTS}],
    "aircraft": [{f"fgvc-aircraft-2013b/data/images_{n}.txt": "1 1 1 9 9" for n in AIR_LISTS}],
    "cars": [
        {"devkit/cars_meta.mat": matlab(class_names="van"), "devkit/cars_train_annos.mat": CARS},
        {"cars_test_annos_withlabels.mat": CARS},
        {"stanford-cars/cars_train/1.jpg": ""},
    ],
    "dogs": [
        {"train_list.mat": DOG, "test_list.mat": DOG},
        {"Annotation/n01-pug/a": CAT},
        {"Images/n01-pug/a.jpg": ""},
    ],
    "flowers": [
        {"setid.mat": matlab(trnid=1, valid=1, tstid=1)},
        {"imagelabels.mat": matlab(labels=1)},
        {"jpg/image_00001.jpg": ""},
    ],
    "pets": [
        {"annotations/trainval.txt": "pug_1 1 1 1", "annotations/test.txt": ""},
        {"images/pug_1.jpg": ""},
    ],
    "voc2007": [
        {"VOCdevkit/VOC2007/Annotations/a.xml": CAT},
        {"VOCdevkit/VOC2007/JPEGImages/a.jpg": ""},
    ],
    "voc2012": [
        {"VOCdevkit/VOC2012/Annotations/a.xml": CAT, "VOCdevkit/VOC2012/JPEGImages/a.jpg": ""}
    ],
    "coco2014": [
        {"annotations/instances_val2014.json": '{"images": [], "categories": []}'},
        {"val2014/b.jpg": ""},
        {"train2014/a.jpg": ""},
    ],
    "imagenet-loc": [
        {"ILSVRC/Annotations/CLS-LOC/val/a.xml": CAT, "ILSVRC/Data/CLS-LOC/val/a.JPEG": ""}
    ],
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_each_script_unpacks_and_refuses_less_than_the_whole_set(
    name, serve, tmp_path, monkeypatch
):
    pairs = zip(ARCHIVES[name], MEMBERS[name], strict=True)
    local = [serve(members, real.name)._replace(under=real.under) for real, members in pairs]
    monkeypatch.setitem(ARCHIVES, name, local)
    monkeypatch.setattr("sys.argv", ["script"])
    script = ROOT / "data_scripts" / f"{name.replace('-', '_')}.py"
    with pytest.raises(SystemExit, match="not the whole set"):
        runpy.run_path(str(script), run_name="__main__")
    root = open_data(name).root
    assert root == tmp_path / "data" / FOLDERS[name]
    assert sum(file.is_file() for file in root.rglob("*")) == sum(map(len, MEMBERS[name]))


@pytest.fixture
def three_species(monkeypatch):
    """CUB as it is after its download, but with two photos of each of three species."""
    root = Path("data/CUB_200_2011")
    lists = {name: [] for name in [*CUB_LISTS, "bounding_boxes", "parts/part_locs"]}
    for photo, species in enumerate([4, 4, 5, 5, 63, 63], 1):
        path = f"{species:03}.Bird/{photo}.jpg"
        (root / "images" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (40, 30), 40 * photo).save(root / "images" / path)
        lists["images"].append(f"{photo} {path}")
        lists["classes"] += [f"{species} {species:03}.Bird"] * (photo % 2)
        lists["image_class_labels"].append(f"{photo} {species}")
        lists["train_test_split"].append(f"{photo} {photo % 2}")
        lists["bounding_boxes"].append(f"{photo} 10.0 5.0 {6.0 * photo} 20.0")
        lists["parts/part_locs"] += [f"{photo} 2 {photo} 1 1", f"{photo} 5 9 9 1"]
    (root / "parts").mkdir()
    for name, lines in lists.items():
        (root / f"{name}.txt").write_text("\n".join(lines))
    small = layouts._CUB._replace(classes=3, sizes={"train": 3, "test": 3})
    monkeypatch.setattr(layouts, "_CUB", small)


def test_cub40_keeps_its_species_with_their_split_boxes_and_keypoints(three_species, command):
    assert "4 photos of 2 classes" in command("download", "cub40")[0]
    whole, part = open_data("cub"), open_data("cub40")
    assert part.table.values.tolist() == whole.table.iloc[[0, 1, 4, 5]].values.tolist()
    assert (part.name, part.benchmark) == ("cub40", None) and all(map(Path.is_file, part.files))


def test_cub200_boxes_are_cropped_within_their_photos(three_species):
    download.download("cub200-boxes")
    boxes = open_data("cub200-boxes")
    found = {
        int(file.stem): (split, Image.open(file).size)
        for file, split in zip(boxes.files, boxes.table["split"], strict=True)
    }
    assert found == {n: ("train" if n % 2 else "test", (min(6 * n, 30), 20)) for n in range(1, 7)}


def test_cub40s_species_are_those_of_the_records(real_data):
    species = {int(name[:3]) for name in open_data(real_data / "cub40").classes}
    assert species == CUB40_CLASSES
