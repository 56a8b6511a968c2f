"""What `predict` takes and gives."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fgnb
from fgnb import UserError
from fgnb.data.finding import named_photos
from fgnb.data.photos import read_photo
from fgnb.report.drawing import Picture


@pytest.fixture(scope="module")
def model(trained):
    return fgnb.load(trained)


@pytest.fixture
def bird(birds):
    return read_photo(birds / "007" / "000.jpg").image.crop((0, 0, 256, 200))


def test_one_picture_in_any_form_gets_one_answer_and_one_plot(model, bird):
    tags, pixels = Image.Exif(), np.asarray(bird)
    tags[274] = 6
    bird.rotate(90, expand=True).save("turned 鳥.PNG", exif=tags)
    bird.convert("CMYK").save("print.Tiff")
    bird.save("a.webp", lossless=True)
    forms = [bird, pixels, pixels / 255, Image.open("turned 鳥.PNG"), "print.Tiff", Path("a.webp")]
    table = model.predict([*forms, "."])
    assert len(table) == 9 and len(table.drop(columns="path").astype(str).drop_duplicates()) == 1
    assert table["path"][:4].tolist() == ["<photo 0>", "<photo 1>", "<photo 2>", "turned 鳥.PNG"]
    assert len(model.predict(pixels)) == 1 and len(model.predict(np.stack([pixels] * 2))) == 2
    assert model.explain(pixels)._repr_png_() == model.explain("turned 鳥.PNG")._repr_png_()


@pytest.mark.parametrize(
    ("photo", "cause"),
    [
        (np.zeros((3, 20, 20), np.uint8), r"shape is \(3, 20, 20\)"),
        (np.full((20, 20, 3), 200.0), "floats from 0 to 1"),
        (torch.zeros(3, 20, 20), "not a Tensor"),
        (None, "not a NoneType"),
        ("", "no photo or folder"),
    ],
)
def test_what_is_no_photo_is_named(model, photo, cause):
    with pytest.raises(UserError, match=cause):
        model.predict(photo)


def test_readable_photos_are_finished_and_the_others_listed(model, trained, birds, command):
    folder = shutil.copytree(birds / "007", Path("photos"))
    (folder / "0.jpg").write_text("broken")
    (folder / "gone.jpg").symlink_to("nowhere")
    with pytest.raises(fgnb.UnreadablePhotos) as caught:
        model.predict([folder, "absent.jpg"])
    assert list(caught.value.failures) == ["photos/0.jpg", "photos/gone.jpg", "absent.jpg"]
    sound = model.predict(birds / "007").drop(columns="path")
    assert caught.value.table.drop(columns="path").equals(sound)
    _, error = command("predict", trained.folder, folder, "--out", "p.csv")
    assert "0.jpg" in error and "gone.jpg" in error and len(pd.read_csv("p.csv")) == 10
    assert command("predict", trained.folder, "absent.jpg", "--out", "p.csv")[1]
    assert len(pd.read_csv("p.csv")) == 10


def test_a_file_name_that_is_not_utf8(trained, birds, command):
    shutil.copy(birds / "007" / "000.jpg", os.fsdecode(b"gr\xfcn.jpg"))
    assert not command("predict", trained.folder, ".", "--out", "p.csv", "--draw", "drawn")[1]
    assert len(pd.read_csv("p.csv")) == len(list(Path("drawn").iterdir())) == 1


def test_top_k(model, bird, trained, command):
    best, table = model.predict(bird), model.predict(bird, top_k=5)
    assert table["rank"].tolist() == [1, 2, 3] and sorted(table["label"]) == model.classes
    assert table["confidence"].is_monotonic_decreasing and table[:1][best.columns].equals(best)
    assert table["confidence"].sum() == pytest.approx(1)
    bird.save("a.png")
    lines = command("predict", trained.folder, "a.png", "--top-k", 2)[0].splitlines()
    assert lines[0] == "path,label,confidence,rank" and len(lines) == 3
    with pytest.raises(UserError, match="top_k"):
        model.predict(bird, top_k=0)


@pytest.mark.parametrize("run", ["scene_run", "detector_run"])
def test_top_k_takes_the_place_of_a_threshold(run, request, bird):
    run = request.getfixturevalue(run)
    named = fgnb.load(run, threshold=1e-3).predict(bird)[:2]
    assert fgnb.load(run, threshold=1).predict(bird, top_k=2).drop(columns="rank").equals(named)


def test_a_generator_is_read_only_a_few_photos_ahead(model):
    photos = (np.zeros((8, 8, 3), np.uint8) for _ in range(10_000))
    next(model.predictor.rows(named_photos(photos), "", explain=False))
    assert len(list(photos)) > 9000


def test_a_generator_may_reuse_or_close_what_it_gave(model, birds):
    files, frame = sorted(birds.rglob("*.jpg"))[::3], np.zeros((256, 256, 3), np.uint8)

    def frames():
        for file in files:
            with Image.open(file) as image:
                yield image
            frame[:] = read_photo(file).image
            yield frame

    expected = model.predict([read_photo(file).image for file in files])["confidence"]
    assert model.predict(frames())["confidence"].tolist() == expected.repeat(2).tolist()


@pytest.mark.filterwarnings("error")
def test_a_name_in_another_script_is_drawn_with_a_font_that_has_it():
    figure = Picture()
    title = figure.suptitle("の")
    figure._repr_png_()
    assert len(title.get_fontfamily()) == 2
