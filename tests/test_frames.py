"""DataFrames, and torch and Hugging Face datasets, as data."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import AWKWARD, SMALL, contents, make_tree
from PIL import Image as Pillow
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import fgnb
from fgnb.data.finding import photo_cache
from fgnb.data.sources import open_data
from fgnb.messages import UserError

NAMES = ["photos/a/1.png", "photos/a/2.png", "photos/b/3.png"]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    return make_tree(tmp_path, *NAMES) / "photos"


def labelled(records):
    """The label of each photo, by its pixels."""
    pixels = (np.asarray(Pillow.open(file)).tobytes() for file in records.files)
    return dict(zip(pixels, records.table["label"], strict=True))


@pytest.mark.parametrize(
    "columns",
    [
        {"Label": [7, 10, 7], "SPLIT": ["Training", "valid", "test"], "other": [[1], {}, None]},
        {"label": pd.Categorical(["007", "NA", " x "]), "split": np.nan},
        {"label": np.float32([0.1, 2.5, 0.1])},
        {"label": ["a", "b", None], "x0": [1, 2.5, None], "y0": [0, 0, None]}
        | {"x1": [3, 4, None], "y1": pd.array([4, 4, None], "Int64")},
    ],
)
def test_a_frame_gives_the_records_of_its_sheet(photos, columns):
    frame = pd.DataFrame({"path": ["a/1.png", "a/2.png", "b/3.png"], **columns})
    frame.to_csv(photos / "sheet.csv", index=False)
    frame["path"] = [photos / "a/1.png", Path(NAMES[1]), "PHOTOS\\b\\3.png"]
    frame = frame.iloc[::-1].set_axis([5, 5, 0])
    before = frame.copy()
    ours, sheet = open_data(frame), open_data(photos / "sheet.csv")
    pd.testing.assert_frame_equal(ours.table, sheet.table)
    pd.testing.assert_frame_equal(frame, before)
    assert ours.root == photos


def test_lists_of_labels_and_floats():
    frame = pd.DataFrame({"path": NAMES, "label": [np.array([3.0, 12.0]), [], np.nan]})
    records = open_data(frame.assign(split="train").set_index("path"))
    assert records.table["labels"].tolist() == [["12", "3"], [], []]
    boxed = open_data(frame[:1].assign(x0=1.125, y0=0, x1=3, y1=4))
    assert [each.box for each in boxed.table["objects"][0]] == [[1.125, 0, 3, 4]] * 2


def test_the_name_follows_the_rows_and_not_their_place(photos, monkeypatch):
    frame = pd.DataFrame({"path": NAMES, "label": [0, 1, 1]})
    name = open_data(frame).name
    assert open_data(frame.assign(label=[1, 0, 1])).name != name
    monkeypatch.chdir(photos.rename("moved").absolute() / "b")
    assert open_data(frame.assign(path=["../a/1.png", "../a/2.png", "3.png"])).name == name


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Flipped(TensorDataset):
    def __getitem__(self, index):
        photo, label = super().__getitem__(index)
        return transforms.RandomHorizontalFlip()(photo), label


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"file": NAMES, "label": 1}), "DataFrame has: file, label"),
        (pd.DataFrame({"path": NAMES, "label": 1, "Label": 2}), "several columns called label"),
        (pd.DataFrame({"path": [], "label": []}), "no labelled photos"),
        (pd.DataFrame({"path": NAMES, "label": [1, None, 2]}, [9, 9, 9]), "row 1: give a label"),
        (pd.DataFrame({"path": ["gone.png"], "label": 1}), "not in .*: gone.png"),
        (pd.DataFrame({"path": NAMES[:2], "label": [[0, 1], [1, 0]]}), "one-hot"),
        (TensorDataset(torch.zeros(2, 3, 4, 4), torch.eye(2)), "one-hot"),
        ([(torch.full((3, 4, 4), -2.1), 0)], "item 0 of the dataset .* without Normalize"),
        (Flipped(torch.arange(160).byte().view(40, 1, 2, 2), torch.zeros(40)), "random transform"),
        (Stream(iter([(PIXELS[0], 0)])), "must start again"),
        ([(PIXELS[0], 0, 0)], "not 3 values"),
        ([(PIXELS[0], {"boxes": []})], "is a dict, not a name"),
        ([(None, 0)], "is a NoneType, not a path"),
        ([(b"text", 0)], "Cannot read the photo of item 0"),
        ([], "no labelled photos"),
        (DataLoader([]), "give its `dataset`"),
        ({"tset": []}, "Unknown split 'tset'"),
        ({"train": [(NAMES[0], 0)], "test": [(NAMES[0], 0)]}, "0 of the test split: one photo"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        open_data(data)


def test_every_form_of_a_photo_is_saved_once_and_exactly():
    tensors = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
    records = open_data(list(zip(PIXELS, "abcdef", strict=True)))
    assert labelled(records) == dict(zip(map(np.ndarray.tobytes, PIXELS), "abcdef", strict=True))
    written = {file: file.stat().st_mtime_ns for file in photo_cache().iterdir()}
    for form in (tensors, tensors / 255, map(Pillow.fromarray, PIXELS)):
        again = open_data(Stream(list(zip(form, "abcdef", strict=True))[::-1]))
        assert again.name == records.name and again.table.equals(records.table)
    assert {file: file.stat().st_mtime_ns for file in photo_cache().iterdir()} == written


def test_indices_are_named_through_subsets():
    dataset = TensorDataset(torch.from_numpy(PIXELS), torch.tensor([0, 1, 2, -1, 1, 3]))
    dataset.classes = ["wren", "crane", "crane"]
    records = open_data(Subset(Subset(dataset, [2, 3, 0, 5]), [0, 1, 2]))
    assert labelled(records) == {PIXELS[2].tobytes(): "crane (2)", PIXELS[0].tobytes(): "wren"}
    assert "1 photos have no label" in records.about
    with pytest.raises(UserError, match="item 5 of the dataset is 3, but there are 3 classes"):
        open_data(dataset)


def test_equal_pixels_stay_separate_photos_and_files_join_them():
    open_data([(PIXELS[5], "of another dataset")])
    train = [(PIXELS[0], "a"), (PIXELS[0], "b"), (NAMES[0], "b")]
    test = pd.DataFrame({"path": NAMES[1:2], "label": "a"})
    findings = fgnb.check({"train": train, "test": test})
    assert findings.counts.values.tolist() == [[1, 1], [2, 0]]
    assert findings.records.root == photo_cache() and not findings.records.multilabel
    assert len(findings.problems) == 1 and "different labels" in findings.problems[0]
    assert not any("not used" in note for note in findings.notes)
    twice = open_data([(PIXELS[0], "a"), (NAMES[0], "a"), (NAMES[0], "b")])
    assert sorted(twice.table["labels"]) == [["a"], ["a", "b"]]


def test_an_image_folder_is_read_in_place(photos, capsys):
    make_tree(photos, "a/._1.png")
    folder = ImageFolder(photos, transforms.RandomCrop(2))
    records = open_data(folder)
    assert records.root == photos and records.table.equals(open_data(photos).table)
    assert "transform is not used" in capsys.readouterr().err and not photo_cache().exists()
    assert open_data(Subset(folder + folder, [7])).files == [photos / "b/3.png"]
    swapped = ImageFolder(photos, target_transform=lambda index: 1 - index)
    assert open_data(swapped).table["label"].tolist() == ["1", "1", "0"]
    black = ImageFolder(photos, loader=lambda path: Pillow.new("RGB", (1, 1)))
    assert set(labelled(open_data(black))) == {bytes(3)}


@dataclass
class Image:
    decode: bool = True


@dataclass
class ClassLabel:
    names: list


@dataclass
class StandIn:
    """As much of a Hugging Face dataset as fgnb uses."""

    columns: dict
    features: dict

    def with_format(self, kind):
        return self

    def select_columns(self, names):
        return replace(self, columns={name: self.columns[name] for name in names})

    def cast_column(self, name, feature):
        return replace(self, features=self.features | {name: feature})

    def __iter__(self):
        assert not self.features["img"].decode
        return iter(pd.DataFrame(self.columns).to_dict("records"))


@pytest.mark.parametrize("real", [False, True])
def test_hugging_face_splits(real):
    library = pytest.importorskip("datasets") if real else None

    def dataset(names, labels):
        cells = [{"bytes": Path(name).read_bytes(), "path": "x.png"} for name in names]
        columns, classes = {"img": cells, "kind": labels}, ["wren", "robin"]
        if not real:
            return StandIn(columns, {"img": Image(), "kind": ClassLabel(classes)})
        features = library.Features(img=library.Image(), kind=library.ClassLabel(names=classes))
        return library.Dataset.from_dict(columns, features).with_format("torch")

    splits = {"train": dataset(NAMES, [1, 0, -1]), "test": dataset(NAMES[2:], [-1])}
    records = open_data(library.DatasetDict(splits) if real else splits)
    found = dict(zip(records.table["label"], map(Path.read_bytes, records.files), strict=True))
    assert found == {"robin": Path(NAMES[0]).read_bytes(), "wren": Path(NAMES[1]).read_bytes()}
    assert records.unlabelled == ("test",) and "2 photos have no label" in records.about


def test_a_frame_trains_and_its_run_names_no_outer_folder(birds, tmp_path):
    files = sorted(birds.glob("*/*.jpg"))
    frame = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    run = fgnb.train("baseline", frame, **SMALL)
    assert run.record.classes == sorted(AWKWARD)
    saved = b"".join(contents(run.folder).values()) + os.fsencode(run.folder.parent.name)
    assert not any(os.fsencode(name) in saved for name in (birds.name, birds.parent, tmp_path))
    assert fgnb.evaluate(run, frame) == fgnb.evaluate(run, birds)


def test_a_dataset_resumes_though_the_cache_is_deleted(birds):
    items = [(Pillow.open(file).resize((48, 48)), file.parent.name) for file in birds.glob("*/*")]
    run = fgnb.train("baseline", items, **SMALL)
    before = contents(run.folder)
    shutil.rmtree(photo_cache())
    assert fgnb.train("baseline", items[::-1], **SMALL).folder == run.folder
    assert contents(run.folder) == before
