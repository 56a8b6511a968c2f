"""Run folders that released versions saved still open, whole.

Each archive holds a run of each method, an enrolled one, and their toy photos. `format-1.tar.xz`
also has an unfinished run, and `0875db6.tar.xz` the float32 answers that this release gave. After
every epoch the runs' large tensors were set to a short repeating pattern, so that they compress.
Never make an archive anew: add another.
"""

import json
import shutil

import numpy as np
import pytest
from conftest import ROOT

import fgnb
from fgnb.data.benchmarks.download import _untar
from fgnb.engine.runs import Run
from fgnb.papers.catalogue import METHODS

FIXTURE = ROOT / "tests" / "fixtures" / "format-1.tar.xz"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    _untar(FIXTURE, folder)
    return folder


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("0875db6")
    shutil.unpack_archive(FIXTURE.with_name("0875db6.tar.xz"), folder)
    return folder


def assert_same(now, then):
    if isinstance(then, dict):
        for key in then:
            assert_same(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_same(*pair)
    else:  # regions are rounded to a tenth of a pixel
        is_rounded = isinstance(then, float) and round(then, 1) == then
        assert now == pytest.approx(then, abs=0.11 if is_rounded else 1e-4, nan_ok=True)


@pytest.mark.parametrize(
    "name", [*METHODS, "rarl-paper", "baseline-several-labels", "baseline-best", "enrolled"]
)
def test_a_released_run_gives_the_answers_of_its_release(released, name, monkeypatch):
    monkeypatch.chdir(released)
    then = json.loads((released / "answers.json").read_text())[name]
    model = fgnb.load(released / "runs" / name, "cpu", "float32")
    files = [row["path"] for row in then["explanations"]]
    explanations = model.explanations(files)
    if "heat" in explanations:
        explanations["heat"] = [
            (each.values[::12, ::12], each.box) for each in explanations["heat"]
        ]
    assert set(explanations) - {"thumbnails"} == set(then["explanations"][0])
    assert_same(explanations.to_dict("records"), then["explanations"])
    assert_same(model.predict(files, top_k=2).to_dict("records"), then["predict"])
    if record := model.run.metrics and model.run.record:
        again = fgnb.train(
            record.paper, record.data.name, model.run.folder, record.recipe_name, **record.recipe
        )
        assert again.record == record
        now = fgnb.evaluate(again, record.data.name, "cpu", "float32")
        changed = ("map", "ap/") if again.has_11_point_map else ()  # see the test of that below
        assert_same(now, {k: v for k, v in then["evaluate"].items() if not k.startswith(changed)})


@pytest.mark.parametrize("paper", METHODS)
def test_a_run_gives_the_answers_that_it_recorded(old, paper):
    model = fgnb.load(old / "runs" / paper, "cpu", "float32")
    record, saved = model.run.record, model.run.table("predictions")
    data = old / record.data.name
    again = model.explanations([data / path for path in saved["path"]])
    assert record.format == 1 and len(model.run.history) == 2
    for then, now in zip(saved.to_dict("records"), again.to_dict("records"), strict=True):
        assert then.get("label") == now.get("label")
        if "detections" in then:  # near ties decide the order of the rest
            then, now = ({"scores": np.max(row["detections"], axis=0)[5]} for row in (then, now))
        for key in then.keys() & {"confidence", "scores", "regions"}:
            np.testing.assert_allclose(now[key], then[key], atol=0.11 if key == "regions" else 1e-3)
    same_command = fgnb.train(paper, data, model.run.folder, record.recipe_name, **record.recipe)
    assert same_command.record == record


def test_an_enrolled_run_has_its_classes_and_examples(old):
    model = fgnb.load(old / "enrolled")
    rows = model.explanations(old / "support")
    assert len(model.classes) == 4 and model.classes[-1] in set(rows["label"])
    assert all(rows["thumbnails"])


def test_an_unfinished_run_resumes(old, capsys):
    before = Run.open(old / "unfinished")
    first_epoch = before.history.iloc[0]
    run = fgnb.train("baseline", old / "birds", before.folder, "paper", **before.record.recipe)
    assert "Resuming after epoch 1" in capsys.readouterr().err
    assert run.metrics and run.history.iloc[0].equals(first_epoch)


def test_a_run_keeps_the_settings_and_the_split_that_it_began_with(old, tmp_path):
    _untar(FIXTURE, tmp_path)
    folder = tmp_path / "unfinished"
    record = json.loads((folder / "run.json").read_text())
    before = Run.open(folder).table("photos")
    run = fgnb.train("baseline", old / "birds", folder, "quick", **record["recipe"])
    assert not run.record.recipe["whole_photo"] and run.record.aspect_ratio is None
    assert run.table("photos")[before.columns].equals(before)
    assert not before["split"].equals(fgnb.check(old / "birds").records.table["split"])


def test_an_11_point_map_keeps_its_value_and_says_what_it_is(old):
    run = Run.open(old / "runs" / "rarl")
    saved = json.loads((run.folder / "run.json").read_text())["metrics"]
    assert run.metrics == saved and run.headline == f"11-point mAP {saved['map']:.1f}"
    for metrics in (
        run.with_uninterpolated_ap().metrics,
        fgnb.evaluate(run, old / run.record.data.name, "cpu", "float32"),
    ):
        assert metrics["map"] == pytest.approx(saved["map_uninterpolated"])
        assert metrics["map_11_point"] == pytest.approx(saved["map"])
    run.record.metrics |= {"map": 12.0}  # as if the two kinds differed
    assert run.with_uninterpolated_ap().headline == f"mAP {saved['map_uninterpolated']:.1f}"
    assert Run.open(old / "runs" / "repmet-detector").headline.startswith("mAP")


def test_a_run_without_embeddings_knows_retagged_copies_of_its_photos(old, tmp_path):
    run = Run.open(old / "runs" / "baseline")
    data = shutil.copytree(old / run.record.data.name, tmp_path / "data")
    for path in run.table("photos").query("split == 'train'")["path"]:
        (data / path).with_suffix(".x.jpg").write_bytes((data / path).read_bytes() + b"keywords")
    assert fgnb.evaluate(run, data)["photos"] == run.metrics["photos"]


def test_enrolling_into_a_run_with_thumbnails_copies_none(old):
    grown = fgnb.load(old / "runs" / "repmet").enrol(old / "support", "grown")
    assert "thumbnails" not in grown.run.table("examples") and len(grown.classes) == 4
