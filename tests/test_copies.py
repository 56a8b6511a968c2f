"""Copies stay on one side of a split, and are never scored as if they were new."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import SMALL, narrow
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageOps

import fgnb
from fgnb import UserError, api, planning
from fgnb.data import near_copies
from fgnb.data.copies import with_groups
from fgnb.data.records import Records
from fgnb.data.sources import open_data
from fgnb.data.splits import hold_out, prepare_splits
from fgnb.data.toy import toy

CHANGES = {
    "saved": lambda photo: photo,
    "resized": lambda photo: photo.resize((photo.width * 3 // 4, photo.height * 3 // 4)),
    "mirrored": ImageOps.mirror,
    "cropped": lambda photo: photo.crop((7, 5, *photo.size)),
    "shifted": lambda photo: ImageChops.offset(photo, 6, -4),
    "brightened": lambda photo: ImageEnhance.Brightness(photo).enhance(1.15),
}


def add_copies(files, changes=CHANGES, folder=None):
    for file in files:
        (home := folder / file.parent.name if folder else file.parent).mkdir(
            parents=True, exist_ok=True
        )
        for name in changes:
            photo = CHANGES[name](Image.open(file).convert("RGB"))
            photo.save(home / f"{file.stem}.{name}.jpg", quality=80)


def sides(folder, **options):
    return prepare_splits(open_data(folder), **options).table.set_index("path")["split"]


def test_copies_take_the_side_that_their_original_had(birds):
    shutil.copytree(birds, "data")
    before = sides("data", val_share=0.25)
    add_copies(list(Path("data").rglob("*.jpg")))
    after = sides("data", val_share=0.25)
    originals = after.index.str.partition(".").get_level_values(0) + ".jpg"
    assert len(after) == 210 and after.tolist() == before[originals].tolist()
    assert set(before) == {"train", "val", "test"}


def test_copies_of_real_photos_are_found(real_data, tmp_path):
    files = open_data(real_data / "cub40").files[::30]
    add_copies(files, folder=tmp_path / "data")
    table = with_groups(open_data("data")).table
    originals = table["path"].str.partition(".jpg")[0].str.rpartition(".")[0]
    assert table["group"].factorize()[0].tolist() == originals.factorize()[0].tolist()


def test_cub40_holds_three_copies_and_no_distinct_photos_are_joined(real_data):
    table = with_groups(open_data(real_data / "cub40")).table
    joined = table["path"][table["group"].duplicated(keep=False)].str.extract(r"_(\d+)\.jpg")[0]
    assert set(joined) == {"796213", "24045", "10026", "10627", "40195", "40339"}


def test_a_fixed_cameras_photos_and_plain_drawings_are_no_copies(tmp_path):
    rng, scene = np.random.default_rng(0), Image.open(toy().files[0])
    (tmp_path / "a").mkdir()
    for number in range(25):
        frame, drawing = scene.copy(), Image.new("RGB", (160, 120), (200, 200, 200))
        place = 40 + 36 * (number % 5), 40 + 36 * (number // 5)
        frame.paste(
            Image.open(toy().files[number + 1]).resize((28, 28)).point(lambda v: v // 3), place
        )
        frame.save(f"a/frame{number}.jpg")
        x, y = rng.integers(20, 40, 2).tolist()
        ImageDraw.Draw(drawing).rectangle(
            [x, y, x + 26 + 3 * (number % 5), y + 40 + 4 * (number // 5)], "red"
        )
        drawing.save(f"a/drawing{number}.jpg")
    assert with_groups(open_data(tmp_path)).table["group"].is_unique


def test_the_search_compares_each_photo_with_a_bounded_number_of_others(monkeypatch):
    monkeypatch.setattr(near_copies, "LEAF_SIZE", 128)
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((4000, 143), np.float32)
    vectors[2000:] = vectors[:2000] + 0.2 * vectors[2000:]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    leaves = list(near_copies._leaves(vectors, np.arange(4000), rng))
    assert max(map(len, leaves)) <= 128 and sorted(np.concatenate(leaves)) == list(range(4000))
    assert near_copies.candidate_pairs(vectors) == [(i, 2000 + i) for i in range(2000)]


def drawn(groups, labels, share=0.25):
    column = "labels" if isinstance(labels[0], list) else "label"
    table = pd.DataFrame({"group": map(str, groups), column: labels, "split": "train"})
    return hold_out(Records("", Path(), table), share, "test").table["split"]


@pytest.mark.parametrize("seed", range(10))
def test_a_photos_side_depends_on_no_other_photo(seed):
    rng = np.random.default_rng(seed)
    groups = rng.choice(rng.integers(0, 10**9, 500), 1000)
    whole = drawn(groups, groups % 7)
    assert whole.groupby(groups).nunique().max() == 1
    assert abs((whole.groupby(groups).first() == "test").mean() - 0.25) < 0.06  # three deviations
    some = rng.permutation(1000)[:300]
    assert drawn(groups[some], groups[some] % 3).tolist() == whole[some].tolist()


@pytest.mark.parametrize("seed", range(10))
def test_every_class_keeps_a_training_photo_and_something_is_held_out(seed):
    groups, labels = np.arange(6) + 6 * seed, [["a"], ["a", "rare"], ["b"], ["b"], ["a"], []]
    for share in (0.01, 0.99):
        split = drawn(groups, labels, share)
        kept = {name for i in split.index[split == "train"] for name in labels[i]}
        assert kept == {"a", "b", "rare"} and "test" in set(split[:5])


def test_added_renamed_retagged_and_relabelled_photos_move_none(birds):
    shutil.copytree(birds, "data")
    before = sides("data")
    for file in toy().part("test").files[:40]:
        shutil.copy(file, f"data/007/new {file.parent.name} {file.name}")
    tagged, moved = Path("data/007/008.jpg"), Path("data/007/009.jpg")
    tagged.write_bytes(tagged.read_bytes() + b"keywords")
    moved.rename("data/=NA $x^$/other.jpg")
    after = sides("data").rename({"=NA $x^$/other.jpg": "007/009.jpg"})
    assert after[before.index].equals(before) and len(after) == 70


@pytest.fixture
def leaky(birds):
    """A split of the user's own: six clean test photos, and two copies of training photos."""
    for file in birds.rglob("*.jpg"):
        folder = Path("data", "test" if int(file.stem) > 7 else "train", file.parent.name)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    shutil.copy("data/train/007/000.jpg", "data/test/007/same.jpg")
    add_copies([Path("data/train/007/001.jpg")], ["cropped"], Path("data/test"))
    return "data"


def test_copies_across_a_users_own_split_are_named_and_scored_apart(leaky, capsys):
    run = fgnb.train("baseline", leaky, "run", **SMALL)
    said, problems = capsys.readouterr().err, " ".join(fgnb.check(leaky).problems)
    for copy, original in [("same", "000"), ("001.cropped", "001")]:
        assert f"test/007/{copy}.jpg (of train/007/{original}.jpg)" in said
        assert f"test/007/{copy}.jpg (test), train/007/{original}.jpg (train)" in problems
    clean = run.table("predictions").query("path.str.contains('00[89]')")
    assert (run.metrics["photos"], run.metrics["copies"], len(clean)) == (8, 2, 6)
    expected = pytest.approx(100 * (clean["label"] == clean["truth"]).mean())
    again = fgnb.evaluate(run, leaky)
    assert run.metrics["top1_without_copies"] == expected == again["top1"] and again["photos"] == 6


def test_an_official_split_stays_whole_beside_its_score_without_copies(leaky, monkeypatch):
    records = open_data(leaky)
    whole = Records("birds", records.root, records.table, benchmark="Birds")
    for module in (api, planning):
        monkeypatch.setattr(module, "open_data", lambda *_, **__: whole)
    run = fgnb.train("baseline", leaky, "run", **SMALL)
    assert fgnb.evaluate(run, leaky) == run.metrics and run.metrics["copies"] == 2


@pytest.mark.parametrize("paper", ["baseline", "repmet-detector"])
def test_map_is_also_given_without_copies(paper, voc):
    for name in ("JPEGImages/{}.jpg", "Annotations/{}.xml"):
        shutil.copy(voc / name.format("000"), voc / name.format("040"))
    run = fgnb.train(paper, voc, "run", **SMALL, **narrow(paper))
    assert run.metrics["map_without_copies"] == pytest.approx(fgnb.evaluate(run, voc)["map"])


@pytest.mark.parametrize("originals", ["at hand", "gone"])
def test_evaluate_leaves_out_copies_of_training_photos(birds, originals):
    shutil.copytree(birds, "data")
    run, seen = fgnb.train("baseline", "data", "run", **SMALL), sorted(birds.rglob("00[0-3].jpg"))
    if originals == "gone":
        shutil.rmtree("data")
    add_copies(seen, list(CHANGES)[: 6 if originals == "at hand" else 3], Path("more"))
    for file in seen:
        Path("more", file.parent.name, file.name).write_bytes(file.read_bytes() + b"a comment")
    with pytest.raises(UserError, match="None is left to score"):
        fgnb.evaluate(run, "more")
    for file in birds.rglob("00[89].jpg"):
        shutil.copy(file, Path("more", file.parent.name))
    assert fgnb.evaluate(run, "more") == run.metrics
