"""WS-DAN against other implementations, on degenerate maps, and in its variants.

The values of the released functions are checked in the notebooks on pooling and augmentation.
"""

import numpy as np
import pytest
import timm
import torch
import torchvision
from conftest import CPU, TINY, make
from scipy.ndimage import find_objects, zoom

import fgnb
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.prediction import Predictor
from fgnb.engine.trainer import Step
from fgnb.ideas.attention_augmentation import (
    crop_regions,
    drop_masks,
    enclose,
    enlarge,
    map_probabilities,
)
from fgnb.ideas.bap import ClassCentres, bap
from fgnb.ideas.crops import crop_boxes
from fgnb.metrics.localisation import localisation_error
from fgnb.papers.ws_dan import PAPER, WSDAN


def test_pooling_is_float32_under_autocast_and_survives_dark_maps():
    torch.manual_seed(0)
    features = torch.randn(3, 8, 5, 5).bfloat16().requires_grad_()
    maps = (torch.rand(3, 4, 5, 5) * torch.tensor([1, 1e-6, 0]).view(3, 1, 1, 1)).bfloat16()
    with Acceleration(CPU, bfloat16=True).autocast():
        vectors = bap(features, maps)
    pooled = np.einsum("bmhw,bdhw->bmd", maps.double(), features.detach().double()).reshape(3, -1)
    rooted = (np.sign(pooled) * np.sqrt(abs(pooled)))[:2]
    expected = rooted / np.linalg.norm(rooted, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors[:2].detach(), expected, atol=1e-4)
    assert vectors.dtype == torch.float32 and not vectors[2].any()
    assert torch.autograd.grad(vectors.sum(), features)[0].isfinite().all()


def test_every_sample_moves_its_centre_and_evaluation_moves_none():
    torch.manual_seed(0)
    centres, expected = ClassCentres(3, 5), torch.zeros(3, 5)
    for _ in range(3):
        vectors, labels = torch.rand(12, 5), torch.randint(3, (12,))
        before = torch.nn.functional.normalize(expected)
        for vector, label in zip(vectors, labels, strict=True):
            expected[label] += 0.05 * (vector - before[label])
        centres(vectors, labels)
    centres.eval()(vectors, labels)
    torch.testing.assert_close(centres.centres, expected)


@pytest.mark.parametrize(("cells", "side"), [(26, 448), (7, 224), (1, 32), (3, 50)])
def test_enlarging_agrees_with_scipy(cells, side):
    small = np.random.default_rng(cells).random((cells, cells))
    expected = zoom(small, side / cells, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(enlarge(torch.tensor(small)[None], side)[0], expected, atol=1e-5)


def test_boxes_agree_with_scipy():
    masks = np.random.default_rng(0).random((50, 20, 20)) < 0.02
    for mask, box in zip(masks, enclose(torch.tensor(masks), margin=0.1), strict=True):
        ((rows, columns),) = find_objects(mask.astype(int))
        tight = np.array([columns.start, rows.start, columns.stop - 1, rows.stop - 1]) / 20
        expected = (tight + [-0.1, -0.1, 0.1, 0.1]) * 19 + [0, 0, 1, 1]
        np.testing.assert_allclose(box, expected, atol=1e-4)


@pytest.mark.parametrize("guided", [True, False])
@pytest.mark.parametrize("value", [0, 1e-30, 0.3, 7e4, torch.nan])
def test_an_empty_or_flat_map_gives_the_whole_image(value, guided):
    maps, images = torch.full((2, 3, 7, 7), value), torch.rand(2, 3, 50, 50)
    crops = crop_boxes(images, crop_regions(maps, 50, guided)[:, None], 50)[:, 0]
    torch.testing.assert_close(crops, images, rtol=0, atol=1e-4)
    assert not drop_masks(maps, 50, guided).any()


def test_dark_maps_are_equally_likely_and_train_on():
    assert map_probabilities(torch.zeros(1, 4, 2, 2)).tolist() == [[0.25] * 4]
    method, batch = make("ws-dan", "paper", image_size=96)
    method.attention.bn.bias.detach().fill_(-1e3)
    assert Step(method, Acceleration(CPU, bfloat16=True))(batch).isfinite().all()
    assert all(tensor.isfinite().all() for tensor in method.weights().values())
    assert method.eval()(batch.images).regions.tolist() == [[[0, 0, 96, 96]]] * 4


def test_random_counterparts_differ_only_in_place():
    maps, peak = torch.zeros(200, 1, 8, 8), (20, 44)  # row and column, at 64 pixels
    maps[:, :, 2, 5] = 1
    boxes, masks = {}, {}
    for guided in (True, False):
        torch.manual_seed(0)
        boxes[guided] = crop_regions(maps, 64, guided)
        torch.manual_seed(0)
        masks[guided] = drop_masks(maps, 64, guided)
    torch.testing.assert_close(*(box[:, 2:] - box[:, :2] for box in boxes.values()))
    torch.testing.assert_close(*(m.sum((1, 2)).sqrt().round() for m in masks.values()))
    assert masks[True][:, *peak].all() and masks[False][:, *peak].float().mean() < 0.2
    centres = {guided: (box[:, :2] + box[:, 2:]) / 2 for guided, box in boxes.items()}
    assert (
        (centres[True] - torch.tensor([44, 20])).abs().max() < 1.5 < 8 < centres[False].std(0).min()
    )


def test_inception_lends_its_next_convolution(monkeypatch):
    whole, real = timm.create_model("inception_v3").eval(), timm.create_model

    def with_known_weights(name, pretrained, **options):
        network = real(name, False, **options)
        network.load_state_dict(whole.state_dict(), strict=False)
        return network

    whole.Mixed_7a.branch3x3_1.bn.running_mean.normal_()
    monkeypatch.setattr(timm, "create_model", with_known_weights)
    image, seen = torch.randn(1, 3, 139, 139), []
    whole.Mixed_7a.branch3x3_1.register_forward_hook(lambda _, __, output: seen.append(output))
    whole(image)
    glance = WSDAN(PAPER, 200).eval().glance(image)
    torch.testing.assert_close(glance.attention_maps, seen[0][:, :32])
    dogs = WSDAN(PAPER.changed({"attention": "channels"}), 2).eval().glance(image)
    torch.testing.assert_close(dogs.attention_maps, whole.forward_features(image)[:, :32])


@pytest.mark.parametrize("recipe", ["paper", "quick"])
@pytest.mark.parametrize(
    ("settings", "terms"),
    [
        ({"crop": "none", "drop": "none", "refine": False}, "image centre"),
        ({"crop": "none"}, "image drop centre"),
        ({"drop": "none", "num_maps": 1}, "image crop centre"),
        ({"crop": "random", "drop": "random"}, "image crop drop centre"),
        ({"attention": "channels", "backbone": "test_convnext"}, "image crop drop centre"),
        ({"attention": "new", "image_size": 33, "classes": 2}, "image crop drop centre"),
    ],
    ids=str,
)
def test_variants(recipe, settings, terms):
    method, batch = make("ws-dan", recipe, **settings)
    for parameter in method.heads.parameters():
        parameter.detach().zero_()
    losses = method.losses(batch)
    sum(losses.values()).backward()
    assert list(losses) == terms.split()
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())
    losses.pop("centre")
    assert sum(losses.values()).item() == pytest.approx(np.log(method.num_classes))  # their mean
    assert (method.eval().explain(batch.images).first_logits is None) != method.recipe.refine


@pytest.mark.parametrize(
    ("backbone", "side", "cells"),
    [("vgg11", 64, 2), ("test_vit", 160, 10), ("swin_tiny_patch4_window7_224", 224, 7)],
)
def test_other_kinds_of_backbone(backbone, side, cells):
    method, batch = make("ws-dan", "paper", backbone=backbone, image_size=side)
    method = Predictor(method, list("abc"), Acceleration(CPU, tuned=True)).method
    with torch.no_grad():
        assert method.glance(batch.images[:1]).attention_maps.shape == (1, 32, cells, cells)


def test_refinement_averages_probabilities():
    method, batch = make("ws-dan", "paper", image_size=96)
    answer = method.eval().explain(batch.images)
    crops = crop_boxes(method.backbone.normalise(batch.images), answer.regions, 96)[:, 0]
    mean = (answer.first_logits.softmax(1) + method.glance(crops).logits.softmax(1)) / 2
    torch.testing.assert_close(answer.logits.exp(), mean)


def test_localisation_error_agrees_with_torchvision():
    torch.manual_seed(0)
    found, true = torch.rand(2, 300, 4) * 0.4 + torch.tensor([0, 0, 0.6, 0.6])
    misses = 100.0 * (torchvision.ops.box_iou(found, true) < 0.5)
    rates = localisation_error(found.numpy(), np.array([0, 0, 1, 1]), true.numpy())
    assert rates["localisation_error"] == pytest.approx(misses.diag().mean().item())
    others = misses[~torch.eye(300, dtype=bool)].mean().item()
    assert rates["other_photo_localisation_error"] == pytest.approx(others, 1e-4)


def test_explain_lays_the_object_map_over_the_view(birds):
    run = fgnb.train("ws-dan", birds, "run", "paper", **TINY | {"image_size": 112})
    scored = run.table("predictions")
    assert run.metrics["top1_one_pass"] == 100 * (scored["first_label"] == scored["truth"]).mean()
    axis = fgnb.load(run).explain(birds / "007" / "000.jpg").axes[0]
    assert list(axis.images[1].get_extent()) == [16, 240, 240, 16]  # 112 of 128, on 256 pixels
    assert axis.get_xlim() == (0, 256) and len(axis.patches) == 1
