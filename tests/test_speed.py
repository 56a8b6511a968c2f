"""What is done for speed changes no answer, and the benchmark reports what it timed."""

import json
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conftest import CPU, ROOT, SMALL, SMALL_FLAGS, make, program
from torch.utils._python_dispatch import TorchDispatchMode

import fgnb
from fgnb import UserError
from fgnb.data.toy import toy
from fgnb.engine.acceleration import Acceleration, choose_device
from fgnb.engine.method import Detector
from fgnb.engine.prediction import Predictor
from fgnb.engine.recipe import Runtime
from fgnb.engine.trainer import Step
from fgnb.papers.catalogue import METHODS


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


@pytest.mark.parametrize("paper", METHODS)
def test_tuned_prediction_gives_the_plain_scores(paper, two_threads):
    method, batch = make(paper, image_size=160, **{"sigma": 2} if "detector" in paper else {})
    for layer in method.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.detach().uniform_(0.5, 1)  # opens the residual blocks
    files, scores = toy().files[::50], []
    for acceleration in [
        Acceleration(CPU),
        Acceleration(CPU, tuned=True),
        Acceleration(CPU, bfloat16=True, tuned=True),
    ]:
        predictor = Predictor(method, list("abc"), acceleration, None)
        rows = [row for _, row in predictor.rows(files, "", False, top_k=1)]
        scores.append([row["top_answers"][0][1] for row in rows])
    plain, tuned, rounded = scores
    np.testing.assert_allclose(tuned, plain, atol=1e-4)
    np.testing.assert_allclose(rounded, plain, atol=0.03)
    assert len(set(plain)) == len(files) or isinstance(method, Detector)


def test_batches_keep_the_order_and_each_photos_answer(trained, birds, two_threads):
    model = fgnb.load(trained)
    together = model.predict(birds)
    for number in (0, 13, 29):
        row = together.iloc[number]
        assert model.predict(row["path"]).iloc[0].tolist() == row.tolist()


def test_memory_does_not_grow_with_the_photos_whose_embeddings_are_kept(two_threads):
    method, _ = make("repmet", backbone="resnet18", image_size=32, embedding_width=8192)
    predictor = Predictor(method, list("abc"), Acceleration(CPU, True, True), None)
    photos, kept, used = [np.zeros((8, 8, 3), np.uint8)] * 1200, [], []
    for _, row in predictor.rows(photos, "", explain=True):
        kept.append(row)
        used.append(psutil.Process().memory_info().rss / 2**20)
    assert max(used[600:]) - max(used[:600]) < 200


def test_apples_gpu_is_chosen_where_it_is(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="no device 'mps'"):
        choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert Acceleration.choose(Runtime()) == Acceleration(torch.device("mps"))


@pytest.mark.parametrize("paper", METHODS)
def test_no_method_needs_float64_which_apples_gpu_lacks(paper):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    method, batch = make(paper)
    if isinstance(method, Detector):
        batch = batch._replace(labels=method.task.example_targets().expand(4, -1, -1))
    step = Step(method, Acceleration(CPU))
    with Watch():
        assert step(batch).isfinite().all() and method.eval().explain(batch.images)


def test_the_notebook_reports_ratios_of_its_own_timings(voc):
    parameters = {"paper": "rarl", "data": voc, "photos": 16, "out": "speed.json", **SMALL}
    flags = [word for pair in parameters.items() for word in ("-p", *pair)]
    done = program("papermill", ROOT / "nbs/experiments/speed.ipynb", "out.ipynb", *flags)
    assert done.returncode == 0, done.stderr
    result = json.loads(Path("speed.json").read_text())
    assert [row["task"] for row in result["rows"]] == ["train", "predict"]
    for row in result["rows"]:
        assert row["over_plain"] == row["tuned"] / row["plain"]
        assert row["over_yardstick"] == row["tuned"] / result["yardstick"][row["task"]]
        assert row["startup_s"] > 0 and row["warmup_s"] >= 0 and row["peak_gib"] > 0
    assert row["ten_views_cost"] == row["tuned"] / row["ten_views"]
    assert "image/png" in Path("out.ipynb").read_text()


def test_the_command_times_waits_and_leaves_nothing_behind(command, tmp_path):
    groups = ["--waits=folders", "--waits=methods", "--scale=0.002"]
    printed, error = command("bench", *groups, *SMALL_FLAGS, "--json")
    rows = json.loads(printed)["waits"]
    assert not error and len(rows) == 10 and all(row["seconds"] > 0 for row in rows)
    assert rows[0]["what"] == "Scanning 200 files" and not list(tmp_path.iterdir())
    assert "Did you mean 'growth'" in command("bench", "--waits=grow")[1]
