"""P2P-Net against its released code's values and brute force, and its variants.

The values for the curriculum, the regulariser and the centres are checked in their notebooks.
"""

from itertools import permutations

import numpy as np
import pytest
import torch
from conftest import CPU, TINY, make
from safetensors.torch import load_file
from scipy.special import softmax
from scipy.stats import entropy

import fgnb
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.prediction import Predictor
from fgnb.ideas.alignment import Aligner, reorder
from fgnb.ideas.curriculum import smoothed_loss
from fgnb.papers.p2p_net import PAPER, P2PNet, regulariser
from fgnb.papers.p2p_net_figures import class_maps


def aligner_at(centres):
    aligner = Aligner(*centres.shape).eval()
    aligner.centres.copy_(centres)
    return aligner


def brute_force(parts, centres):
    graph, reference = parts @ parts.T, centres @ centres.T
    orders = permutations(range(len(parts)))
    return list(max(orders, key=lambda order: (reference * graph[np.ix_(order, order)]).sum()))


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_alignment_finds_the_best_order(count):
    rng = np.random.default_rng(count)
    parts, centres = rng.random((200, count, 16)), rng.random((count, 16))
    with Acceleration(CPU, bfloat16=True).autocast():
        found = aligner_at(torch.tensor(centres))(torch.tensor(parts))
    assert found.tolist() == [brute_force(each, centres) for each in parts]


def test_the_orders_that_the_released_search_gets_wrong():
    a, b, c = centres = torch.tensor([[3.0, 0, 0], [1, 2, 0], [0, 1, 1]])
    parts = torch.stack([b, c, a, b, a, c]).view(2, 3, 3)
    assert aligner_at(centres)(parts).tolist() == [[2, 0, 1], [1, 0, 2]]


def test_aligned_parts_do_not_depend_on_the_order_they_came_in():
    torch.manual_seed(0)
    aligner, parts = aligner_at(torch.rand(4, 8)), torch.rand(100, 4, 8)
    shuffled = reorder(parts, torch.rand(100, 4).argsort(dim=1))
    assert torch.equal(reorder(shuffled, aligner(shuffled)), reorder(parts, aligner(parts)))
    assert aligner(torch.zeros(1, 4, 8)).tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("classes", [2, 3, 200])
def test_the_losses_agree_with_scipy(classes):
    torch.manual_seed(classes)
    first, second = torch.randn(2, 1, 1, classes)
    p, q = (softmax(each.flatten().numpy()) for each in (first, second))
    assert regulariser(first, second, kl=True).item() == pytest.approx(entropy(p, q), 1e-4)
    assert regulariser(first, second).item() == pytest.approx(entropy(p, q) + entropy(p), 1e-4)
    target = 0.9 * np.array([0.7] + [0.3 / (classes - 1)] * (classes - 1)) + 0.1 / classes
    ours = smoothed_loss(first[0], torch.tensor([0]), alpha=0.7, smoothing=0.1)
    assert ours.item() == pytest.approx(entropy(target, p) + entropy(target), 1e-4)


def test_the_schedule_never_jumps_back():
    new_layers = PAPER.lr * PAPER.head_lr_factor
    rates = [new_layers * PAPER.lr_factor(epoch, 300) for epoch in (1, 150, 299, 300)]
    assert rates == pytest.approx([0.001999945, 0.001, 5.483e-8, 0], rel=1e-4)


def test_resnet_34_has_the_released_widths():
    with torch.device("meta"):
        method = P2PNet(PAPER.changed({"backbone": "resnet34", "pretrained": False}), 200)
    assert method.backbone.stage_channels == [128, 256, 512]
    assert method.heads["stages"].joint[1].weight.shape == (512, 768)
    assert method.aligner.centres.shape == (4, 256)


@pytest.mark.parametrize("recipe", ["paper", "quick"])
@pytest.mark.parametrize(
    ("settings", "terms"),
    [
        ({"parts": "none", "curriculum": False}, "image"),
        ({"parts": "none"}, "image"),
        ({"curriculum": False}, "image part rank regulariser"),
        ({"alignment": False, "regulariser": "kl"}, "image part rank regulariser"),
        ({"parts": "concatenate"}, "image part rank concat"),
        ({"parts": "concatenate", "curriculum": False, "detail": 2}, "image part rank concat"),
        ({"num_parts": 1, "image_size": 33, "classes": 2}, "image part rank regulariser"),
        ({"num_parts": 6, "image_size": 101}, "image part rank regulariser"),
    ],
    ids=str,
)
def test_variants(recipe, settings, terms):
    method, batch = make("p2p-net", recipe, **settings)
    losses = method.losses(batch)
    sum(losses.values()).backward()
    assert list(losses) == terms.split()
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())
    prediction, explanation = method.eval()(batch.images), method.explain(batch.images)
    assert torch.equal(prediction.logits, explanation.logits)
    assert (prediction.regions is None) == ("concat" not in terms)
    assert method.read(batch.images).logits.shape[1] == (4 if method.recipe.curriculum else 1)


def test_alignment_changes_only_the_regulariser():
    losses = []
    for alignment in (True, False):
        method, batch = make("p2p-net", alignment=alignment, image_size=96)
        losses.append([method.losses(batch) for _ in range(2)][1])  # the first sets the centres
    assert [key for key in losses[0] if losses[0][key] != losses[1][key]] == ["regulariser"]


def test_prediction_runs_the_image_branch_alone():
    method, batch = make("p2p-net", "paper")
    passes = []
    method.backbone.net.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    method.eval()(batch.images)
    assert passes == [4]
    method.explain(batch.images)
    assert passes == [4, 4, 4 * PAPER.num_parts]


@pytest.mark.parametrize("parts", ["regularise", "concatenate"])
def test_grad_cam_reads_the_whole_photos_last_map(parts):
    method, batch = make("p2p-net", "paper", image_size=96, parts=parts)
    predictor = Predictor(method, list("abc"), Acceleration(CPU, tuned=True))
    maps = class_maps(predictor, batch.images, list("abbc"))
    assert maps.shape == (4, 3, 3) and maps.min() >= 0 and maps.any()


def test_centres_are_saved_and_explain_adds_the_parts(birds):
    run = fgnb.train("p2p-net", birds, "run", "paper", **TINY)
    saved, model = load_file(run.folder / "model.safetensors"), fgnb.load(run, "cpu")
    assert saved["aligner.seen"] == 32 and saved["aligner.centres"].any()
    assert torch.equal(model.predictor.method.aligner.centres, saved["aligner.centres"])
    photo = birds / "007" / "000.jpg"
    assert model.predict(photo)["regions"][0] == []
    assert sorted(model.explanations(photo)["order"][0]) == [0, 1, 2, 3]
    assert len(model.explain(photo).axes[0].patches) == 4
