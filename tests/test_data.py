import shutil

import pytest
import torch
from conftest import make_tree
from PIL import Image

from fgnb import UserError
from fgnb.data.augmentation import crop_windows, random_windows
from fgnb.data.copies import fingerprint
from fgnb.data.loading import View, shuffled_batches
from fgnb.data.photos import read_photo
from fgnb.data.sources import open_data
from fgnb.data.splits import draw, prepare_splits
from fgnb.settings import paths


def test_system_files_are_skipped_and_names_are_kept(tmp_path):
    system_files = [
        "007/._a.jpg",
        "007/Thumbs.db",
        "__MACOSX/007/a.jpg",
        ".ipynb_checkpoints/a.png",
    ]
    system_files += ["007/a.JPG.xmp", "007/a.AAE", "$RECYCLE.BIN/a.jpg"]
    root = make_tree(
        tmp_path, "007/a.JPG", "NA/trip/b.png", "train/c.jpg", "notes.txt", *system_files
    )
    assert list(open_data(root).table["label"]) == ["007", "NA", "train"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/1.jpg", "a/2.jpg"], "one class only, 'a'"),
        (["notes.txt"], "no photos"),
        (["a/1.jpg", "b/1.jpg"], "none is left to test on"),
        (["a/1.jpg", "b/1.jpg", "loose.jpg"], "loose.jpg"),
        (["train/a/1.jpg", "train/b/1.jpg", "val/1.jpg"], "val/1.jpg"),
        (["train/a/1.jpg", "train/b/1.jpg", "extra/a/1.jpg"], "extra/a/1.jpg"),
        (["train/a/1.jpg", "train/b/1.jpg", "test/c/1.jpg"], "no training photo: c"),
        (["test/a/1.jpg", "test/b/1.jpg"], "no photos to train on"),
    ],
)
def test_unusable_folders_name_the_cause(tmp_path, names, cause):
    with pytest.raises(UserError, match=cause):
        prepare_splits(open_data(make_tree(tmp_path, *names)))


@pytest.mark.parametrize(
    ("splits", "expected", "scored"),
    [
        ([""], {"train": 17, "test": 3}, "test"),
        (["train/"], {"train": 13, "test": 7}, "test"),
        (["Train/", "valid/"], {"train": 20, "val": 20}, "val"),
        (["train/", "val/", "test/"], {"train": 20, "val": 20, "test": 20}, "test"),
    ],
)
def test_splits(tmp_path, splits, expected, scored):
    names = [f"{split}{label}/{n}.jpg" for split in splits for label in "ab" for n in range(10)]
    records = prepare_splits(open_data(make_tree(tmp_path, *names)))
    assert records.table["split"].value_counts().to_dict() == expected
    assert set(records.scored().table["split"]) == {scored}


def test_a_picture_saved_in_several_ways_stays_on_one_side(birds, tmp_path):
    root = shutil.copytree(birds, tmp_path / "data")
    for file in list(root.rglob("*.jpg")):
        file.with_name(f"{file.stem}.tagged.jpg").write_bytes(file.read_bytes() + b"keywords")
        read_photo(file).image.save(file.with_suffix(".png"))
    table = prepare_splits(open_data(root), val_share=0.25).table
    originals = table["path"].str.partition(".")[0]
    assert table["digest"].is_unique and table.groupby(originals)["split"].nunique().max() == 1
    alone = prepare_splits(open_data(birds), val_share=0.25).table["split"].value_counts()
    assert table["split"].value_counts().equals(3 * alone) and alone["test"] == 6


def test_validation_photos_come_from_the_training_split(birds):
    plain, tuning = (prepare_splits(open_data(birds), share) for share in (0, 0.25))
    assert plain.part("test").files == tuning.part("test").files
    drawn = plain.part("train").table["group"].map(lambda group: draw(group, "val") < 0.25)
    assert len(tuning.part("val")) == drawn.sum() > 0


def test_the_fingerprint_follows_content_not_place(birds, tmp_path):
    copy = shutil.copytree(birds, tmp_path / "moved")
    original = fingerprint(prepare_splits(open_data(birds)), ["label"])
    assert fingerprint(prepare_splits(open_data(copy)), ["label"]) == original
    Image.new("RGB", (8, 8)).save(copy / "007" / "000.jpg")
    assert fingerprint(prepare_splits(open_data(copy)), ["label"]) != original


def test_cub40(real_data):
    records = open_data(real_data / "cub40")
    assert (records.name, records.benchmark, len(records.classes)) == ("cub40", None, 40)
    assert (len(records.part("train")), len(records.part("test"))) == (1200, 1182)
    assert records.table["box"][0] == [214, 30, 365, 357]
    assert all(row.path.split("/")[1] == row.label for row in records.table.itertuples())


def test_only_the_whole_of_cub_is_called_the_benchmark(real_data):
    records = open_data(real_data / "formats" / "cub")
    assert (records.benchmark, len(records.part("train")), len(records)) == ("CUB", 5994, 11788)


CUB = {
    "images.txt": "1 a/1.jpg\n5 b/2.jpg\n",
    "classes.txt": "1 007\n9 NA\n",
    "image_class_labels.txt": "5 9\n1 1\n",
    "train_test_split.txt": "1 1\n5 0\n",
}


def test_cub_lists_as_windows_saves_them(tmp_path):
    for name, text in CUB.items():
        (tmp_path / name).write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    assert open_data(tmp_path).table.values.tolist() == [
        ["images/a/1.jpg", "007", "train"],
        ["images/b/2.jpg", "NA", "test"],
    ]


@pytest.mark.parametrize("name", CUB)
@pytest.mark.parametrize("text", ["", "1\n5\n", "1 1\n1 0\n5 1\n", "x y\n"])
def test_a_broken_cub_list_is_named(tmp_path, name, text):
    for file, content in (CUB | {name: text}).items():
        (tmp_path / file).write_text(content)
    with pytest.raises(UserError, match=name):
        open_data(tmp_path)


@pytest.mark.parametrize(("count", "size"), [(1, 4), (3, 4), (16, 4), (17, 4), (101, 16)])
def test_batches_have_one_size_and_hold_every_photo(count, size):
    batches = shuffled_batches(count, size)
    assert {len(batch) for batch in batches} == {min(count, size)}
    assert len(batches) == -(-count // size) and set(sum(batches, [])) == set(range(count))


@pytest.mark.parametrize("zoom", [0, 0.2, 0.9])
def test_augmented_views_stay_inside_the_photo(zoom):
    torch.manual_seed(0)
    white, view = torch.full((64, 3, 37, 37), 255, dtype=torch.uint8), View(32, 37)
    views = crop_windows(white, random_windows(white, view, zoom), view)
    torch.testing.assert_close(views, torch.ones(64, 3, 32, 32), atol=1e-4, rtol=0)


def test_settings(tmp_path):
    assert paths() == (tmp_path / "data", tmp_path / "results")
    file = tmp_path / "settings.ini"
    file.write_text('[Paths]\nData = "100% vögel" ; mine\n', encoding="utf-8-sig", newline="\r\n")
    make_tree(tmp_path, "other/x")
    (tmp_path / "other" / "settings.ini").write_text("[DEFAULT]\nlib_name = other\n")
    assert paths(tmp_path / "other") == (tmp_path / "100% vögel", tmp_path / "results")
    file.write_text("[paths]\nresult = x\n")
    with pytest.raises(UserError, match="Did you mean 'results'"):
        paths()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_as_windows_editors_save_them(tmp_path, encoding):
    text = "[paths]\ndata = vögel\\alt\n"
    (tmp_path / "settings.ini").write_text(text, encoding=encoding, newline="\r\n")
    if encoding == "cp1252":  # nothing in the file says which code page it is in
        with pytest.raises(UserError, match="save it as UTF-8"):
            paths()
    else:
        assert paths().data == tmp_path / "vögel" / "alt"
