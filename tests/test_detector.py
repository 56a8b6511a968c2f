"""RepMet's detector: its losses, its data and its scores."""

import csv
import math
import shutil
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import CPU, TINY, make, narrow, voc_xml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fgnb
from fgnb import UserError
from fgnb.data.records import with_boxes
from fgnb.data.sources import open_data
from fgnb.engine import fitting
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.method import Batch
from fgnb.engine.tasks import Detection
from fgnb.engine.trainer import Step
from fgnb.ideas.deformable import Deformable
from fgnb.planning import plan_replication, plan_run

PAPER = "repmet-detector"
SMALL = TINY | narrow(PAPER) | {"device": "cpu"}
SPARE = [0, 0, 0, 0, -1, 0]


def detector(recipe="quick", **settings):
    method, batch = make(PAPER, recipe, image_size=64, frozen_norm=False, **settings)
    one, other, difficult = [8, 8, 40, 32, 0, 0], [30, 20, 60, 60, 2, 0], [0, 40, 20, 60, 1, 1]
    objects = [[one, other], [SPARE, other], [SPARE, SPARE], [difficult, SPARE]]
    return method, Batch(batch.images, torch.tensor(objects).float())


@pytest.mark.parametrize("head", ["mixture", "linear"])
@pytest.mark.parametrize("recipe", ["paper", "quick"])
def test_every_parameter_learns_and_a_photo_is_answered_alone(recipe, head):
    method, batch = detector(recipe, head=head, lr=1e-4)
    assert any(isinstance(m, Deformable) for m in method.modules()) == (recipe == "paper")
    Step(method, Acceleration(CPU))(batch)  # new residual blocks start shut
    with Acceleration(CPU, bfloat16=True).autocast():
        terms = method.losses(batch)
        assert method.eval()(batch.images).regions.dtype == torch.float32
    sum(terms.values()).backward()
    own = {"margin", "auxiliary"} if head == "mixture" else set()
    assert set(terms) == {"class", "box", "objectness", "proposal"} | own
    for name, parameter in method.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any() or "fpn.layer_blocks" in name, name  # a level may be unused
    together, alone = method(batch.images), method(batch.images[1:2])
    torch.testing.assert_close([t[1:2] for t in together], [*alone], rtol=1e-3, atol=1e-3)


def test_the_papers_recipe_freezes_normalisation_and_the_first_stage():
    method, _ = make(PAPER, "paper", frozen_stride=4)
    norms = [m for m in method.train().modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert not any(norm.training or norm.weight.requires_grad for norm in norms)
    net = method.backbone.net
    assert net.layer2[0].conv1.weight.requires_grad and not net.layer1[0].conv1.weight.requires_grad
    with pytest.raises(UserError, match="deformable=false"):
        make(PAPER, "paper", backbone="test_efficientnet")


def test_the_losses_are_means_over_the_hardest_regions(monkeypatch):
    """Of three proposals and the true box, the two on the object are the hardest."""
    method, batch = detector(num_hard=2, centred=False)
    proposals = torch.tensor([[[0.0, 0, 20, 16], [40, 40, 60, 60], [0, 0, 0, 0]]])
    monkeypatch.setattr(method.proposer, "forward", lambda *_: (proposals, {}))
    for layer in (method.mixture.embed[-1], method.reader.correction, method.heads["linear"]):
        layer.weight.detach().zero_(), layer.bias.detach().zero_()
    method.mixture.embed[-1].bias.detach()[0] = 1  # every region is the sheet's E = (1, 0)
    modes = method.mixture.representatives.detach().zero_()
    modes[:2, :2, :2] = torch.tensor([[[0.8, 0.6], [0, 1]], [[0.6, 0.8], [-1, 0]]])
    modes[2, 0, 0] = -1
    terms = method.losses(Batch(batch.images[:1], torch.tensor([[[0.0, 0, 20, 20, 0, 0]]])))
    scores = 15 * torch.tensor([0.550671, 0.449329, 0.201897, math.exp(-8)])
    down, taller = 10 * 2 / 16, 5 * math.log(20 / 16)
    expected = {"class": -scores.log_softmax(dim=0)[1].item(), "margin": 0.1}
    expected |= {"auxiliary": math.log(4), "box": (down - 0.5 + taller - 0.5) / 2}
    assert {name: value.item() for name, value in terms.items()} == pytest.approx(expected, 1e-4)


def test_a_batch_with_no_object_trains():
    method, batch = detector()
    terms = method.losses(Batch(batch.images[2:], batch.labels[2:]))
    sum(terms.values()).backward()
    assert terms["box"] == terms["margin"] == terms["proposal"] == 0 < terms["objectness"]
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())


def test_tuned_steps_equal_plain_steps():
    method, batch = detector(lr=1e-6)
    steps = Step(deepcopy(method), Acceleration(CPU)), Step(method, Acceleration(CPU, tuned=True))
    for _ in range(2):
        losses = [(torch.manual_seed(0), step(batch))[1] for step in steps]
        torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)


def test_a_resumed_run_ends_bit_for_bit_the_same(voc, monkeypatch):
    settings, real = SMALL | {"epochs": 2, "val_share": 0.2}, fitting.train_epoch
    unbroken = fgnb.train(PAPER, voc, "unbroken", **settings)

    def poisoned(step, photos, labels, epoch, tick):
        if epoch == 2:
            step.method.backbone.net.layer3[0].conv1.weight.detach().fill_(torch.nan)
        return real(step, photos, labels, epoch, tick)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="after epoch 1 is kept"):
        patch.setattr(fitting, "train_epoch", poisoned)
        fgnb.train(PAPER, voc, "broken", **settings)
    resumed = fgnb.train(PAPER, voc, "broken", **settings, cache_gib=0)
    weights = [(run.folder / "model.safetensors").read_bytes() for run in (resumed, unbroken)]
    assert weights[0] == weights[1] and resumed.history["val_map"].notna().all()
    assert fgnb.evaluate(resumed, voc, "cpu") == resumed.metrics


def label(voc, number, *objects):
    (voc / "Annotations" / f"{number:03d}.xml").write_text(voc_xml(objects))


def test_empty_photos_train_and_predict_and_boxes_are_clipped(voc, command):
    for number in (0, 1, 40):
        label(voc, number)
    label(voc, 2, ("b", [200, -20, 300, 100], False))
    run = fgnb.train(PAPER, voc, "run", **SMALL, compile=True)
    assert "compiled" not in run.record.acceleration
    assert run.table("photos")["objects"][2] == [["b", [200, 0, 256, 100], False]]
    photo = voc / "JPEGImages" / "000.jpg"
    printed, error = command("predict", "run", photo, "--threshold", 1, "--draw", "drawn")
    assert not error and printed == f"path,label,confidence,x0,y0,x1,y1\n{photo},,,,,,\n"
    assert "threshold" in command("predict", "run", photo, "--threshold", 0)[1]

    label(voc, 2, ("b", [200, 0, 256, 101], False))
    with pytest.raises(UserError, match="other photos, labels or splits"):
        fgnb.train(PAPER, voc, "run", **SMALL)


def test_one_class_is_enough_for_a_detector(voc):
    for number in range(48):
        label(voc, number, ("bird", [50, 50, 150, 120], False))
    run = fgnb.train(PAPER, voc, "run", **SMALL)
    assert run.record.classes == ["bird"] and run.history["loss_margin"][0] == 0
    assert run.metrics["map"] == run.metrics["ap/bird"]


def test_every_bad_box_is_named_before_training(voc, birds, tmp_path):
    label(voc, 3, ("b", [50, 50, 20, 80], False))
    label(voc, 4, ("c", [50, 50, 50, 80], False), ("d", [300, 0, 400, 80], False))
    causes = (
        r"'b' in \S+003.jpg is inverted, 'c' in \S+004.jpg is empty, 'd' in \S+004.jpg is outside"
    )
    with pytest.raises(UserError, match=causes):
        fgnb.train(PAPER, voc, "run", **SMALL)
    with pytest.raises(UserError, match="needs boxes"):
        fgnb.train(PAPER, birds, "run", **SMALL)
    assert not (tmp_path / "run").exists()


def test_voc_and_coco_give_the_same_boxes(voc, coco):
    first, second = (with_boxes(open_data(folder)) for folder in (voc, coco))
    np.testing.assert_array_equal(*map(Detection(first.classes).targets, (first, second)))


def test_boxes_are_in_the_pixels_of_the_upright_original(detector_run, monkeypatch, command):
    tags = Image.Exif()
    tags[274] = 6
    Image.new("RGB", (4000, 2000)).save("=tall.jpg", exif=tags)
    boxes = torch.tensor(
        [[0.0, 0, 24, 20], [24, 40, 48, 80], [0, 0, 9, 9]]
    )  # it is seen at 48 × 80
    answer = torch.tensor([0.9, 0.6, 0.2]), torch.tensor([2, 2, 0]), boxes
    kind = type(fgnb.load(detector_run).predictor.method)
    monkeypatch.setattr(kind, "detect", lambda _, images: [t.expand(64, *t.shape) for t in answer])
    model, name = fgnb.load(detector_run), detector_run.record.classes[2]
    expected = [[0, 0, 1000, 1000], [1000, 2000, 2000, 4000]]
    table = model.predict("=tall.jpg")
    assert table[["x0", "y0", "x1", "y1"]].values.tolist() == expected
    axis = model.explain("=tall.jpg").axes[0]
    assert [patch.get_bbox().extents.tolist() for patch in axis.patches[::-1]] == expected
    assert [text.get_text() for text in axis.texts] == [f"{name} 60%", f"{name} 90%"]
    printed, _ = command("predict", detector_run.folder, "=tall.jpg", "--threshold", 0.1)
    rows = list(csv.DictReader(printed.splitlines()))
    assert len(rows) == 3 and (rows[1]["path"], rows[1]["y1"]) == ("'=tall.jpg", "4000.0")


def test_a_photo_gets_the_same_boxes_alone_or_in_a_batch(detector_run, voc):
    model = fgnb.load(detector_run, threshold=0.002)
    files = sorted((voc / "JPEGImages").iterdir())[:9]
    alone = pd.concat([model.predict(file) for file in files], ignore_index=True)
    assert len(alone) > 20 and model.predict(files).equals(alone)


@pytest.mark.parametrize("seed", range(4))
def test_the_standard_map_agrees_with_pycocotools(seed):
    """Objects lie apart, since COCO and VOC share out overlapping ones differently."""
    rng, classes = np.random.default_rng(seed), ["a", "b", "c"]
    photos, truth, results = [], [], []
    for number in range(30):
        cells = rng.permutation(4)[: rng.integers(4)]
        objects = [
            (classes[rng.integers(3)], [100.0 * c, 0, 100 * c + 40, 40], False) for c in cells
        ]
        found = []
        for confidence in np.sort(rng.random(8, np.float32))[::-1].tolist():
            x, y, kind = (
                100 * rng.integers(4) + rng.normal(0, 6),
                rng.normal(0, 6),
                int(rng.integers(3)),
            )
            found.append([x, y, x + 40, y + 40, kind, confidence])
            results.append(
                {
                    "image_id": number,
                    "category_id": kind,
                    "bbox": [x, y, 40, 40],
                    "score": confidence,
                }
            )
        names = [each[0] for each in objects]
        photos.append({"truth": names, "objects": objects, "size": (400, 50), "detections": found})
        for name, box, _ in objects:
            ids = {"id": len(truth) + 1, "image_id": number, "category_id": classes.index(name)}
            truth.append(ids | {"bbox": [*box[:2], 40, 40], "area": 1600, "iscrowd": 0})
    coco, listed = COCO(), [[{"id": i} for i in range(count)] for count in (30, 3)]
    coco.dataset = {"info": {}, "images": listed[0], "categories": listed[1], "annotations": truth}
    coco.createIndex()
    ours = Detection(classes).metrics(pd.DataFrame(photos))
    # One point within every step of recall makes COCO's mean the exact area.
    steps = math.lcm(*np.bincount([each["category_id"] for each in truth]).tolist())
    for key, recalls in {
        "map": (np.arange(steps) + 0.5) / steps,
        "map_11_point": np.arange(11) / 10,
    }.items():
        theirs = COCOeval(coco, coco.loadRes(deepcopy(results)), "bbox")
        theirs.params.iouThrs, theirs.params.recThrs = np.array([0.5]), recalls
        theirs.evaluate(), theirs.accumulate()
        assert 1 < ours[key] == pytest.approx(100 * theirs.eval["precision"][0, :, :, 0, -1].mean())
    assert ours["map_low"] < ours["map"] < ours["map_high"]


def test_a_difficult_object_counts_for_nothing():
    objects = [("a", [0, 0, 9, 9], True), ("a", [20, 0, 29, 9], False)]
    found = [[0, 0, 9, 9, 0, 0.9], [0, 0, 9, 9, 0, 0.8], [20, 0, 29, 9, 0, 0.7]]
    photo = {"truth": ["a"], "objects": objects, "size": (40, 10), "detections": found}
    metrics = Detection(["a"]).metrics(pd.DataFrame([photo]))
    assert metrics["map"] == metrics["pooled_ap"] == 100


@pytest.mark.parametrize("paper", [PAPER, "baseline"])
def test_no_photo_that_a_run_sees_holds_a_novel_object(paper, voc):
    classes = open_data(voc).classes
    novel = set(classes[3::4])
    label(voc, 5, (classes[0], [0, 0, 50, 50], False), (classes[3], [60, 60, 99, 99], True))
    for plan in plan_replication([paper], voc, "runs", "quick", {"novel": "fourth"})[0]:
        kept = plan.records.table
        everything = open_data(voc).table.set_index("path")["objects"]
        clean = everything.map(lambda objects: novel.isdisjoint(each.label for each in objects))
        assert list(kept["path"]) == list(clean.index[clean]) and not clean["JPEGImages/005.jpg"]
        assert set(plan.record.classes) == set(classes) - novel
        assert set(plan.record.data.held_out) == novel


def test_the_real_splits(real_data):
    birds = plan_run(PAPER, real_data / "cub40", "run", "quick", {"novel": "fourth"}).records
    assert (len(birds.classes), len(birds.part("train")), len(birds.held_out)) == (30, 900, 10)
    assert all(
        np.all(np.array(o[0].box) <= s * 2) for o, s in birds.table[["objects", "size"]].values
    )
    street = plan_run(PAPER, real_data / "voc07", "run", "quick", {"novel": "voc1"}).records
    shown = {each.label for objects in street.table["objects"] for each in objects}
    assert len(shown) == 15 and shown.isdisjoint(["bird", "bus", "cow", "motorbike", "sofa"])
    with pytest.raises(UserError, match="lacks: aeroplane, bottle"):
        plan_run(PAPER, real_data / "cub40", "run", "quick", {"novel": "voc2"})


def test_imagenet_loc_is_read_from_its_own_files(real_data, tmp_path):
    dogs, root = real_data / "formats" / "dogs", tmp_path / "ILSVRC"
    for number, photo in enumerate(sorted(dogs.glob("Images/*/*.jpg"))):
        wordnet = photo.stem.partition("_")[0]
        name = f"train/{wordnet}/{photo.stem}" if number % 4 else f"val/{number}"
        targets = root / f"Data/CLS-LOC/{name}.JPEG", root / f"Annotations/CLS-LOC/{name}.xml"
        sources = photo, dogs / "Annotation" / photo.parent.name / photo.stem
        for source, target in zip(sources, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
    plan = plan_run(PAPER, tmp_path, "run", "quick", {})
    assert plan.record.data.splits == {"train": 36, "val": 12} and len(plan.record.classes) == 4


def test_boxes_are_written_as_coco_json_and_read_back(detector_run, voc, command):
    photos, flags = sorted(voc.glob("JPEGImages/00[0-3].jpg")), ("--top-k", 2, "--out")
    assert not command("predict", detector_run.folder, *photos, *flags, voc / "x.json")[1]
    table = fgnb.load(detector_run).predict(photos, top_k=2)
    theirs = COCO(voc / "x.json")
    assert len(theirs.imgs) == 4 and len(theirs.anns) == len(table) == 8
    first, row = theirs.anns[1], table.iloc[0]
    assert theirs.cats[first["category_id"]]["name"] == row["label"]
    assert first["bbox"] == pytest.approx(
        [row.x0, row.y0, row.x1 - row.x0, row.y1 - row.y0], abs=0.01
    )
    boxes = [each.box for found in open_data(voc / "x.json").table["objects"] for each in found]
    assert sum(boxes, []) == pytest.approx(table[["x0", "y0", "x1", "y1"]].values.ravel(), abs=0.02)
    assert "x.json" not in open_data(voc).source
