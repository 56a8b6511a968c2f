"""The command line, papermill and the wheel, as users run them."""

import csv
import json
import os
import shutil
import zipfile

import pytest
from conftest import ROOT, SMALL, SMALL_FLAGS, program

NOTEBOOK = ROOT / "nbs" / "experiments" / "replicate.ipynb"


def assert_one_message(result, cause):
    assert result.returncode != 0 and "Traceback" not in result.stderr, result.stderr
    assert result.stderr.count("Error: ") == 1 and cause in result.stderr, result.stderr
    assert len(result.stderr.partition("Error: ")[2].splitlines()) <= 3, result.stderr


def test_help_imports_nothing_heavy():
    result = program("fgnb", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "replicate" in result.stdout and "typer" in imported
    assert not imported & {"torch", "pandas", "numpy", "papermill", "pydantic"}


@pytest.mark.parametrize("paper", ["nts-net", "p2p-net", "ws-dan"])
def test_train_evaluate_predict(command, birds, tmp_path, paper):
    printed, error = command("train", paper, birds, "--out", "run", *SMALL_FLAGS)
    assert not error and "top1" in printed
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert json.loads(command("evaluate", "run", birds, "--json")[0]) == record["metrics"]

    shutil.copy(birds / "007" / "000.jpg", "=1+1.jpg")
    photos = ["=1+1.jpg", birds / "007" / "000.jpg", birds / "<i>Grünfink" / "000.jpg"]
    assert not command("predict", "run", *photos, "--out", "new/p.csv", "--draw", "drawn")[1]
    rows = list(csv.DictReader((tmp_path / "new/p.csv").read_text("utf-8-sig").splitlines()))
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert [row["path"] for row in rows] == ["'=1+1.jpg", *map(str, photos[1:])]
    assert len(list((tmp_path / "drawn").glob("*.png"))) == 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["train", "nts-net", "nowhere"], "no folder 'nowhere'"),
        (["train", "nts-net", "cub"], "fgnb download cub"),
        (["train", "ntsnet"], "Did you mean 'nts-net'"),
        (["train", "baseline", "--set", "num_parts=2"], "Unknown setting 'num_parts'"),
        (["train", "baseline", "--set", "out=x"], "Unknown setting 'out'"),
        (["train", "baseline", "--set", "epochs"], "KEY=VALUE"),
        (["evaluate", "nowhere"], "not a run folder"),
        (["predict", "run", "a.jpg", "--out", "b.jpg"], ".csv"),
    ],
)
def test_mistakes(command, tmp_path, words, cause):
    printed, error = command(*words)
    assert not printed and error.startswith("Error: ") and cause in error
    assert not list(tmp_path.iterdir())


def test_weights_that_cannot_be_had_stop_the_replication(tmp_path, birds):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    result = program("fgnb", "replicate", "--data", birds, "--out", "runs", env=offline)
    assert_one_message(result, "Cannot download or load the weights")
    assert not (tmp_path / "runs").exists()


def test_an_unknown_setting_stops_the_replication(tmp_path):
    assert_one_message(program("fgnb", "replicate", "--set", "epocs=1"), "Did you mean 'epochs'")
    result = program("papermill", NOTEBOOK, "out.ipynb", "-p", "epocs", 1)
    assert result.returncode != 0 and "Did you mean 'epochs'" in result.stderr
    assert not (tmp_path / "results").exists()


def test_replicate_through_papermill(tmp_path):
    parameters = {"paper": "nts-net", "data": "toy", "out": "runs", **SMALL, "epochs": 2}
    flags = [word for pair in parameters.items() for word in ("-p", *pair)]
    result = program("papermill", NOTEBOOK, "out.ipynb", *flags, "--log-output")
    assert result.returncode == 0, result.stderr
    ours, plain = (
        json.loads((tmp_path / "runs" / name / "run.json").read_text())
        for name in ("nts-net", "nts-net-baseline")
    )
    assert not plain["recipe"].pop("discriminant") and plain["recipe"].pop("pooling") == "mean"
    assert plain["recipe"].items() < ours["recipe"].items() and plain["recipe"]["epochs"] == 2
    page = (tmp_path / "runs" / "nts-net" / "report.html").read_text()
    figures = [ours["metrics"]["top1"], plain["metrics"]["top1"], 87.5, 84.5]
    for figure in [*figures, ours["metrics"]["other_photo_holds_head"]]:
        assert f"<td>{figure:.1f}</td>" in page
    assert "Not the paper&#x27;s data" in page and "toy scores" in page
    assert page.count("<img") == 4 and "<script" not in page and 'src="http' not in page


def test_replicate_from_a_wheel_on_a_users_folder(tmp_path, birds):
    source = tmp_path / "source"
    for name in ("fgnb", "nbs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    built = program("python", "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        modules = {file.relative_to(ROOT).as_posix() for file in (ROOT / "fgnb").rglob("*.py")}
        book = {name for name in modules if name.startswith("fgnb/book/")}
        assert {*modules - book, "fgnb/experiments/report.ipynb"} <= set(wheel.namelist())
        assert book and book.isdisjoint(wheel.namelist())
        wheel.extractall("site")

    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = program("fgnb", "replicate", "--data", birds, *SMALL_FLAGS, env=installed)
    assert result.returncode == 0, result.stderr
    (page,) = (tmp_path / "results" / "runs").glob("*/nts-net/report.html")
    assert f"Report: {page}" in result.stdout and page.with_suffix(".ipynb").is_file()
    assert "Not measured" in page.read_text() and "Warning" not in result.stderr
    assert json.loads(page.with_name("run.json").read_text())["commit"] is None
    for paper, figures, headings in [
        ("p2p-net", 7, ["Parts across poses", "Grad-CAM", "With and without the regulariser"]),
        ("rarl", 3, []),
        ("repmet", 5, ["The modes of a class", "Embeddings and representatives"]),
        ("ws-dan", 6, ["Single attention maps", "The object map and the closer look"]),
    ]:
        (report,) = (file.read_text() for file in tmp_path.rglob(f"{paper}/report.html"))
        assert report.count("<img") == figures and "<i>Gr" not in report
        assert all(f"<h2>{heading}</h2>" in report for heading in headings)
    assert "WS-DAN, without refinement" in report and "P2P-Net, no parts: top-1" in result.stdout
