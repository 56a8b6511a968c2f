"""`fgnb check`."""

import shutil
from pathlib import Path

import pytest
from conftest import AWKWARD, make_tree, voc_xml

import fgnb
from fgnb import UserError
from fgnb.data.photos import read_photo
from fgnb.planning import plan_run


def test_sound_data_gets_counts_and_a_contact_sheet(birds, command, trained):
    printed, error = command("check", birds)
    page = Path("results/checks", f"{birds.name}.html").read_text()
    assert not error and "No problem" in printed and "3 classes, 24 train, 6 test" in printed
    assert page.count("<image") == 24 and "&lt;i&gt;Grünfink" in page and "<i>" not in page
    findings = fgnb.check(birds)
    assert findings.counts.to_dict("index") == dict.fromkeys(AWKWARD, {"train": 8, "test": 2})
    assert findings.records.table["split"].tolist() == trained.table("photos")["split"].tolist()


def test_every_fault_is_found_at_once(birds, tmp_path, command):
    shutil.copytree(birds, "data/train")
    make_tree(tmp_path / "data", "test/007/a.jpg", "test/dodo/b.jpg", "train/007 /c.jpg")
    Path("data/train/007/broken.jpg").touch()
    Path("data/train/007/raw.CR2").touch()
    read_photo("data/train/007/003.jpg").image.save("data/test/007/leak.png")
    shutil.copy("data/train/007/004.jpg", "data/train/007 /twin.jpg")
    printed, error = command("check", "data", "--out", "sheet.html")
    assert error == 1 and printed.count("Problem: ") == 5 and Path("sheet.html").exists()
    for fault in [
        "broken.jpg",
        "no training photo: dodo",
        "several splits: test/007/leak.png (test), train/007/003.jpg (train)",
        "different labels: train/007/004.jpg (train), train/007 /twin.jpg (train)",
        "training photos: 007  (2), dodo (0)",
        "a decimal zero: '007' and '007 '",
        "1 .cr2",
    ]:
        assert fault in printed


@pytest.mark.parametrize(
    ("folder", "is_copy", "cause"),
    [
        ("Robin", False, "'Robin' and 'robin'"),
        ("robin ", False, "'robin' and 'robin '"),
        ("1.0", False, "'1' and '1.0'"),
        ("wren", True, "different labels: robin/0.jpg"),
    ],
)
def test_what_contradicts_itself_stops_training_as_it_stops_check(tmp_path, folder, is_copy, cause):
    names = [f"{label}/{n}.jpg" for label in ("robin", "1") for n in range(5)]
    data = make_tree(tmp_path / "data", *names, f"{folder}/a.jpg")
    if is_copy:
        shutil.copy(data / "robin/0.jpg", data / folder)
    assert any(cause in each or "several splits" in each for each in fgnb.check(data).problems)
    with pytest.raises(UserError, match=cause):
        fgnb.train("baseline", data, "run")


def test_thousands_of_missing_photos_are_one_line(tmp_path, command):
    lists = {"images": "a/{}.jpg", "image_class_labels": "{}", "train_test_split": "1"}
    for name, value in (lists | {"classes": "bird {}"}).items():
        Path(f"{name}.txt").write_text("".join(f"{n} {value.format(n)}\n" for n in range(1200)))
    _, error = command("train", "baseline", tmp_path)
    assert f"1,200 of 1,200 photos are missing from {tmp_path / 'images' / 'a'}" in error
    assert "\n" not in error


def test_check_and_train_say_what_they_read(voc):
    plan = plan_run("rarl", voc, "run", "quick", {})
    said = [text.splitlines()[1] for text in (repr(fgnb.check(voc)), str(plan))]
    assert said[0] == said[1] and said[0].startswith("Read from 48 XML files")
    assert "ImageSets/Main/val.txt. The split is the data's own, and val is scored." in said[0]


def test_boxes_are_drawn_and_checked(voc):
    findings = fgnb.check(voc)
    assert not findings.problems and findings._repr_html_().count("<path") >= 8
    (voc / "Annotations/000.xml").write_text(voc_xml([("b", [50, 50, 10, 90], False)]))
    assert "000.jpg is inverted" in fgnb.check(voc).problems[0]


@pytest.mark.parametrize("broken", [True, False])
def test_data_that_cannot_be_trained_on_is_still_described(tmp_path, broken):
    make_tree(tmp_path, "wren/a.jpg")
    if broken:
        Path("wren/a.jpg").write_text("")
    findings = fgnb.check(tmp_path)
    assert "two classes or more" in repr(findings) and "wren" in findings._repr_html_()
