"""Objects at the edge and in panoramas are seen, in their own shapes."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import CLASSIFIERS, SMALL, make, narrow
from PIL import Image, ImageDraw

import fgnb
from fgnb.data.photos import size_keeping_aspect
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.prediction import Predictor
from fgnb.papers.baseline import baseline_recipe
from fgnb.papers.catalogue import METHODS

COLOURS = {"ruby": (220, 30, 40), "moss": (30, 170, 50), "azure": (40, 70, 230)}


def paint(file, size, boxes, rng):
    """Rectangles, each of its label's colour, on a pale background."""
    photo = Image.new("RGB", size, tuple(rng.integers(170, 230, 3).tolist()))
    for label, x0, y0, x1, y1 in boxes:
        ImageDraw.Draw(photo).rectangle([x0, y0, x1 - 1, y1 - 1], COLOURS[label])
    photo.save(file)
    return [(file, *box) for box in boxes]


def rectangles(name, shapes, labels=("ruby", "moss")):
    """A sheet of photos 120 pixels high. `shapes` has how many there are of each width."""
    rng, rows = np.random.default_rng(list(name.encode())), []
    for number, width in enumerate(w for w, count in shapes.items() for _ in range(count)):
        boxes = []
        for place in range(width // 160):
            x, y, w, h = rng.integers([9, 8, 39, 60], [26, 29, 56, 91]).tolist()
            x += 160 * place
            boxes.append((labels[(number + place) % len(labels)], x, y, x + w, y + h))
        rows += paint(f"{name}{number}.png", (width, 120), boxes, rng)
    pd.DataFrame(rows, columns=["path", "label", "x0", "y0", "x1", "y1"]).to_csv(f"{name}.csv")
    return f"{name}.csv"


@pytest.mark.parametrize("paper", METHODS)
def test_all_but_the_papers_recipe_see_the_whole_photo_and_so_do_their_baselines(paper):
    for name, recipe in METHODS[paper].recipes.items():
        view = recipe.test_view
        assert view.margin == 0 or name == "paper"
        plain = baseline_recipe(recipe).test_view
        assert plain.side / plain.stored == pytest.approx(view.side / view.stored, abs=0.005)


@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_a_mark_on_the_very_edge_reaches_the_model(paper):
    predictor = Predictor(make(paper, **SMALL)[0], list("abc"), Acceleration(torch.device("cpu")))
    photo = np.zeros((200, 200, 3), np.uint8)
    photo[:, :10] = 255
    assert predictor.images([photo])[0].mean().item() == pytest.approx(0.05, abs=0.002)


def test_a_classifier_finds_an_object_at_the_edge_and_along_a_panorama():
    rng, rows = np.random.default_rng(0), []
    for number in range(60):
        labels = [[], ["ruby"], ["moss"], ["ruby", "moss"]][number % 4]
        corners = rng.integers(0, [150, 90], (2, 2)).tolist()
        boxes = [
            (name, x, y, x + 30, y + 30) for name, (x, y) in zip(labels, corners, strict=False)
        ]
        paint(f"{number}.png", (180, 120), boxes, rng)
        rows += [(f"{number}.png", label) for label in labels or [""]]
    pd.DataFrame(rows, columns=["path", "label"]).to_csv("labels.csv")
    settings = {"image_size": 96, "epochs": 12, "frozen_stride": 16, "lr": 3e-4, "rule_share": 0}
    model = fgnb.load(run := fgnb.train("baseline", "labels.csv", "run", "quick", **settings))
    paint(
        "edge.png", (180, 120), [("ruby", 0, 40, 11, 80)], rng
    )  # outside the central seven eighths
    paint("wide.png", (960, 120), [("ruby", 90, 40, 120, 70), ("moss", 800, 9, 830, 39)], rng)
    paint("tall.png", (120, 960), [("moss", 40, 500, 70, 530)], rng)
    found = model.explanations(["edge.png", "wide.png", "tall.png"])["labels"].map(sorted)
    assert (
        found.tolist() == [["ruby"], ["moss", "ruby"], ["moss"]] and run.record.aspect_ratio == 1.5
    )


@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_a_panorama_gets_the_answer_of_its_surest_view_in_its_own_pixels(paper, birds):
    settings = SMALL | narrow(paper)
    model = fgnb.load(fgnb.train(paper, birds, "run", "quick", **settings), precision="float32")
    strip = np.hstack([Image.open(file) for file in sorted(birds.rglob("*.jpg"))[::8]])
    spans = [(0, 1024), *((1024 * k / 6, 1024 * (k + 2) / 6) for k in range(5))]
    side = model.predictor.view.side
    views = [
        Image.fromarray(strip).resize((side, side), Image.BILINEAR, (a, 0, b, 256))
        for a, b in spans
    ]
    alone, row = model.explanations(views), model.explanations(strip).iloc[0]
    best = alone.loc[alone["confidence"].idxmax()]
    (left, right), expected = spans[best.name], np.reshape(best.regions, (-1, 2)) / side
    assert (row.label, row.confidence) == (best.label, pytest.approx(best.confidence))
    expected = expected * [right - left, 256] + [left, 0]
    np.testing.assert_allclose(np.reshape(row.regions, (-1, 2)), expected, atol=1.5)
    if paper == "ws-dan":
        assert row.heat.box == pytest.approx([left, 0, right, 256], abs=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_a_detector_is_given_a_photo_in_its_own_shape(seed):
    for size in np.random.default_rng(seed).integers(300, 2400, (40, 2)).tolist():
        width, height = size_keeping_aspect(size, 256)
        assert width / height == pytest.approx(size[0] / size[1], rel=0.005)
        assert 208 < min(width, height) <= 256
    assert size_keeping_aspect((100_000, 1), 256, 32) == (2048, 32)


def test_the_default_detector_learns_two_easy_classes_in_any_shape_and_enrols_a_third():
    # Box regression needs these 240 steps. After half as many, many boxes have an IoU near 0.5.
    settings = {"backbone": "resnet18.tv_in1k", "image_size": 128, "epochs": 20, "batch_size": 4}
    data = rectangles("own", {160: 48, 960: 12})
    run = fgnb.train("repmet-detector", data, "run", "quick", **settings)
    scores = [
        fgnb.evaluate(run, rectangles(f"{w}-", {w: n}))["map"] for w, n in [(160, 30), (960, 12)]
    ]
    assert min(scores) > 85, scores
    grown = fgnb.load(run).enrol(rectangles("support", {160: 5}, ["azure"]), "grown").run
    metrics = fgnb.evaluate(grown, rectangles("all", {160: 30}, list(COLOURS)))
    # Boxing every rectangle, whatever its colour, would score about 33.
    assert metrics["ap/azure"] > 50 and metrics["ap/ruby"] + metrics["ap/moss"] > 2 * 75, metrics
