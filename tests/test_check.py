"""`fgnb check`."""

import shutil
from pathlib import Path

import pytest
from conftest import AWKWARD, make_tree, voc_xml

import fgnb
from fgnb.data.photos import read_photo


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
    assert error == 1 and printed.count("Problem: ") == 4 and Path("sheet.html").exists()
    for fault in [
        "broken.jpg",
        "no training photo: dodo",
        "several splits: test/007/leak.png (test), train/007/003.jpg (train)",
        "different labels: train/007/004.jpg (train), train/007 /twin.jpg (train)",
        "training photos: 007  (2), dodo (0)",
        "case or spacing: '007', '007 '",
        "1 .cr2",
    ]:
        assert fault in printed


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
