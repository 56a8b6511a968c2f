"""One data set gives the same records in each tool's layout, and what is unclear stops the run."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from conftest import make_tree
from PIL import Image, ImageOps

from fgnb import UserError
from fgnb.api import _split_to_score
from fgnb.data.records import with_boxes, with_pixel_boxes
from fgnb.data.sources import open_data
from fgnb.data.splits import prepare_splits

CLASSES = ["007", "no", "Grünfink"]
W, H = 40, 30


class Photo(NamedTuple):
    name: str
    split: str
    objects: list


def draw(seed, most):
    """Photos with up to `most` objects each, and a spelling for each split."""
    rng, photos = random.Random(seed), []
    for number in range(12):
        labels = [CLASSES[number % 3], *rng.choices(CLASSES, k=rng.randrange(most))]
        corners = [(rng.randrange(20), rng.randrange(15)) for _ in labels]
        boxes = [[x, y, x + rng.randint(3, 20), y + rng.randint(3, 15)] for x, y in corners]
        name, split = f"p{rng.getrandbits(32):x}.v2", ["train", "val", "test"][number // 4]
        photos.append(Photo(name, split, list(zip(labels, boxes, strict=True))))
    spellings = [["train", "Training"], ["val", "valid", "VALIDATION"], ["test", "Testing"]]
    return photos, {names[0]: rng.choice(names) for names in spellings}


def save(path, content=None):
    """Writes lines of text, or else a photo, into the folder `data`."""
    (file := Path("data", path)).parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.new("L", (W, H)).save(file)
    else:
        file.write_text("\n".join(content), "utf-8")


def xml(objects, size=(W, H)):
    yield "<annotation><filename>stale.jpg</filename>"
    yield "<size><width>{}</width><height>{}</height></size>".format(*size)
    for label, (x0, y0, x1, y1) in objects:
        box = f"<xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
        yield f"<object><name>{label}</name><bndbox>{box}</bndbox></object>"
    yield "</annotation>"


def coco(photos, folder="", size=(W, H), **more):
    images = [
        {"id": x.name, "file_name": f"{folder}{x.name}.png", "width": size[0], "height": size[1]}
        for x in photos
    ]
    annotations = [
        {"image_id": x.name, "category_id": CLASSES.index(label), "bbox": [a, b, c - a, d - b]}
        | more
        for x in photos
        for label, (a, b, c, d) in x.objects
    ]
    categories = [{"id": n, "name": x, "supercategory": "all"} for n, x in enumerate(CLASSES)]
    categories.append({"id": 9, "name": "all", "supercategory": "none"})
    yield json.dumps({"images": images, "annotations": annotations, "categories": categories})


def yolo(objects):
    for label, (a, b, c, d) in objects:
        centre = f"{(a + c) / 2 / W:.6f} {(b + d) / 2 / H:.6f}"
        yield f"{CLASSES.index(label)} {centre} {(c - a) / W:.6f} {(d - b) / H:.6f}"


def yaml(folder, names):
    yield from (f"{key}: {folder.format(name)}" for key, name in names.items())
    yield f"names: [{', '.join(CLASSES)}]"


def rows(header, line):
    """A sheet with a row for each object."""
    return lambda photos: [
        *filter(None, [header]),
        *(line.format(x, label, *box) for x in photos for label, box in x.objects),
    ]


def one_hot(photos):
    yield ", ".join(["filename", *CLASSES])
    for x in photos:
        yield ", ".join([f"{x.name}.png", *(str(int(c in dict(x.objects))) for c in CLASSES)])


def ids(photos):
    return [x.name for x in photos]


def each_xml(photos):
    return xml(photos[0].objects)


def each_yolo(photos):
    return yolo(photos[0].objects)


# A photo's path, and each label file's path with what writes it for the photos that share it.
BOXED = {
    "Roboflow's COCO": ("{split}/{name}", {"{split}/_annotations.coco.json": coco}),
    "CVAT's COCO": ("images/{split}/{name}", {"annotations/instances_{split}.json": coco}),
    "one COCO file": ("{split}/{name}", {"result.json": lambda x: coco(x, "C:\\upload\\")}),
    "COCO beside photos": ("{split}/{name}", {"{split}/{name}.json": coco}),
    "LabelImg": ("{split}/{name}", {"{split}/{name}.xml": each_xml}),
    "XML apart": ("{split}/img/{name}", {"{split}/ann/{name}.xml": each_xml}),
    "XML and lists": ("photos/{name}", {"xml/{name}.xml": each_xml, "{split}.txt": ids}),
    "lists of a project": (
        "JPEGImages/{name}",
        {"Annotations/{name}.xml": each_xml, "ImageSets/birds_{split}.txt": ids},
    ),
    "Ultralytics": ("images/{split}/{name}", {"labels/{split}/{name}.txt": each_yolo}),
    "Roboflow's YOLO": ("{split}/images/{name}", {"{split}/labels/{name}.txt": each_yolo}),
    "CVAT's YOLO": (
        "obj_{split}_data/{name}",
        {"obj_{split}_data/{name}.txt": each_yolo, "obj.names": lambda _: CLASSES}
        | {"{split}.txt": lambda photos: [f"data/elsewhere/{x.name}.png" for x in photos]},
    ),
    "a sheet of boxes": (
        "{split}/{name}",
        {
            "{split}/_annotations.csv": rows(
                "filename,width,height,class,xmin,ymin,xmax,ymax",
                "{0.name}.png,40,30,{1},{2},{3},{4},{5}",
            )
        },
    ),
    "two formats": ("{split}/{name}", {"{split}/{name}.xml": each_xml, "{split}.json": coco}),
}
TAGGED = {
    "COCO without boxes": ("all/{name}", {"{split}.json": lambda x: coco(x, bbox=None)}),
    "one-hot": ("{split}/{name}", {"{split}/_classes.csv": one_hot}),
    "Hugging Face": (
        "{split}/{name}",
        {"{split}/metadata.csv": rows("file_name,label", "{0.name}.png,{1}")},
    ),
    "ids": ("images/{name}", {"{split}_labels.csv": rows("id,breed", "{0.name},{1}")}),
    "unknown headings": ("day/{name}", {"x.csv": rows("Art;Foto;Teil", "{1};{0.name};{0.split}")}),
    "no header": ("images/{name}", {"{split}.txt": rows("", "{0.name}.png {1}")}),
}
FOLDERS = {
    "split, then class": ("{split}/{label}/{name}", {}),
    "class, then split": ("{label}/{split}/{name}", {}),
    "doubled": ("birds/seg_{split}/seg_{split}/{label}/{name}", {}),
    "lists": ("images/{label}/{name}", {"meta/{split}.txt": ids}),
    "a sheet of splits": ("{label}/{name}", {"x.csv": rows("file,set", "{0.name},{0.split}")}),
    "XML in classes": ("{split}/{label}/{name}", {"{split}/{label}/{name}.xml": each_xml}),
}
YAML = {"Ultralytics": "/content/set/images/{}", "Roboflow's YOLO": "../{}/images"}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", [*BOXED, *TAGGED, *FOLDERS])
def test_every_layout_gives_the_same_records(layout, seed):
    photos, names = draw(f"{layout} {seed}", 1 if layout in FOLDERS else 3)
    photo_path, writers = (BOXED | TAGGED | FOLDERS)[layout]
    files, expected = {}, {}
    for photo in photos:
        fields = {"name": photo.name, "split": names[photo.split], "label": photo.objects[0][0]}
        save(path := f"{photo_path.format(**fields)}.png")
        expected[path] = [sorted(dict(photo.objects)), photo.split]
        expected[path] += [photo.objects] * (layout in BOXED)
        for file, write in writers.items():
            files.setdefault((file.format(**fields), write), []).append(photo)
    for (file, write), listed in files.items():
        save(file, write(listed))
    if layout in YAML:
        save("data.yaml", yaml(YAML[layout], names))
    records = with_pixel_boxes(open_data("data"))
    found = {
        row.path: [row.labels, row.split]
        + ([[each[:2] for each in row.objects]] if layout in BOXED else [])
        for row in records.as_multilabel().table.itertuples()
    }
    assert found == expected and records.classes == sorted(CLASSES)
    assert not (layout in FOLDERS and records.multilabel) and not records.unlabelled


TWO = ["a/1.png", "a/2.png", "b/3.png"]
BOX = [("007", [1, 2, 9, 9])]


@pytest.mark.parametrize(
    ("photos", "files", "cause"),
    [
        (["train/1.png", "valid/2.png", "test/3.png"], {}, "have no labels"),
        ([*TWO, "val/4.png"], {}, "must be in"),
        (["a/train/1.png", "b/test/2.png", "c/3.png"], {}, "These are not: c/3.png"),
        (TWO, {"x.csv": ["path,label", "1.png,a", "2.png,b"]}, r"disagree: a/2.png \(b\)"),
        (TWO, {"x.csv": ["path,label,split", "1.png,a,test"]}, "in no split.*a/2.png"),
        (TWO, {"x.csv": ["id,label", "1,c"], "y.csv": ["id,label", "1,d"]}, "several sheets"),
        (TWO, {"x.csv": ["file,age,kind", "1.png,3,c"]}, "x.csv .* not clear which column"),
        (TWO, {"x.csv": ["file,habitat", "1.png,c"]}, "add .ignore=x.csv"),
        (TWO, {"x.csv": ["file,label,set", "1.png,c,train", "2.png,d,other"]}, "split must be"),
        (TWO, {"x.csv": ["file,c,d", "1.png,1,0", "2.png,,"]}, "row 3: give 0 or 1"),
        (TWO, {"x.csv": ["file,tags", "1.png,c d", "2.png,c e"]}, "several labels joined"),
        (["a/p1.png", "b/p2.png"], {"x.json": ['{"p1": "c", "p2": "d"}']}, "understand: x.json"),
        (TWO, {"x.csv": ["file,label", "1.png,c", "1.jpg,d"]}, "not in .*: 1.jpg"),
        (TWO, {"x.csv": ["image,label", '1.png,"[{""x"": 5}]"']}, "row 2: the label is JSON"),
        (TWO, {"x.jsonl": ['{"file": "1.png"}', '{"file": "2.png"}']}, "understand: x.jsonl"),
        (TWO, {"a/1.json": ['{"shapes": []}']}, "understand: a/1.json"),
        (TWO, {"a/1.txt": ["Car 0 0 1.5 20 30"]}, "understand: a/1.txt"),
        (["d1/1.png", "d2/2.png"], {"labels.csv": ["id,kind", "7,c"]}, "understand: labels.csv"),
        (TWO, {"license_plates.json": ['["1.png", "2.png"]']}, "understand: license_plates"),
        (TWO, {"labels.xls": [""]}, "understand: labels.xls"),
        (TWO, {"birds.xls": ["\5\0\0001.png\5\0\0002.png"]}, "understand: birds.xls"),
        (TWO, {"x.lst": ["0\t1\t1.png", "1\t0\t2.png"]}, "understand: x.lst"),
        (TWO, {"robins.txt": ["1.png", "3.png"]}, "understand: robins.txt"),
        (TWO, {"x.csv": ["file,label,fold1,fold2", "1,c,train,test", "2,d,test,train"]}, "fold2"),
        (TWO, {"x.csv": ["file,label,train,test", "1.png,c,1,1"]}, "row 2: the split must"),
        (TWO, {"x.csv": ["file,label,is_valid", "1.png,c,1", "2.png,c,?"]}, "row 3: the split"),
        (TWO, {"x.csv": ["file,label,x0,y0,x1,y1,angle", "1.png,c,1,1,9,9,0.5"]}, "is turned"),
        (["valid/1.png", "invalid/2.png"], {}, "A class may not have a split's name"),
        (TWO, {"a/1.txt": [*yolo(BOX)]}, "a/1.txt, but no data.yaml"),
        (TWO, {"a/1.txt": ["7 .5 .5 .1 .1"], "classes.txt": ["c"]}, "1.txt: it has the class 7"),
        (TWO, {"a/1.txt": ["0 20 20 9 9"], "classes.txt": ["c"]}, "1.txt: .* not in fractions"),
        (TWO, {"a/1.xml": [*xml(BOX)], "x.csv": ["id,label", "1,c"]}, "labels that differ"),
        (TWO, {"train.txt": ["1", "3"]}, "in no split's list: a/2.png"),
        (["x/1.png", "y/1.png"], {"x.csv": ["file,label", "1.png,a"]}, "x/1.png and y/1.png"),
        (
            ["train/a/1.png", "test/a/2.png"],
            {"x.csv": ["path,label,split", "1.png,a,test", "2.png,a,train"]},
            "disagree on the split",
        ),
    ],
)
def test_what_is_unclear_stops_and_is_named(photos, files, cause):
    for path, content in [*dict.fromkeys(photos).items(), *files.items()]:
        save(path, content)
    with pytest.raises(UserError, match=cause):
        open_data("data")


def test_files_that_hold_no_labels_change_nothing():
    for path in [*TWO, "bullet_train/4.png", "test_tube/5.png"]:
        save(path)
    before = open_data("data").table
    save("README.txt", ["1.png, 2.png and 3.png are by me"])
    save("a/1.json", ['{"title": "1.png", "views": 3}'])
    save("a/2.txt", ["A bird on a branch"])
    save("a/2.xml", ["<camera/>"])
    save("notes.txt", ["1.png is blurred, and 2.png too"])
    save("a/urls.txt", ["https://example.org/1.png", "https://example.org/2.png"])
    save("metadata.csv", ["file,photographer,lat,lon", "1.png,c,1.5,2", "2.png,d,1.7,2"])
    for name in ("run", "photos"):
        save(f"results/run/{name}.json", ['["a/1.png", "a/2.png"]'])
    save("history.csv", ["epoch,loss", "1,0.5", "2,0.4"])
    save("sample_submission.csv", ["id,label", "1,b"])
    save("classes.csv", ["id,name", "1,a", "2,b", "3,bullet_train", "4,test_tube"])
    save("seen.csv", ["file,day,kind", "1.png,Monday,a", "3.png,Friday,b"])
    save("mine.csv", ["file,age,kind", "1.png,3,c"])
    assert open_data("data?ignore=mine.csv").table.equals(before) and len(before) == 5


def test_an_unlabelled_test_folder_is_passed_over_and_that_is_said(tmp_path):
    names = [f"train/{label}/{n}.jpg" for label in "ab" for n in range(5)]
    records = prepare_splits(open_data(make_tree(tmp_path, *names, "test/1.jpg")))
    assert sorted(records.table["path"]) == names and "test split has no labels" in records.about


@pytest.mark.parametrize(
    ("yes", "no"), [("1.0", "0.0"), ("TRUE", "False"), ("1E+00", "0"), ("1", "")]
)
def test_a_column_for_each_class_beside_another(yes, no):
    for path in TWO:
        save(path)
    save("x.csv", ["file,c,note,d", f"1.png,{yes},dim,{no}", f"3.png,{yes},,{yes}"])
    assert open_data("data/x.csv").table["labels"].tolist() == [["c"], ["c", "d"]]


def test_a_competitions_folder():
    for path in ["train_images/1.png", "train_images/2.png", "test_images/1.png", "masks/2.png"]:
        save(path)
    save("train.csv", ["image_id,label", "1,c", "2,d"])
    save("test.csv", ["image_id", "1"])
    records = open_data("data")
    assert records.table.values.tolist() == [
        ["train_images/1.png", "c"],
        ["train_images/2.png", "d"],
    ]
    assert records.unlabelled == ("test",)


@pytest.mark.parametrize(
    ("header", "first", "second", "splits"),
    [
        ("is_training_image", "1", "0", ["train", "test"]),
        ("test", "False", "True", ["train", "test"]),
        ("train,valid,test", "1,0,0", "0,1,0", ["train", "val"]),
        ("data_split", "Train", "dev", ["train", "val"]),
        ("valid", "0", "1", []),
        ("invalid", "0", "1", []),
        ("split", "train", "train", []),
    ],
)
def test_a_sheets_columns_of_splits(header, first, second, splits):
    for path in TWO:
        save(path)
    save("x.csv", [f"file,label,{header}", f"1.png,c,{first}", f"2.png,d,{second}"])
    assert list(open_data("data").table.get("split", [])) == splits


def test_a_train_among_the_columns_for_classes_is_the_vehicle():
    for path in TWO:
        save(path)
    save("x.csv", ["file,bus,train,is_valid", "1.png,0,1,1", "2.png,1,0,0"])
    table = open_data("data").table
    assert table[["label", "split"]].values.tolist() == [["train", "val"], ["bus", "train"]]


def test_numbered_photos_need_no_known_heading():
    for path in ["train/1.png", "train/2.png", "train/3.png"]:
        save(path)
    save("train.csv", ["id_code,diagnosis", "1,0", "2,4", "3,0"])
    records = open_data("data")
    assert list(records.table["label"]) == ["0", "4", "0"]
    assert "split" not in records.table and len(_split_to_score(records, "train")) == 3


@pytest.mark.parametrize(
    "url",
    ["/data/upload/1/0a1b2c3d-a%20b.png", "/data/local-files/?d=a%20b.png", "s3://x/a b.png?v=2"],
)
def test_a_photo_is_found_by_its_url(url):
    save("photos/a b.png")
    save("x.csv", ["image,choice", f"{url},c"])
    assert list(open_data("data").table["path"]) == ["photos/a b.png"]


def test_a_data_yaml_may_give_one_folder_for_val_and_test():
    for split in ("train", "test"):
        save(f"{split}/1.png")
        save(f"{split}/1.txt", yolo(BOX))
    save("data.yaml", yaml("{}", {"train": "train", "val": "test", "test": "test"}))
    assert list(open_data("data").table["split"]) == ["val", "train"]


def test_class_folders_for_one_split_and_a_sheet_for_another():
    for path in ["train/a/1.png", "train/b/2.png", "val/images/1.png"]:
        save(path)
    save("val/labels.csv", ["1.png,b"])
    assert open_data("data").table[["label", "split"]].values.tolist() == [
        ["a", "train"],
        ["b", "train"],
        ["b", "val"],
    ]


def test_a_broken_link_to_a_class_is_named(tmp_path):
    (make_tree(tmp_path, *TWO) / "003.Wren").symlink_to("unplugged")
    with pytest.raises(UserError, match="lead nowhere.*003.Wren"):
        open_data(tmp_path)


def test_roboflows_augmented_copies_stay_on_one_side(tmp_path):
    names = [f"{c}/p{n}_jpg.rf.{k:032}.jpg" for c in "ab" for n in range(10) for k in range(3)]
    table = prepare_splits(open_data(make_tree(tmp_path, *names))).table
    sides = table.groupby(table["path"].str.partition(".")[0])["split"].nunique()
    assert set(sides) == {1} and set(table["split"]) == {"train", "test"}


@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_boxes_follow_a_photo_that_was_resized_or_is_turned_by_its_tag(scale, orientation, suffix):
    stored, tags = Image.new("L", (W * scale, H * scale)), Image.Exif()
    stored.paste(255, [scale * x for x in (4, 2, 14, 22)])
    save("1.xml", xml([("007", [4, 2, 14, 22])]))
    tags[274] = stored.getexif()[274] = orientation
    stored.save(f"data/1.{suffix}", exif=tags)
    ((found,),) = with_boxes(open_data("data")).table["objects"]
    assert found.box == list(ImageOps.exif_transpose(stored).getbbox())


@pytest.mark.parametrize("size", [(H, W), (W, W), (W // 4, H // 4)])
def test_a_photo_of_another_shape_or_boxes_of_another_size_are_refused(size):
    save("1.png")
    save("1.xml", xml([("007", [4, 2, 14, 22])], size))
    with pytest.raises(UserError, match=f"1.png is 40x30, not {size[0]}x{size[1]}"):
        with_boxes(open_data("data"))


def test_a_turned_box_is_enclosed():
    save("1.png")
    photo = Photo("1", "", [("007", [10, 10, 30, 20])])
    save("x.json", coco([photo], attributes={"rotation": 30}))
    corners = np.array([-10 - 5j, 10 - 5j, 10 + 5j, -10 + 5j]) * np.exp(1j * np.pi / 6) + 20 + 15j
    expected = [min(corners.real), min(corners.imag), max(corners.real), max(corners.imag)]
    assert open_data("data").table["objects"][0][0].box == pytest.approx(expected, abs=0.01)


def test_a_box_of_rolabelimg_is_enclosed():
    save("1.png")
    box = f"<cx>20</cx><cy>15</cy><w>20</w><h>10</h><angle>{np.pi / 2}</angle>"
    found = f"<object><name>a</name><robndbox>{box}</robndbox></object>"
    save("1.xml", [f"<annotation>{found}</annotation>"])
    assert open_data("data").table["objects"][0][0].box == [15, 5, 25, 25]


def test_boxes_in_per_cent_are_refused():
    save("x.csv", ["path,label,x0,y0,x1,y1", *(f"1.png,a,{n},20,60,95" for n in range(5))])
    Image.new("L", (640, 480)).save("data/1.png")
    with pytest.raises(UserError, match="x.csv .* look like per cent"):
        with_boxes(open_data("data"))
