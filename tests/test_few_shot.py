"""Episodes, and a detector that learns a class from five boxes."""

import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
from conftest import CPU, ROOT, SMALL, SMALL_FLAGS, narrow, program, voc_xml

import fgnb
from fgnb import UserError
from fgnb.ablation.study import judge_episodes
from fgnb.data.episodes import sample_episodes
from fgnb.data.records import Object, Records
from fgnb.data.toy import scenes
from fgnb.few_shot import methods
from fgnb.few_shot.benchmark import plan_benchmark, read_result, time_cache
from fgnb.few_shot.enrolment import support_set
from fgnb.few_shot.methods import episode_logits, with_shots
from fgnb.few_shot.regions import Regions, describe

TOY = {"novel": "fourth", "image_size": 192, "epochs": 3, "backbone": "resnet18.tv_in1k"}
TOY |= {"lr": 2e-4, "batch_size": 4, "pyramid_width": 64, "region_width": 256, "num_proposals": 16}


@pytest.fixture(scope="module")
def toy_detector(tmp_path_factory):
    return fgnb.load(
        fgnb.train("repmet-detector", "toy", tmp_path_factory.mktemp("toy"), "quick", **TOY)
    )


@pytest.fixture(scope="module")
def unseen():
    return plan_benchmark("repmet-detector", "toy", "unused", "quick", {"episodes": 4}).pools[
        "unseen"
    ]


def as_voc(root, records, places):
    """A support folder that labels just those objects."""
    for folder in ("Annotations", "JPEGImages"):
        (root / folder).mkdir(parents=True)
    for number, (photo, place) in enumerate(places):
        shutil.copy(records.files[photo], root / "JPEGImages" / f"{number:02d}.jpg")
        xml = voc_xml([records.table["objects"].iloc[photo][place]])
        (root / "Annotations" / f"{number:02d}.xml").write_text(xml)
    return root


def test_an_enrolled_class_is_detected(toy_detector, tmp_path):
    training, novel = scenes().part("train"), toy_detector.run.record.data.held_out
    objects = [
        (i, j, o.label)
        for i, own in enumerate(training.table["objects"])
        for j, o in enumerate(own)
    ]
    places = [
        [(i, j) for i, j, label in objects if label == name][5 * n :][:5]
        for n, name in enumerate(novel)
    ]
    grown = toy_detector.enrol(as_voc(tmp_path / "support", training, sum(places, [])), "grown")
    metrics = fgnb.evaluate(grown.run, "toy")
    # Boxing every bird, with no idea of its species, would score about 12.
    assert all(metrics[f"ap/{name}"] > 30 for name in novel) and metrics["photos"] == 200
    assert sum(metrics[f"ap/{name}"] for name in toy_detector.classes) / 6 > 40  # the old live on
    assert set(novel) <= set(grown.predict(scenes().part("test").files[:40])["label"])


def test_cached_episodes_equal_running_an_enrolled_detector(toy_detector, unseen, tmp_path):
    model, episode = (
        fgnb.load(toy_detector.run, "cpu", "float32"),
        with_shots(unseen.episodes[0], 1),
    )
    regions = describe(model.predictor, unseen.photos)
    method = next(methods.by_representatives("", regions, model.predictor.method.head))
    folder = as_voc(tmp_path / "support", unseen.photos, sum(episode.support, []))
    anew = model.enrol(folder, "anew", only_new=True).predictor
    with torch.no_grad():
        logits, boxes = anew.method(
            anew.images([unseen.photos.files[i] for i in episode.queries[:8]])
        )
    columns = [0, *(1 + anew.task.classes.index(name) for name in episode.classes)]
    torch.testing.assert_close(
        episode_logits(method, episode, CPU)[:8], logits[..., columns], atol=0.02, rtol=0
    )
    torch.testing.assert_close(regions.boxes[episode.queries[:8]], boxes)
    assert time_cache(model.predictor, unseen, shots=5, count=1)["largest_difference"] < 1e-3


def test_with_all_queries_every_scored_photo_is_searched_but_the_support_set():
    settings = {"episodes": 2, "shots": 3, "queries": "all"}
    pool = plan_benchmark("repmet-detector", "toy", "unused", "quick", settings).pools["unseen"]
    for episode in pool.episodes:
        support = {photo for places in episode.support for photo, _ in places}
        assert set(episode.queries) == set(range(200)) - support and 3 <= len(support) <= 6
    shown = pool.photos.table["labels"].iloc[episode.queries]
    assert shown.map(set(episode.classes).isdisjoint).any()


def test_fine_tuning_sees_only_the_support_objects_and_background():
    features, examples = (
        torch.arange(8.0).view(2, 4, 1),
        torch.tensor([[[10.0], [11]], [[12], [13]]]),
    )
    matches = torch.tensor([[0, 1, -1, 1], [-1, 0, 0, 0]])
    found = support_set(Regions(features, examples, None, matches, None, None), [[(0, 1)]])
    assert [each.flatten().tolist() for each in found] == [[2, 11, 1, 3], [-1, 0, 0, 0]]


def photos(*contents):
    objects = [[Object(name, [0, 0, 9, 9], name.isupper()) for name in each] for each in contents]
    table = pd.DataFrame({"objects": objects, "size": [(9, 9)] * len(objects)})
    return Records("mine", ROOT, table.assign(labels=[*map(list, contents)], digest=table.index))


def test_too_few_classes_or_photos_are_told_in_numbers(capsys):
    uneven = photos(*"aaaabbbbcc", "C")
    with pytest.raises(UserError, match="A 5-way episode needs 5 classes, and there are 3"):
        sample_episodes(uneven, list("abc"), 5, 1, 2, 9, 0)
    with pytest.raises(
        UserError, match="need 3 scored photos.*2 classes have them, and 3 must: c has 2"
    ):
        sample_episodes(uneven, list("abc"), 3, 1, 2, 9, 0)
    assert all(
        sorted(e.classes) == ["a", "b"] for e in sample_episodes(uneven, list("abc"), 2, 1, 2, 9, 0)
    )
    assert "in no episode: c has 2" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"1 shots of each do not leave 1 queries.*\(2\)"):
        sample_episodes(photos("ab", "bc", "ca"), list("abc"), 3, 1, 1, 1, 0)
    copies = replace(uneven, table=uneven.table.assign(digest=0))
    with pytest.raises(UserError, match="a has 1"):
        sample_episodes(copies, list("ab"), 2, 1, 2, 9, 0)


@pytest.mark.parametrize(
    ("paper", "settings", "cause"),
    [
        ("rarl", {}, "not for 'rarl'"),
        ("repmet", {"shot": 1}, "Did you mean 'shots'"),
        ("repmet", {"shots": "1,0"}, "shots='0'"),
        ("repmet", {"shots": 20}, "need 30 scored photos"),
        ("repmet", {"novel": "none"}, "need novel classes"),
        ("repmet", {"queries": "all"}, "is for detectors"),
        ("repmet-detector", {"head": "linear"}, "the mixture head"),
    ],
)
def test_mistakes_stop_before_training(paper, settings, cause):
    with pytest.raises(UserError, match=cause):
        plan_benchmark(paper, "toy", "runs", "quick", settings)


def test_a_result_saved_without_paper_rule_gains_it_when_read():
    file = ROOT / "results/cub40-base-quick/repmet-detector/few-shot.json"
    assert not any("paper_rule" in row for row in json.loads(file.read_text())["rows"])
    result = read_result(file)
    marked = {row["model"] for row in result["rows"] if row["paper_rule"]}
    assert marked == {"RepMet detector, the paper's rule", "Detector features, the paper's rule"}
    baselines = ["Detector features", "Triplet embedding", "Fine-tuned classifier"]
    assert [claim["claim"] for claim in judge_episodes(result)] == [
        f"{shots}-shot, it beats: {name}" for name in baselines for shots in (1, 5, 10)
    ]


def test_claims_follow_the_saved_field_and_not_the_models_name(tmp_path):
    row = {"classes": "unseen", "shots": 1, "top1": 50, "top1_lead": 2, "top1_lead_reach": 1}
    marks = {"RepMet": False, "A, the paper's rule": False, "B": True}
    rows = [row | {"model": name, "paper_rule": mark} for name, mark in marks.items()]
    result = {"rows": rows, "run": {"data": {"boxed": False}}}
    (file := tmp_path / "result.json").write_text(json.dumps(result))
    (claim,) = judge_episodes(read_result(file))
    assert claim["claim"] == "1-shot, it beats: A, the paper's rule"


def result_in(folder):
    (file,) = folder.glob("few-shot-*/result.json")
    result = json.loads(file.read_text())
    return result, {
        (row["classes"], row["model"], row["fine_tuned"], row["shots"]) for row in result["rows"]
    }


def test_the_detectors_benchmark_through_papermill(tmp_path):
    parameters = (
        SMALL
        | narrow("repmet-detector")
        | {"out": "runs", "episodes": 3, "shots": "1,2", "anew": 1}
    )
    flags = [word for pair in parameters.items() for word in ("-p", *pair)]
    done = program("papermill", ROOT / "nbs/experiments/few_shot.ipynb", "out.ipynb", *flags)
    assert done.returncode == 0, done.stderr
    result, rows = result_in(tmp_path / "runs" / "repmet-detector")
    models = [
        (name, tuned)
        for name in ("RepMet detector", "Detector features", "Triplet embedding")
        for tuned in (0, 1)
    ]
    models += [(f"{name}, the paper's rule", 0) for name, _ in models[:4]]
    expected = {
        ("unseen", *model, n) for model in [*models, ("Fine-tuned classifier", 1)] for n in (1, 2)
    }
    seen = {("seen", "RepMet detector", 0, n) for n in (1, 2)} | {
        ("seen", "Trained representatives", 0, 0)
    }
    assert rows == expected | seen and set(result["classes"]["unseen"]).isdisjoint(
        result["classes"]["seen"]
    )
    marked = {row["model"] for row in result["rows"] if row["paper_rule"]}
    assert marked == {"RepMet detector, the paper's rule", "Detector features, the paper's rule"}
    saved = json.loads(next(tmp_path.rglob("episodes-unseen.json")).read_text())
    assert len(saved["episodes"]) == 3 and all(path.startswith("test/") for path in saved["photos"])
    assert f"{result['rows'][0]['pooled_ap']:.1f} ±" in (tmp_path / "out.ipynb").read_text()


def test_the_classifiers_benchmark_from_the_command_line(tmp_path):
    protocol = ["--set", "episodes=9", "--set", "shots=5", "--set", "fine_tune=false"]
    done = program("fgnb", "few-shot", "repmet", "--out", "runs", *SMALL_FLAGS, *protocol)
    assert done.returncode == 0, done.stderr
    result, rows = result_in(tmp_path / "runs" / "repmet")
    assert len(rows) == 5 and not any(tuned for _, _, tuned, _ in rows)
    ours, *baselines = result["rows"][:3]
    for baseline in baselines:
        assert (
            baseline["model"].startswith("Nearest mean")
            and f"{baseline['top1']:.1f} ±" in done.stdout
        )
        assert baseline["top1_lead"] == pytest.approx(ours["top1"] - baseline["top1"])
