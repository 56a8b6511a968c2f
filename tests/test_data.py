import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

from fgnb import UserError
from fgnb.data.augmentation import augment
from fgnb.data.loading import PhotoStore, prefetch, shuffled_batches
from fgnb.data.photos import read_photo
from fgnb.data.records import fingerprint, for_training, hold_out
from fgnb.data.sources import open_data
from fgnb.data.views import View
from fgnb.settings import paths


def make_tree(root, *names):
    """Files that differ in content. Readers decode nothing, so they need not be photos."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


@pytest.fixture
def grey():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 10), np.uint8))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "gif"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "tif"), ("RGB", "bmp")]
    + [("I;16", "png"), ("I;16", "tif")],
)
def test_one_picture_in_many_forms(grey, mode, suffix):
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    (deep if mode == "I;16" else grey.convert(mode)).save(f"a.{suffix}")
    assert read_photo(f"a.{suffix}").image.tobytes() == grey.convert("RGB").tobytes()


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_come_upright(grey, orientation, suffix):
    tags = grey.getexif()
    tags[274] = orientation
    grey.save(
        f"a.{suffix}", exif=tags, quality=100, lossless=True
    ) if suffix != "tif" else grey.save("a.tif", exif=tags)
    upright, photo = ImageOps.exif_transpose(grey), read_photo(f"a.{suffix}")
    assert photo.size == photo.image.size == ((6, 10) if orientation > 4 else (10, 6))
    np.testing.assert_allclose(np.asarray(photo.image, int)[..., 0], np.asarray(upright), atol=3)


def test_transparency_shows_white():
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save("a.png")
    assert read_photo("a.png").image.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("cache_gib", [0, 1])
def test_every_unreadable_photo_is_named(birds, tmp_path, cache_gib):
    good = next(birds.rglob("*.jpg"))
    (tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:3000])
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(UserError, match=r"(?s)cut\.jpg.*empty\.jpg"):
        PhotoStore([tmp_path / "cut.jpg", good, tmp_path / "empty.jpg"], 32, cache_gib)


def test_litter_is_passed_over_and_names_are_kept(tmp_path):
    litter = ["007/._a.jpg", "007/Thumbs.db", "__MACOSX/007/a.jpg", ".ipynb_checkpoints/a.png"]
    root = make_tree(tmp_path, "007/a.JPG", "NA/trip/b.png", "train/c.jpg", "notes.txt", *litter)
    assert list(open_data(root).table["label"]) == ["007", "NA", "train"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/1.jpg", "a/2.jpg"], "one class only, 'a'"),
        (["notes.txt"], "no photos"),
        (["a/1.jpg", "b/1.jpg"], "none is left to test on"),
        (["a/1.jpg", "b/1.jpg", "loose.jpg"], "loose.jpg"),
        (["train/a/1.jpg", "train/b/1.jpg", "test/1.jpg"], "test/1.jpg"),
        (["train/a/1.jpg", "train/b/1.jpg", "extra/a/1.jpg"], "extra/a/1.jpg"),
        (["train/a/1.jpg", "train/b/1.jpg", "test/c/1.jpg"], "no training photo: c"),
        (["test/a/1.jpg", "test/b/1.jpg"], "no photos to train on"),
    ],
)
def test_unusable_folders_name_the_cause(tmp_path, names, cause):
    with pytest.raises(UserError, match=cause):
        for_training(open_data(make_tree(tmp_path, *names)))


@pytest.mark.parametrize(
    ("splits", "expected", "scored"),
    [
        ([""], {"train": 16, "test": 4}, "test"),
        (["train/"], {"train": 16, "test": 4}, "test"),
        (["Train/", "valid/"], {"train": 20, "val": 20}, "val"),
        (["train/", "val/", "test/"], {"train": 20, "val": 20, "test": 20}, "test"),
    ],
)
def test_splits(tmp_path, splits, expected, scored):
    names = [f"{split}{label}/{n}.jpg" for split in splits for label in "ab" for n in range(10)]
    records = for_training(open_data(make_tree(tmp_path, *names)))
    assert records.table["split"].value_counts().to_dict() == expected
    assert set(records.scored().table["split"]) == {scored}


@pytest.mark.parametrize("seed", range(10))
def test_a_made_split_is_stratified_and_keeps_copies_together(seed):
    rng = np.random.default_rng(seed)
    photos = rng.integers(0, 80, 150)
    table = pd.DataFrame({"digest": photos.astype(str), "label": photos % 7, "split": "train"})
    split = hold_out(table, 0.25, "test", seed)
    assert split.groupby("digest")["split"].nunique().max() == 1
    for _, group in split.drop_duplicates("digest").groupby("label"):
        assert abs((group["split"] == "test").sum() - len(group) / 4) <= 0.5
    assert hold_out(table.sample(frac=1), 0.25, "test", seed).sort_index().equals(split)
    assert not hold_out(table, 0.25, "test", seed + 1).equals(split)


def test_copies_across_a_users_own_split_are_counted(tmp_path):
    make_tree(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "test/a/1.jpg")
    shutil.copy("train/a/1.jpg", "test/a/2.jpg")
    assert "1 scored photos have a copy" in for_training(open_data(tmp_path)).about


def test_validation_photos_come_from_the_training_split(birds):
    plain, tuning = (for_training(open_data(birds), share) for share in (0, 0.25))
    assert plain.part("test").files == tuning.part("test").files
    assert len(tuning.part("val")) == 6


def test_the_fingerprint_follows_content_not_place(birds, tmp_path):
    copy = shutil.copytree(birds, tmp_path / "moved")
    original = fingerprint(for_training(open_data(birds)))
    assert fingerprint(for_training(open_data(copy))) == original
    Image.new("RGB", (8, 8)).save(copy / "007" / "000.jpg")
    assert fingerprint(for_training(open_data(copy))) != original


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


def test_streaming_stays_only_a_few_items_ahead():
    items = iter(range(1000))
    assert next(prefetch(str, items)) == "0" and next(items) < 20


@pytest.mark.parametrize("zoom", [0, 0.2, 0.9])
def test_augmented_views_stay_inside_the_photo(zoom):
    torch.manual_seed(0)
    views = augment(torch.full((64, 3, 37, 37), 255, dtype=torch.uint8), View(32, 37), zoom)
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
