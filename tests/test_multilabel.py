"""Multi-label metrics against scikit-learn, and multi-label runs as users meet them."""

import csv
import json

import numpy as np
import pytest
import torch
from conftest import SMALL_FLAGS, TINY, program
from sklearn.metrics import (
    average_precision_score,
    precision_recall_curve,
    precision_recall_fscore_support,
)

import fgnb
from fgnb import UserError
from fgnb.data.sources import open_data
from fgnb.data.toy import scenes
from fgnb.metrics.multilabel import average_precisions, label_set_scores


def random_case(seed):
    """Scores with many ties, and targets with ignored entries and a class that never occurs."""
    rng = np.random.default_rng(seed)
    targets = rng.choice([-1, 0, 1], (60, 5), p=[0.1, 0.6, 0.3]) * [1, 1, 1, 1, 0]
    return (targets + 2 * rng.random((60, 5))).round(1), targets


@pytest.mark.parametrize("seed", range(10))
def test_average_precisions_follow_scikit_learns_curve(seed):
    scores, targets = random_case(seed)
    ours = average_precisions(scores, targets)[:, 0] / 100
    assert np.isnan(ours[:, 4]).all()
    for c in range(4):
        known = targets[targets[:, c] >= 0, c], scores[targets[:, c] >= 0, c]
        precision, recall = (each[:-1] for each in precision_recall_curve(*known)[:2])
        positives = known[0].sum()
        eleven, all_point = (
            np.mean([precision[recall >= level - 1e-9].max() for level in levels])
            for levels in (np.linspace(0, 1, 11), np.arange(1, positives + 1) / positives)
        )
        assert ours[:, c] == pytest.approx([eleven, all_point, average_precision_score(*known)])


@pytest.mark.parametrize("seed", range(10))
def test_counting_a_photo_twice_is_repeating_it_in_any_order(seed):
    scores, targets = random_case(seed)
    drawn = np.random.default_rng(seed).integers(0, 60, 60)
    counted = average_precisions(scores, targets, np.bincount(drawn, minlength=60)[None])
    np.testing.assert_allclose(counted, average_precisions(scores[drawn], targets[drawn]))


@pytest.mark.parametrize("seed", range(10))
def test_precision_and_recall_follow_scikit_learn(seed):
    scores, targets = random_case(seed)
    named = (scores > 1.5) & [False, True, True, True, True]  # one class is never named
    ours, theirs = label_set_scores(named, targets), (targets == 1, named & (targets >= 0))
    overall = precision_recall_fscore_support(*theirs, average="micro")[:3]
    p, r, _, _ = precision_recall_fscore_support(
        *theirs, average="macro", labels=range(4), zero_division=0
    )
    assert list(ours.values()) == pytest.approx(
        100 * np.array([p, r, 2 / (1 / p + 1 / r), *overall])
    )


@pytest.mark.parametrize("paper", ["baseline", "rarl"])
def test_train_evaluate_predict(paper, command, voc, tmp_path):
    (voc / "Annotations" / "003.xml").write_text("<annotation/>")  # a photo of nothing
    assert not command("train", paper, voc, "--out", "run", *SMALL_FLAGS)[1]
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert json.loads(command("evaluate", "run", voc, "--json")[0]) == record["metrics"]
    assert 0 < record["threshold"] < 1 and record["data"]["splits"]["val"] == 16

    photos = open_data(voc).part("val").files[:3]
    assert not command("predict", "run", *photos, "--out", "p.csv", "--draw", "drawn")[1]
    rows = list(csv.reader((tmp_path / "p.csv").read_text("utf-8-sig").splitlines()))
    saved = fgnb.load("run").run.table("predictions")["labels"]
    assert [(path, label.lstrip("'")) for path, label, _ in rows[1:]] == [
        (str(photo), label)
        for photo, labels in zip(photos, saved[:3], strict=True)
        for label in labels or [""]
    ]
    assert len(list((tmp_path / "drawn").glob("*.png"))) == 3


@pytest.mark.parametrize(("paper", "settings"), [("baseline", {}), ("rarl", {"loss": "squares"})])
def test_a_photo_gets_as_many_labels_as_it_has(paper, settings, coco):
    model = fgnb.load(fgnb.train(paper, coco, "run", **TINY, **settings), "cpu")
    (layer,), photo = model.predictor.method.heads.requires_grad_(False).values(), scenes().files[0]
    layer.weight.zero_()
    for count in (1, 2, 9):
        layer.bias.copy_(torch.where(torch.arange(9) < count, 9.0, -9.0))
        assert model.predict(photo)["label"].tolist() == model.classes[:count]
    figure = model.explain(photo)
    figure.savefig("names.png")  # would fail on a name that is read as a formula
    listed = [text.get_text().rpartition(" (")[0] for text in figure.axes[0].get_legend().texts]
    assert listed == model.classes and len(figure.axes[0].patches) == 9 * (paper == "rarl")
    if paper == "baseline":
        layer.bias.fill_(-9)
        assert model.predict(photo)[["path", "label"]].values.tolist() == [[str(photo), ""]]


def test_the_scored_labels_choose_nothing(voc, scene_run):
    files = sorted((voc / "Annotations").iterdir())[32:]
    for file, text in zip(files, [file.read_text() for file in files[::-1]], strict=True):
        file.write_text(text)
    run = fgnb.train("rarl", voc, "run", **TINY)
    assert run.metrics["map"] != scene_run.metrics["map"]
    assert run.record.threshold == scene_run.record.threshold
    assert run.history.drop(columns="seconds").equals(scene_run.history.drop(columns="seconds"))


def test_the_two_scale_ensemble_scores_the_mean_probabilities(voc, scene_run, trained, command):
    other = fgnb.train("rarl", voc, "run", **TINY | {"image_size": 64})
    mean = np.mean([np.stack(r.table("predictions")["scores"]) for r in (scene_run, other)], axis=0)
    targets = other.task.targets(open_data(voc).scored())
    shown = targets.any(axis=0)
    metrics = json.loads(command("evaluate", scene_run.folder, voc, "--with", "run", "--json")[0])
    expected = average_precision_score(targets[:, shown], mean[:, shown])
    assert metrics["map"] == metrics["map_uninterpolated"] == pytest.approx(100 * expected)
    own = np.stack(other.table("predictions")["scores"])
    for c in np.flatnonzero(shown):
        expected = 100 * average_precision_score(targets[:, c], own[:, c])
        assert other.metrics[f"ap/{other.record.classes[c]}"] == pytest.approx(expected)
    softmax = fgnb.train("rarl", voc, "softmax", **TINY, loss="squares")
    with pytest.raises(UserError, match="same classes and loss"):
        fgnb.evaluate([scene_run, softmax], voc)
    with pytest.raises(UserError, match="takes no `views`"):
        fgnb.load(trained, views=10)


@pytest.mark.parametrize("paper", ["nts-net", "p2p-net", "ws-dan"])
def test_a_single_label_method_names_those_that_fit(paper, voc):
    with pytest.raises(UserError, match="one label.*These methods fit it: baseline, rarl"):
        fgnb.train(paper, voc, "run")


def test_a_single_label_run_is_not_scored_on_label_sets(trained, voc):
    with pytest.raises(UserError, match="several labels to a photo"):
        fgnb.evaluate(trained, voc)


def test_replicate_runs_the_papers_that_fit_and_reports_them(coco, tmp_path):
    result = program("fgnb", "replicate", "--data", coco, "--out", "runs", *SMALL_FLAGS)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    records = {f.parent.name: json.loads(f.read_text()) for f in tmp_path.glob("runs/*/run.json")}
    page = (tmp_path / "runs" / "repmet-detector" / "report.html").read_text()
    for name, head in {"repmet-detector": "mixture", "repmet-detector-baseline": "linear"}.items():
        record = records.pop(name)
        assert record["recipe"]["head"] == head and f"<td>{head}</td>" in page
        assert f"<td>{record['metrics']['map']:.1f}</td>" in page
    assert page.count("<img") == 2 and "<i>Gr" not in page and "no deformable" in page
    assert set(records) == {"rarl", "rarl-baseline", "rarl-random-locations"}
    page = (tmp_path / "runs" / "rarl" / "report.html").read_text()
    for record in records.values():
        for key in record["metrics"].keys() & {"map", "glimpse_on_object", "overall_f1", "ap/007"}:
            assert f"<td>{record['metrics'][key]:.1f}</td>" in page
    assert (
        "<td>92.0</td>" in page
        and "Not the paper&#x27;s data" in page
        and "<td>left out</td>" in page
    )
    assert page.count("<img") == 2 and "<i>Gr" not in page and "<script" not in page
