import atexit
import gc
import hashlib
import json
import os
import shutil
import subprocess
import sys
from html import escape
from pathlib import Path

import pytest
import torch
from PIL import Image

import fgnb
from fgnb.cli import main
from fgnb.data.copies import identify
from fgnb.data.splits import TEST_SHARE, draw
from fgnb.data.toy import scenes, toy
from fgnb.engine.method import Batch, Detector
from fgnb.papers.catalogue import METHODS

gc.freeze()  # or every collection looks through all of torch
atexit.register(gc.unfreeze)

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
TINY = {"backbone": "resnet10t", "pretrained": False, "image_size": 48, "epochs": 1}
SMALL = TINY | {"backbone": "test_resnet"}  # a tenth as wide
# Tests of both recipes name the precision, so that every machine runs both.
PRECISIONS = {"paper": "float32", "quick": "bfloat16"}
AWKWARD = ["007", "=NA $x^$", "<i>Grünfink"]
CLASSIFIERS = [name for name, method in METHODS.items() if not issubclass(method, Detector)]
SMALL_FLAGS = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]


def narrow(paper):
    """What a paper needs besides `TINY` to be small."""
    detector = {"pyramid_width": 16, "region_width": 32, "embedding_width": 16, "bins": 2}
    detector |= {"num_proposals": 12, "num_hard": 8, "anchor_scale": 2}
    others = {"rarl": {"width": 32, "bins": 2}, "repmet": {"embedding_width": 16}}
    return (others | {"repmet-detector": detector}).get(paper, {})


def make(paper, recipe="quick", classes=3, multilabel=False, **settings):
    """A small untrained method, and a batch for it."""
    torch.manual_seed(0)
    settings = TINY | narrow(paper) | {"frozen_stride": 0} | settings
    method = METHODS[paper](METHODS[paper].recipes[recipe].changed(settings), classes)
    method.for_task(method.task_for(multilabel))
    side = method.recipe.view_side
    return method, Batch(torch.rand(4, 3, side, side), torch.tensor([0, 1, 1, classes - 1]))


def make_tree(root, *names):
    """Tiny photos, each unlike the others, whatever their names say."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (4, 4), hashlib.md5(name.encode()).digest()).save(root / name, "PNG")
    return root


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def program(name, *words, folder=Path(sys.executable).parent, **options):
    """Run an installed program as a user would."""
    command = [folder / name, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def birds(tmp_path_factory):
    """A folder per class with no split: three classes of ten photos, with awkward names.

    They are chosen so that fgnb's split takes the last two of each class for testing.
    """
    root = tmp_path_factory.mktemp("data") / "my {birds}"
    for name, species in zip(AWKWARD, toy().classes[::3], strict=True):
        (root / name).mkdir(parents=True)
        files = sorted((toy().root / "train" / species).glob("*.jpg"))
        files.sort(key=lambda file: draw(identify(file)[1], "test") < TEST_SHARE)
        for number, file in enumerate(files[:8] + files[-2:]):
            shutil.copy(file, root / name / f"{number:03d}.jpg")
    return root


@pytest.fixture(scope="session")
def trained(birds, tmp_path_factory):
    return fgnb.train("nts-net", birds, tmp_path_factory.mktemp("run"), "quick", **TINY)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `fgnb` in this process, and gives what it printed and its error message, if any."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fgnb", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return capsys.readouterr().out, stop.value.code

    return run


def voc_xml(objects):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    elements = [
        f"<object><name>{escape(name)}</name><difficult>{difficult:d}</difficult>"
        f"<bndbox>{corners.format(x0 + 1, y0 + 1, x1, y1)}</bndbox></object>"
        for name, (x0, y0, x1, y1), difficult in objects
    ]
    return f"<annotation>{''.join(elements)}</annotation>"


def some_scenes():
    """48 toy scenes with awkward names, a third for `val`: number, split, file, objects."""
    names = dict(zip(scenes().classes, [*AWKWARD, "_a", "b", "c", "d", "e"], strict=True))
    for number, row in enumerate(scenes().table.head(48).itertuples()):
        objects = [(names[name], [round(x) for x in box], False) for name, box, _ in row.objects]
        yield number, "train" if number < 32 else "val", scenes().root / row.path, objects


def write_voc(root):
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for number, split, file, objects in some_scenes():
        shutil.copy(file, root / "JPEGImages")
        (root / "Annotations" / f"{number:03d}.xml").write_text(voc_xml(objects))
        with (root / "ImageSets" / "Main" / f"{split}.txt").open("a") as listed:
            print(f"{number:03d}", file=listed)
    return root


@pytest.fixture
def voc(tmp_path):
    return write_voc(tmp_path / "mine" / "VOCdevkit" / "VOC2007")


@pytest.fixture
def coco(tmp_path):
    """The same scenes as `voc`, and a class that none of them shows."""
    root, scenery = tmp_path / "coco", list(some_scenes())
    names = ["unicorn", *sorted({each[0] for *_, objects in scenery for each in objects})]
    (root / "annotations").mkdir(parents=True)
    for split in ("train", "val"):
        (root / f"{split}2014").mkdir()
        categories = [{"id": 3 * i, "name": name} for i, name in enumerate(names)]
        content = {"images": [], "annotations": [], "categories": categories}
        for number, _, file, objects in (scene for scene in scenery if scene[1] == split):
            shutil.copy(file, root / f"{split}2014")
            content["images"].append({"id": number, "file_name": file.name})
            for name, (x0, y0, x1, y1), _ in objects:
                ids = {"image_id": number, "category_id": 3 * names.index(name)}
                content["annotations"].append(ids | {"bbox": [x0, y0, x1 - x0, y1 - y0]})
        (root / "annotations" / f"instances_{split}2014.json").write_text(json.dumps(content))
    return root


@pytest.fixture(scope="session")
def scene_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return fgnb.train("rarl", write_voc(folder / "data"), folder / "run", **TINY)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FGNB_TEST_DATA", "absent"))
    if not (folder / "cub40").is_dir():
        pytest.skip("FGNB_TEST_DATA does not name a folder with cub40 in it")
    return folder


@pytest.fixture(scope="session")
def detector_run(tmp_path_factory):
    folder, paper = tmp_path_factory.mktemp("boxes"), "repmet-detector"
    data = write_voc(folder / "data")
    settings = (
        TINY | narrow(paper) | {"novel": "fourth", "sigma": 2}
    )  # wide modes, to find anything
    return fgnb.train(paper, data, folder / "run", "quick", **settings)
