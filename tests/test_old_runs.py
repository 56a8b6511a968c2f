"""Run folders that released versions saved still open, whole.

`format-1.tar.xz` holds a run of each method, an enrolled one, an unfinished one, and their toy
photos. Each `run.json` names the commit that wrote it. After every epoch their large tensors were
set to a short repeating pattern, so that they compress. Never make this file anew: add another.
"""

import tarfile

import numpy as np
import pytest
from conftest import ROOT

import fgnb
from fgnb.engine.runs import Run
from fgnb.papers.catalogue import METHODS


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    with tarfile.open(ROOT / "tests" / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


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
