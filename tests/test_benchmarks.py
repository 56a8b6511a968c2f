"""The benchmarks' readers, on their official label files, and the recipes that go with them."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from conftest import TINY, make_tree
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

import fgnb
from fgnb import UserError, planning
from fgnb.data.sources import open_data
from fgnb.engine.plan import training_photos


def sizes(records):
    return records.benchmark, len(records.classes), records.table["split"].value_counts().to_dict()


def pairs(records, split):
    part = records.part(split)
    return sorted(zip(map(str, part.files), part.table["label"], strict=True))


def test_aircraft(real_data):
    root = (real_data / "formats" / "aircraft").resolve()
    records = open_data(root)
    assert sizes(records) == ("Aircraft", 100, {"train": 6667, "test": 3333})
    assert records.table.set_index("path")["box"]["data/images/1025794.jpg"] == [2, 143, 998, 431]
    for ours, split in [("train", "trainval"), ("test", "test")]:
        theirs = datasets.FGVCAircraft(root, split)
        names = [theirs.classes[label] for label in theirs._labels]
        assert pairs(records, ours) == sorted(zip(theirs._image_files, names, strict=True))


def test_cars(real_data, tmp_path):
    root = shutil.copytree(real_data / "formats/cars/stanford_cars", tmp_path / "stanford_cars")
    root.chmod(0o700)
    records = open_data(tmp_path)
    assert sizes(records) == ("Cars", 196, {"train": 8144, "test": 8041})
    assert records.table["box"][0] == [38, 115, 569, 375]
    for split in ("train", "test"):
        (root / f"cars_{split}").mkdir()
        theirs = datasets.StanfordCars(tmp_path, split)
        assert pairs(records, split) == sorted((f, theirs.classes[c]) for f, c in theirs._samples)
    (root / "cars_test_annos_withlabels.mat").unlink()
    for _ in ("missing", "damaged"):
        with pytest.raises(UserError, match="cars_test_annos_withlabels.mat"):
            open_data(root)
        (root / "cars_test_annos_withlabels.mat").write_text("<html>")


def test_flowers(real_data):
    records = open_data(real_data / "formats" / "flowers")
    assert sizes(records) == ("Flowers-102", 102, {"train": 1020, "val": 1020, "test": 6149})
    assert set(records.part("train").table["label"].value_counts()) == {10}
    assert records.table.set_index("path")["label"]["jpg/image_00001.jpg"] == "077"


def test_dogs_without_their_lists(real_data):
    records = open_data(real_data / "formats" / "dogs")
    assert (len(records), len(records.classes), records.benchmark) == (48, 4, None)
    assert records.table["box"][0] == [25, 31, 333, 498]
    assert records.table["objects"].map(len).sum() == 49 and records.name == "dogs-subset"


def test_lists_of_the_official_sizes_are_the_benchmarks(tmp_path):
    (tmp_path / "p" / "annotations").mkdir(parents=True)
    for folder in ("p/images", "d"):
        (tmp_path / folder).mkdir()
    for split, name, dogs, pets in [
        ("train", "trainval", 12000, 3680),
        ("test", "test", 8580, 3669),
    ]:
        paths = np.array([[f"n{n % 120}-dog/{split}{n}.jpg"] for n in range(dogs)], object)
        savemat(f"d/{split}_list.mat", {"file_list": paths})
        lines = [f"a_breed{n % 37}_{n} {n % 37 + 1} 1 1" for n in range(pets)]
        (tmp_path / f"p/annotations/{name}.txt").write_text("\n".join(lines))
    assert sizes(open_data("d")) == ("Dogs", 120, {"train": 12000, "test": 8580})
    assert sizes(open_data("p")) == ("Pets", 37, {"train": 3680, "test": 3669})


def test_aircrafts_banner_is_neither_trained_on_nor_scored(tmp_path):
    (tmp_path / "data" / "images").mkdir(parents=True)
    for number in range(4):
        plane = Image.new("L", (100, 84), 255 - number)
        plane.paste(0, (0, 64, 100, 84))
        plane.save(f"data/images/{number}.jpg")
    lists = {"variant_trainval": "0 a\n1 b", "variant_test": "2 a\n3 b"}
    for name, text in (lists | {"box": "".join(f"{n} 1 1 9 9\n" for n in range(4))}).items():
        (tmp_path / "data" / f"images_{name}.txt").write_text(text)
    plan = planning.plan_run("baseline", tmp_path, "run", "quick", TINY)
    assert training_photos(plan)[0][[0, 1]].min() > 240
    run = fgnb.train("baseline", tmp_path, "run", **TINY)
    assert run.table("predictions")["size"].tolist() == [[100, 64]] * 2


@pytest.mark.parametrize(
    ("benchmark", "expected"),
    [
        ("CUB", (160, 0.001, "auto")),
        ("Cars", (118, 0.001, "auto")),
        ("Dogs", (80, 1e-4, "channels")),
    ],
)
def test_the_paper_recipe_follows_the_benchmark(monkeypatch, benchmark, expected):
    records = replace(open_data("toy"), benchmark=benchmark)
    monkeypatch.setattr(planning, "open_data", lambda *_: records)
    ((plan, baseline),) = planning.plan_replication(["ws-dan"], "any", None, "paper", {})
    assert (plan.recipe.epochs, plan.recipe.lr, plan.recipe.attention) == expected
    assert baseline.recipe.epochs == expected[0] and "unlike" not in str(plan)
    assert planning.plan_run("ws-dan", "any", None, "quick", {}).recipe.epochs == 6


def test_a_users_own_folder_called_dogs_is_not_the_benchmark(tmp_path):
    make_tree(tmp_path, "dogs/pug/a.jpg")
    assert open_data("dogs").classes == ["pug"]
    (tmp_path / "data" / "stanford-dogs").mkdir(parents=True)
    with pytest.raises(UserError, match="Write ./dogs or"):
        open_data("dogs")
    assert open_data("./dogs").classes == ["pug"]
