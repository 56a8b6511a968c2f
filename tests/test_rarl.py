"""RARL's losses, views and ablations, and that its policy learns."""

import math

import numpy as np
import pytest
import timm
import torch
from conftest import CPU, TINY, make
from torch import nn

import fgnb
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.method import Batch
from fgnb.engine.trainer import Step
from fgnb.ideas.glimpses import pool_regions
from fgnb.papers.rarl import PAPER, RARL, VOC_AP, backbone_and_reader, rewards, squared_errors

SETS = torch.tensor([[1, 0, 1], [0, 1, -1], [0, 0, 0], [1, 1, 1]], dtype=torch.int8)
ABLATIONS = [
    {"steps": 1},
    {"num_regions": "1"},
    {"num_regions": 9, "policy": "gaussian", "reward": "top", "episodes": 1},
    {"locations": "random", "views": "10", "view_share": 0.75},
    {"lstm": False},
    {"loss": "squares"},
    {"episodes": 3, "coupled": True},
]


def test_the_papers_shapes_and_areas():
    with torch.device("meta"):
        method = RARL(PAPER.changed({"pretrained": False}), 20)
        features = method.backbone(torch.zeros(2, 3, 448, 448))
        assert features.shape == (2, 512, 28, 28)
        assert method.agent(features).outputs.shape == (2, 5, 9, 4096)
    assert round(sum(p.numel() for p in method.agent.reader.parameters()) / 1e6) == 237
    larger = PAPER.changed({"image_size": 576, "view_share": 0.9})
    for recipe, stored, sides in [(PAPER, 512, [80, 160, 320]), (larger, 640, [100, 200, 400])]:
        widths, heights = (recipe.sizes() * recipe.image_size).T
        assert recipe.test_view == (stored, stored)
        assert (widths * heights).sqrt().tolist() == pytest.approx(np.repeat(sides, 3))
        assert (widths / heights).tolist() == pytest.approx([2, 1, 0.5] * 3)
    assert np.mean(list(VOC_AP.values())) == pytest.approx(92.005)


def test_the_embedding_starts_as_vggs_own_layer(monkeypatch):
    create, vgg = timm.create_model, timm.create_model("vgg16")
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained, **options: create(name, **options) if options else vgg,
    )
    _, reader = backbone_and_reader(PAPER.changed({"lstm": False}))
    pooled = torch.rand(1, 512, 7, 7)
    ours = reader.layers["embed"](
        pool_regions(pooled, torch.tensor([[[0.0, 0, 1, 1]]]), 7, 1).flatten(1)
    )
    torch.testing.assert_close(ours, vgg.pre_logits.fc1(pooled).flatten(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(10))
def test_the_reward_is_the_overlap_with_the_top_n(seed):
    torch.manual_seed(seed)
    logits, targets = torch.randn(20, 6), torch.randint(-1, 2, (20, 6))
    for reward, row, wanted in zip(rewards(logits, targets), logits, targets, strict=True):
        ranked = [wanted[c] for c in row.argsort(descending=True) if wanted[c] >= 0]
        count = sum(ranked)
        assert reward == (sum(ranked[:count]) / count if count else 0)


def test_an_ignored_class_is_as_if_it_did_not_exist():
    logits = torch.tensor([[2.0, 9, 1, 0]], requires_grad=True)
    error = squared_errors(logits, torch.tensor([[1, -1, 0, 1]]))
    torch.testing.assert_close(
        error, squared_errors(logits[:, [0, 2, 3]], torch.tensor([[1, 0, 1]]))
    )
    assert torch.autograd.grad(error, logits)[0][0, 1] == 0


def test_a_photo_of_nothing_counts_in_no_loss():
    method, batch = make("rarl", multilabel=True, loss="squares", episodes=1)
    method.eval()
    kept = [0, 1, 3]
    whole, part = (method.losses(Batch(batch.images[i], SETS[i])) for i in ([0, 1, 2, 3], kept))
    for name in ("classification", "policy", "critic", "reward"):
        torch.testing.assert_close(whole[name], part[name])
    assert method.losses(Batch(batch.images, 0 * SETS))["classification"] == 0


@pytest.mark.parametrize("coupled", [False, True])
def test_each_term_teaches_its_own_layers(coupled):
    method, batch = make("rarl", multilabel=True, coupled=coupled, episodes=1)
    terms = method.losses(Batch(batch.images, SETS))
    layers = {"reader": method.agent.reader, "policy": method.agent.policy, "critic": method.critic}
    layers |= {"backbone": method.backbone, "classifier": method.heads}

    def taught(term):
        method.zero_grad()
        terms[term].backward(retain_graph=True)
        return {name for name, m in layers.items() if next(m.parameters()).grad is not None}

    assert taught("classification") == {"backbone", "reader", "classifier"}
    assert taught("policy") == {"policy"} | ({"backbone", "reader"} if coupled else set())
    assert taught("critic") == {"critic"}
    assert not any(terms[name].requires_grad for name in method.gauges)


@pytest.mark.parametrize("multilabel", [False, True])
def test_an_episode_is_rewarded_by_minus_its_own_loss(multilabel):
    method, batch = make("rarl", multilabel=multilabel, episodes=2, dropout=0, label_smoothing=0)
    labels, seen, fuse = SETS if multilabel else batch.labels, {}, method.fuse
    method.fuse = lambda episode: seen.setdefault("fused", fuse(episode))
    method.policy_losses = lambda episode, reward, weights: seen.update(reward=reward) or {}
    method.losses(Batch(batch.images, labels))
    logits, labels = seen["fused"][0].detach(), labels.repeat_interleave(2, dim=0)
    if multilabel:
        likelihoods = logits.sigmoid().where(labels == 1, 1 - logits.sigmoid())
        expected = likelihoods.where(labels >= 0, 1).log().sum(dim=1)
    else:
        expected = logits.log_softmax(dim=1)[range(8), labels]
    torch.testing.assert_close(seen["reward"], expected)


def test_a_label_is_explained_by_the_region_that_won_it():
    method, batch = make("rarl", locations="random", view_share=1, image_size=96)
    answer = method.eval().explain(batch.images)
    features = method.backbone(method.backbone.normalise(batch.images))
    episode = method.agent(features, path=answer.glimpses / 48 - 1)
    scores, sizes = method.heads["regions"](episode.outputs), 96 * method.agent.sizes
    torch.testing.assert_close(answer.logits, scores.amax(dim=(1, 2)))
    for photo, c in np.ndindex(4, 3):
        step, region = divmod(int(scores[photo, ..., c].argmax()), 3)
        centre, half = answer.glimpses[photo, step], sizes[region] / 2
        expected = torch.cat([centre - half, centre + half]).clamp(0, 96)
        torch.testing.assert_close(answer.regions[photo, c], expected)


@pytest.mark.parametrize("mirror", ["photo", "map"])
def test_ten_views_from_the_map_are_ten_crops_where_cells_do_not_overlap(mirror):
    # With a backbone that sees each block alone, cutting the map is cutting the photo.
    ten, _ = make("rarl", image_size=64, view_share=0.8, views=10, loss="squares", mirror=mirror)
    ten.backbone.net = nn.Conv2d(3, ten.backbone.channels, 8, stride=8)
    if mirror == "map":  # exact only for filters that are their own mirror images
        ten.backbone.net.weight.data += ten.backbone.net.weight.data.flip(3)
    ten.backbone.maps = lambda images: [ten.backbone.net(images)]
    squares = torch.rand(2, 3, 80, 80)
    together = ten.eval().explain(squares)
    ten.recipe = ten.recipe.changed({"views": 1})
    corners = [(8, 8), (0, 0), (0, 16), (16, 0), (16, 16)]
    crops = [s[..., y : y + 64, x : x + 64] for s in (squares, squares.flip(3)) for y, x in corners]
    singles = [ten.explain(crop) for crop in crops]
    mean = torch.stack([single.logits.exp() for single in singles]).mean(dim=0)
    torch.testing.assert_close(together.logits.exp(), mean)
    torch.testing.assert_close(together.glimpses, singles[0].glimpses + 8)
    torch.testing.assert_close(together.regions, singles[0].regions + 8)


@pytest.mark.parametrize("settings", ABLATIONS, ids=str)
def test_each_ablation_trains_compiles_and_gives_one_answer(settings, voc):
    method, batch = make("rarl", multilabel=True, **settings)
    torch.compiler.reset()
    terms = torch.compile(method.losses, fullgraph=True, backend="eager")(Batch(batch.images, SETS))
    assert all(map(math.isfinite, (term.detach() for term in terms.values())))
    run = fgnb.train("rarl", voc, "run", **TINY, **settings, device="cpu")
    assert run.history.notna().all(axis=None) and fgnb.evaluate(run, voc, "cpu") == run.metrics
    model, photos = fgnb.load(run, "cpu"), sorted(voc.rglob("*.jpg"))[:3]
    among, alone = model.explanations(photos).iloc[2], model.explanations(photos[2]).iloc[0]
    assert among.drop("scores").tolist() == alone.drop("scores").tolist()
    assert len(alone["glimpses"]) == settings.get("steps", 5)


def test_frozen_stages_keep_their_weights_and_statistics():
    method, batch = make("rarl", frozen_stride=16, weight_decay=0.1)
    before = {name: tensor.clone() for name, tensor in method.backbone.net.state_dict().items()}
    Step(method.train(), Acceleration(CPU, tuned=True))(batch)
    after = method.backbone.net.state_dict()
    assert {name[:6] for name in after if not after[name].equal(before[name])} == {"layer4"}


def test_random_weights_are_not_frozen_unless_asked(scene_run):
    assert RARL.recipes["quick"].frozen_stride and scene_run.record.recipe["frozen_stride"] == 0
