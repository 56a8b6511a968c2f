"""VOC's and COCO's layouts, as people have them."""

import json
import re

import numpy as np
import pytest
from conftest import TINY, voc_xml

import fgnb
from fgnb import UserError
from fgnb.data.copies import fingerprint
from fgnb.data.sources import open_data
from fgnb.data.splits import prepare_splits
from fgnb.engine.tasks import MultiLabel

VAL = "annotations/instances_val2014.json"


def lists(voc):
    return voc / "ImageSets" / "Main"


def sizes(records):
    return records.table["split"].value_counts().to_dict()


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_both_layouts_give_the_same_records(voc, coco):
    first, second = open_data(voc), open_data(coco)
    for column in ("labels", "split", "objects"):
        assert first.table[column].tolist() == second.table[column].tolist()
    assert second.classes == sorted([*first.classes, "unicorn"])
    assert first.benchmark is second.benchmark is None
    assert open_data(voc.parents[1]).table.equals(first.table)


def test_voc_as_editors_save_it(voc):
    clean = open_data(voc).table
    for file in lists(voc).iterdir():
        file.write_text("\ufeff" + file.read_text().replace("\n", " \r\n\r\n") * 2)
    for file in (voc / "Annotations").iterdir():
        text = re.sub(r"(<name>|<xmin>)", r"\1\n  ", file.read_text())
        file.write_text(text.replace("<difficult>0</difficult>", "<difficult/>"), "utf-16")
    (voc / "JPEGImages" / "._000.jpg").touch()
    assert open_data(voc).table.equals(clean)


def test_voc_from_an_annotation_tool_has_no_lists(voc):
    for file in lists(voc).iterdir():
        file.unlink()
    (voc / "Annotations" / "001.xml").unlink()
    (voc / "JPEGImages" / "000.jpg").rename(voc / "JPEGImages" / "000.JPEG")
    records = prepare_splits(open_data(voc))
    assert len(records) == 47 and set(sizes(records)) == {"train", "test"}
    assert "no label are left out: 1." in records.about


def test_a_labelled_test_split_puts_val_into_training(voc):
    voc = voc.rename(voc.with_name("VOC2012"))  # as people name a folder of their own
    (lists(voc) / "val.txt").write_text("032\n033")
    (lists(voc) / "test.txt").write_text("034\n035\n036")
    assert sizes(open_data(voc)) == {"train": 34, "test": 3}


@pytest.mark.parametrize("kind", ["no files", "no objects", "withheld", "image_info", "empty"])
def test_a_split_without_labels_is_never_scored(kind, voc, coco, scene_run):
    data = coco if kind in ("image_info", "empty") else voc
    (lists(voc) / "test.txt").write_text("a\nb")
    if kind == "no objects":
        (voc / "Annotations" / "a.xml").write_text("<annotation/>")
    if kind == "withheld":
        (voc / "Annotations" / "a.xml").write_text(voc_xml([("person", [0, 0, 5, 5], False)]))
        data = voc.rename(voc.with_name("VOC2012"))
    name = "image_info_test2014" if kind == "image_info" else "instances_test2014"
    bare = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": []}
    (coco / "annotations" / f"{name}.json").write_text(json.dumps(bare))
    records = prepare_splits(open_data(data))
    assert (
        sizes(records) == {"train": 32, "val": 16} and "test split has no labels" in records.about
    )
    with pytest.raises(UserError, match="test split of .* has no labels"):
        fgnb.evaluate(scene_run, data, split="test")


def test_with_only_an_unlabelled_split_nothing_is_scored_or_trained(coco, scene_run):
    edit_json(coco / VAL, lambda content: content.pop("annotations"))
    with pytest.raises(UserError, match="val split of .* has no labels"):
        fgnb.evaluate(scene_run, coco)
    (coco / "annotations" / "instances_train2014.json").write_bytes((coco / VAL).read_bytes())
    with pytest.raises(UserError, match="train split of .* has no labels"):
        fgnb.train("rarl", coco, "run", **TINY)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("Annotations/000.xml", "</annotation>", "", "no element found"),
        ("Annotations/040.xml", "<xmin>", "<xmin>x", "xmin: Input should be a valid number"),
        ("Annotations/007.xml", "name>", "title>", "name: Field required"),
        ("Annotations/007.xml", "annotation>", "html>", "no <annotation>"),
        ("JPEGImages/040.jpg", None, None, "not in"),
        (VAL, "}]}", "", "Invalid JSON"),
        (VAL, '"images"', '"photos"', "images: Field required"),
        (VAL, '"bbox": [', '"bbox": [1, ', "annotations/0/bbox"),
        (VAL, '"category_id": ', '"category_id": 99', "does not list"),
        (VAL, '{"id": 33,', '{"id": 32,', "same id"),
        ("val2014/040.jpg", None, None, "not in"),
    ],
)
def test_what_is_broken_is_named_before_training(voc, coco, tmp_path, file, old, new, cause):
    root = voc if (voc / file).exists() else coco
    if old:
        (root / file).write_text((root / file).read_text().replace(old, new))
    else:
        (root / file).unlink()
    with pytest.raises(UserError, match=cause) as error:
        fgnb.train("rarl", root, "run", **TINY)
    assert (root / file).name in str(error.value) and not (tmp_path / "run").exists()


def test_a_listed_photo_needs_its_xml_file(voc):
    (voc / "Annotations" / "007.xml").unlink()
    with pytest.raises(UserError, match="list of train: JPEGImages/007.jpg has no label"):
        open_data(voc)


def test_all_broken_xml_files_are_named_at_once(voc):
    for name in ("000", "001", "032"):
        (voc / "Annotations" / f"{name}.xml").write_text("<")
    with pytest.raises(UserError, match=r"(?s)000\.xml.*001\.xml.*032\.xml"):
        open_data(voc)


def test_the_threshold_never_sees_a_scored_photo(voc):
    records = prepare_splits(open_data(voc), rule_share=0.25)
    assert set(sizes(records)) == {"train", "tune", "val"} and sizes(records)["val"] == 16
    assert records.validation().files == records.part("tune").files
    assert records.scored().files == open_data(voc).part("val").files
    assert not prepare_splits(open_data(voc)).validation()


def test_marking_an_object_difficult_changes_the_fingerprint(voc):
    before = fingerprint(prepare_splits(open_data(voc)), MultiLabel.columns)
    file = voc / "Annotations" / "000.xml"
    file.write_text(file.read_text().replace("<difficult>0", "<difficult>1"))
    assert fingerprint(prepare_splits(open_data(voc)), MultiLabel.columns) != before


def test_real_voc_agrees_with_its_own_class_lists(real_data):
    records = open_data(real_data / "voc07")
    assert sizes(records) == {"train": 2501, "val": 1255} and records.benchmark is None
    targets = MultiLabel(records.classes).targets(records)
    for column, name in zip(targets.T, records.classes, strict=True):
        files = [lists(records.root) / f"{name}_{split}.txt" for split in ("train", "val")]
        theirs = np.concatenate([np.loadtxt(file, int)[:, 1] for file in files])
        assert column.tolist() == [{1: 1, -1: 0, 0: -1}[flag] for flag in theirs]


def test_real_coco_trains_although_most_classes_are_rare(real_data, capsys):
    run = fgnb.train("baseline", real_data / "formats" / "coco", "run", **TINY)
    assert len(run.record.classes) == 80 and run.metrics["classes_left_out"] == 32
    assert np.isfinite(list(run.metrics.values())).all()
    assert "the means leave them out" in capsys.readouterr().err
