"""Label sheets, as people and their spreadsheets save them."""

import datetime
import shutil
import unicodedata
from pathlib import Path

import openpyxl
import pytest
from conftest import TINY, make_tree, narrow, some_scenes
from PIL import Image

import fgnb
from fgnb import UserError
from fgnb.data.records import with_boxes
from fgnb.data.sources import open_data
from fgnb.engine.tasks import Detection

CLEAN = "path,label,split\nday 1/a.jpg,007,train\nday 1/ä.jpg,NA,train\nday 2/c.jpg,=鳥,test\n"
EXPECTED = [
    ["day 1/a.jpg", "007", "train"],
    ["day 1/ä.jpg", "NA", "train"],
    ["day 2/c.jpg", "=鳥", "test"],
]
BOXES = "path;label;x0;y0;x1;y1\n"


@pytest.fixture
def sheet(tmp_path):
    """Saves some text beside the photos of `CLEAN`, and reads it."""
    root = make_tree(tmp_path / "mine", *(row[0] for row in EXPECTED))

    def read(text, encoding="utf-8"):
        (root / "labels.csv").write_bytes(text.encode(encoding))
        return open_data("mine/labels.csv")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n\r\n,,\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("path,label,split", '"Path"," LABEL ",Split\xa0'),
        'sep=,\nBirds; 12" prints, 2026\n\n' + CLEAN,
        CLEAN.replace("/", "\\").replace("day 2", ".\\DAY 2"),
        CLEAN.replace("train", "Training").replace("=", "'="),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN + CLEAN,
    ],
)
def test_a_sheet_as_people_save_it(sheet, text, encoding):
    assert sheet(text, encoding).table.values.tolist() == EXPECTED


def test_a_workbook(sheet):
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    page = book.create_sheet()
    for row in [["Birds"], [], [None, "Label", "Path", "Split"]]:
        page.append(row)
    for path, label, split in EXPECTED:
        page.append([datetime.date(2026, 1, 1), label, path, split])
    page["B4"], page["B4"].number_format, page["B6"].data_type = 7, "000", "s"
    book.save("mine/labels.XLSX")
    assert open_data("mine/labels.XLSX").table.values.tolist() == EXPECTED
    for lost in (datetime.date(2026, 3, 4), "#N/A", "=A1"):
        page["B5"] = lost
        book.save("mine/labels.xlsx")
        with pytest.raises(UserError, match="row 5, the label is a date, an error, or a formula"):
            open_data("mine/labels.xlsx")
    Path("mine/labels.xlsx").write_text(CLEAN)
    with pytest.raises(UserError, match="as an Excel workbook"):
        open_data("mine/labels.xlsx")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("label", "Art").replace("\n", ",x\n"), "not clear which column"),
        ("Foto,Art\nx,007", "no header row with the columns path and label"),
        (CLEAN.replace("split", "Label"), "several columns called label"),
        ("path,label\n", "no rows"),
        (CLEAN.replace("NA", "gull, herring"), "row 3 has more cells"),
        (CLEAN.replace("NA", '"gull'), "row 3 has a stray quotation mark"),
        (CLEAN.replace("NA", ""), "row 3: give a label"),
        (CLEAN.replace("day 1/a.jpg", ""), "row 2: the path is empty"),
        (CLEAN.replace("test", ""), "row 4: the split must be"),
        (CLEAN + "day 1/a.jpg,007,test", "row 2, 5: one photo is in several splits"),
        (CLEAN.replace(".jpg", "2.jpg"), "day 1/a2.jpg, day 1/ä2.jpg, day 2/c2.jpg"),
        (CLEAN.replace("day 2/c", "day 2/a"), "not in .*: day 2/a.jpg"),
        (CLEAN.replace("day 2/c", "day 3/a"), "not in .*: day 3/a.jpg"),
        (BOXES + "day 1/a.jpg;a;1;2;3;", "row 2: a box needs four numbers"),
        (BOXES + "day 1/a.jpg;;1;2;3;4", "row 2: a box needs a label"),
        (BOXES + "day 1/a.jpg;a;1;2;1,250;4", "decimals or thousands"),
        (BOXES + "day 1/a.jpg;a;1;2,5;1.250;4", "decimals or thousands"),
        (BOXES + "day 1/a.jpg;a;0.1;0.2;0.9;1", "fractions"),
        (BOXES.replace("x1;y1", "w;h") + "day 1/a.jpg;a;1;2;3;4", "A box needs x0, y0, x1 and y1"),
    ],
)
def test_what_is_unclear_is_named(sheet, text, cause):
    with pytest.raises(UserError, match=cause):
        sheet(text)


@pytest.mark.parametrize("mark", [", ", ";", "|", " ", "/"])
def test_several_labels_in_a_cell_are_never_a_class(sheet, mark):
    with pytest.raises(UserError, match="row 4: .* looks like several labels"):
        sheet(CLEAN.replace("=鳥", f'"NA{mark}007"'))
    cut = open_data(f"mine/labels.csv?separator={mark.strip() or mark}")
    assert cut.table["labels"].tolist() == [["007"], ["NA"], ["007", "NA"]]
    assert f"NA{mark}007" in open_data("mine/labels.csv?separator=none").classes


def test_a_label_may_have_a_comma_or_be_a_saved_list(sheet):
    text = CLEAN.replace("007", '"gull, herring"').replace("NA", '"gull, common"')
    assert sheet(text).classes == ["=鳥", "gull, common", "gull, herring"]
    assert sheet(CLEAN.replace("007", "\"['a', 'b']\"")).table["labels"][0] == ["a", "b"]


def test_the_user_names_the_columns(sheet):
    sheet(CLEAN)
    rows = CLEAN.replace("\n", ",x\n").replace("path,label,split,x", "Foto,Art,Teil,label")
    Path("mine/labels.csv").write_text(rows, "utf-8")
    for data in ("mine/labels.csv", "mine"):
        assert open_data(f"{data}?path=foto&label=Art&split=Teil").table.values.tolist() == EXPECTED
    for option, cause in [("label=Sorte", "no column 'Sorte'"), ("lable=Art", "mean 'label'")]:
        with pytest.raises(UserError, match=cause):
            open_data(f"mine/labels.csv?{option}")


def test_a_number_that_excel_may_have_shortened_is_no_label(sheet):
    book = openpyxl.Workbook()
    for row in [["path", "label"], ["day 1/a.jpg", 1.1], ["day 2/c.jpg", 1.10]]:
        book.active.append(row)
    book.save("mine/labels.xlsx")
    with pytest.raises(UserError, match="row 2, the label is the number 1.1, .* from 1.10"):
        open_data("mine/labels.xlsx")
    assert sheet(CLEAN.replace("007", "1.1").replace("NA", "1.10")).classes[:2] == ["1.1", "1.10"]


def test_a_legacy_code_page_is_named(sheet):
    with pytest.raises(UserError, match="save it as UTF-8"):
        sheet(CLEAN.replace("鳥", ""), "cp1252")


def test_labels_that_look_alike_are_one_class(sheet):
    assert sheet(CLEAN.replace("007", "a b\u200b").replace("NA", "a\xa0b")).classes[1:] == ["a b"]


def test_repeated_rows_give_several_labels(sheet):
    records = sheet(CLEAN.replace("NA", "") + "day 1/a.jpg,NA,train")
    assert records.table["labels"].tolist() == [["007", "NA"], [], ["=鳥"]]


def test_a_detector_is_not_taught_objects_that_lack_a_box(sheet):
    records = sheet(BOXES + "day 1/a.jpg;a;0;0;3;3\nday 2/c.jpg;b")
    assert records.classes == ["a", "b"]
    with pytest.raises(UserError, match="row 3 has none"):
        with_boxes(records)


def test_boxes_are_of_the_upright_photo(sheet):
    tags = Image.Exif()
    tags[274] = 6
    Image.new("RGB", (200, 100)).save("mine/day 1/a.jpg", exif=tags)
    records = with_boxes(sheet(BOXES + "day 1/a.jpg;a;25;100;50;200"))
    assert Detection(["a"]).targets(records).tolist() == [[[0.25, 0.5, 0.5, 1, 0, 0]]]


def test_a_folder_is_read_by_its_sheet_unless_its_folders_are_the_classes(sheet):
    sheet(CLEAN)
    assert open_data("mine").table.values.tolist() == EXPECTED
    for text in ["path,label\nday 1/a.jpg,day 1", CLEAN.replace("split", "confidence")]:
        sheet(text)
        assert open_data("mine").table["label"].tolist() == ["day 1", "day 1", "day 2"]


def test_a_broken_sheet_in_a_folder_is_not_passed_over(sheet):
    sheet(CLEAN)
    Path("mine/notes.txt").write_bytes("grün".encode("cp1252"))
    assert open_data("mine").table.values.tolist() == EXPECTED
    Path("mine/labels.csv").write_bytes(CLEAN.encode("cp1252", "replace"))
    with pytest.raises(UserError, match="labels.csv: save it as UTF-8"):
        open_data("mine")


def test_a_sheet_trains_the_run_that_its_folders_train(trained, birds, tmp_path):
    root = shutil.copytree(birds, tmp_path / "copy")
    rows = [f"{file.relative_to(root)};{file.parent.name}" for file in root.rglob("*.jpg")]
    (root / "labels.csv").write_text("\n".join(["path;label", *rows]), "utf-8")
    run = fgnb.train("nts-net", root / "labels.csv", "run", "quick", **TINY)
    assert run.table("predictions").equals(trained.table("predictions"))


@pytest.mark.parametrize("paper", ["rarl", "repmet-detector"])
def test_a_sheet_of_boxes_is_the_data_that_voc_files_are(paper, voc):
    rows = [
        ",".join(map(str, [f"JPEGImages/{file.name}", label, split, *box]))
        for _, split, file, objects in some_scenes()
        for label, box, _ in objects
    ]
    (voc / "boxes.csv").write_text("\n".join(["path,label,split,xmin,ymin,xmax,ymax", *rows]))
    run = fgnb.train(paper, voc / "boxes.csv", "run", **TINY, **narrow(paper))
    assert fgnb.evaluate(run, voc) == run.metrics
