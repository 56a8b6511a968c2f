"""No output destroys anybody's work, and no run gives away a photo or a path."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import SMALL, contents, narrow, program

import fgnb
from fgnb import UserError
from fgnb.files import write_report_file


def test_predictions_replace_only_untouched_predictions(trained, birds, command):
    def predict(out, *flags):
        return command("predict", trained.folder, birds / "007", "--out", out, *flags)[1]

    assert not predict("p.csv") and not predict("p.csv", "--top-k=2") and not predict("locked.csv")
    assert len(pd.read_csv("p.csv")) == 20
    Path("locked.csv").chmod(0o444)
    Path("corrected.csv").write_bytes(Path("p.csv").read_bytes().replace(b"000.jpg,", b"000.jpg,x"))
    Path("labels.csv").write_bytes('Path;Label\na.jpg;Grünfink;"'.encode("cp1252"))
    Path("species.csv").write_text("filename,species\na.jpg,wren\n")
    shutil.copy(trained.folder / "history.csv", ".")
    for name in ["locked.csv", "corrected.csv", "labels.csv", "species.csv", "history.csv"]:
        before = Path(name).read_bytes()
        assert "--overwrite" in predict(name) and Path(name).read_bytes() == before
        assert not predict(name, "--overwrite") and len(pd.read_csv(name)) == 10


def test_a_contact_sheet_and_an_export_replace_only_their_own_kind(birds, trained, command):
    write_report_file(Path("report.html"), "a report")
    Path("model.onnx").write_text("someone else's")
    assert "--overwrite" in command("check", birds, "--out", "report.html")[1]
    assert "--overwrite" in command("export", trained.folder, "model.onnx")[1]
    assert contents(Path()) == {"report.html": b"a report", "model.onnx": b"someone else's"}
    for flags in (["--overwrite"], []):
        printed, error = command("check", birds, "--out", "report.html", *flags)
        assert not error and "shows some of your photos" in printed


def test_an_edited_report_is_moved_aside():
    for text in ("first", "second"):
        write_report_file(Path("report.ipynb"), text)
    Path("report.ipynb").write_text("with my notes")
    write_report_file(Path("report.ipynb"), "third")
    assert sorted(contents(Path()).values()) == [b"third", b"with my notes"]


def test_drawings_are_no_class_and_no_photos(trained, birds):
    data, model = shutil.copytree(birds, Path("data")), fgnb.load(trained)
    photo = data / "007" / "000.jpg"
    for folder in (data / "drawn", data / "007", data, data):
        model.predict(photo, draw=folder)
    assert fgnb.train("nts-net", data, trained.folder, **trained.record.recipe) == trained
    assert len(model.predict(data)) == 30 and not fgnb.check(data).problems
    (drawing,) = data.glob("*.png")
    drawing.write_bytes(b"with my arrows")
    with pytest.raises(UserError, match="overwrite=True"):
        model.predict(photo, draw=data)
    assert drawing.read_bytes() == b"with my arrows"
    model.predict(photo, draw=data, overwrite=True)
    assert drawing.read_bytes().startswith(b"\x89PNG")


def test_without_a_cache_outputs_are_written_but_not_replaced(trained, birds, command, monkeypatch):
    Path("file").touch()
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: Path("file", name))
    words = "predict", trained.folder, birds / "007", "--out", "p.csv"
    assert not command(*words)[1] and "--overwrite" in command(*words)[1]


def test_a_run_holds_no_photo_and_no_path_from_outside_its_data(birds, tmp_path):
    photos = shutil.copytree(birds, tmp_path / "home" / "ada" / "Clients")
    shutil.copy(photos / "007" / "000.jpg", photos / "007" / "010.jpg")
    files = sorted(photos.rglob("*.jpg"))
    sheet = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    sheet["split"] = ["test" if int(file.stem) > 7 else "train" for file in files]
    Path("sheets").mkdir()
    sheet.to_csv("sheets/all.csv", index=False)
    sheet.assign(label="new" + sheet["label"]).to_csv("sheets/new.csv", index=False)
    flags = [f"--set={key}={value}" for key, value in (SMALL | narrow("repmet")).items()]
    done = program("fgnb", "replicate", "repmet", "--data=sheets/all.csv", "--out=runs", *flags)
    assert done.returncode == 0 and "report shows some of the photos" in done.stdout, done.stderr
    assert "without the copies of training photos" in done.stdout
    assert "Without copies" in Path("runs/repmet/report.html").read_text()
    model = fgnb.load("runs/repmet")
    grown = model.enrol("sheets/new.csv", "runs/grown")
    assert all(len(each.explanations(files[0])["thumbnails"][0]) == 3 for each in (model, grown))
    for file in Path("runs").glob("*/[!.]*"):
        content = file.read_bytes()
        assert not any(os.fsencode(x) in content for x in ("ada/", "Clients", tmp_path)), file
        assert b"/9j/" not in content or file.suffix != ".json"  # how a JPEG starts in base64
    assert model.run.table("photos")["path"].is_unique
