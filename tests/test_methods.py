"""What the engine asks of every method, and NTS-Net's variants."""

from copy import deepcopy

import pytest
import torch
from conftest import TINY

import fgnb
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.method import Batch
from fgnb.engine.prediction import folded
from fgnb.engine.recipe import Runtime
from fgnb.engine.trainer import Step
from fgnb.papers.catalogue import METHODS

CPU = torch.device("cpu")
EVERY = [(paper, recipe) for paper in METHODS for recipe in ("paper", "quick")]


def make(paper, recipe="quick", classes=3, **settings):
    torch.manual_seed(0)
    method = METHODS[paper](METHODS[paper].recipes[recipe].changed(TINY | settings), classes)
    side = method.recipe.view_side
    return method, Batch(torch.rand(4, 3, side, side), torch.tensor([0, 1, 1, classes - 1]))


@pytest.mark.parametrize(("paper", "recipe"), EVERY)
def test_the_step_compiles_with_no_graph_break(paper, recipe):
    method, batch = make(paper, recipe, dropout=0)
    torch.compiler.reset()
    whole = torch.compile(method.losses, fullgraph=True, dynamic=False, backend="aot_eager")
    with Acceleration(CPU, bfloat16=True).autocast():
        compiled, eager = whole(batch), method.losses(batch)
    sum(compiled.values()).backward()
    torch.testing.assert_close(compiled, eager, rtol=0.02, atol=0.02)
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())


@pytest.mark.parametrize(("paper", "recipe"), EVERY)
def test_nothing_is_read_back_to_the_host(paper, recipe):
    # A tensor on the meta device has no values, so any attempt to read one raises.
    method, batch = make(paper, recipe)
    batch = Batch(*(tensor.to("meta") for tensor in batch))
    sum(method.to("meta").losses(batch).values()).backward()
    assert all(parameter.grad.is_meta for parameter in method.parameters())
    assert method.eval()(batch.images).logits.shape == (4, 3)


@pytest.mark.parametrize(("paper", "recipe"), EVERY)
def test_tuned_steps_equal_plain_steps(paper, recipe):
    # On a smaller map many anchors tie, and rounding decides among them.
    method, batch = make(paper, recipe, dropout=0, lr=1e-4, image_size=96)
    plain = Step(deepcopy(method), Acceleration(CPU))
    tuned = Step(method, Acceleration(CPU, tuned=True))
    for factor in (1, 0.5, 0.1):
        torch.testing.assert_close(tuned(batch, factor), plain(batch, factor), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(tuned.method.weights(), plain.method.weights(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("backbone", ["resnet10t", "test_efficientnet", "test_convnext"])
@pytest.mark.parametrize("paper", METHODS)
def test_folding_changes_no_prediction_and_leaves_the_model_alone(paper, backbone):
    method, batch = make(paper, backbone=backbone, image_size=96)
    for _ in range(3):
        method.losses(batch)  # moves the running statistics
    before = deepcopy(method.weights())
    torch.testing.assert_close(
        folded(method, bfloat16=False)(batch.images), method.eval()(batch.images), rtol=0, atol=1e-4
    )
    with Acceleration(CPU, bfloat16=True).autocast():
        assert folded(method, bfloat16=True)(batch.images).logits.isfinite().all()
    torch.testing.assert_close(method.weights(), before, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("paper", METHODS)
def test_a_replayed_graph_follows_new_batches_and_the_schedule(paper, compiled):
    method, batch = make(paper, dropout=0, lr=1e-5, image_size=96)
    graphed = Step(method, Acceleration.choose(Runtime(precision="float32", compile=compiled)))
    plain = Step(deepcopy(method), Acceleration(graphed.acceleration.device))
    for factor in (1, 1, 1, 1, 0.5, 0):
        batch = Batch(torch.rand_like(batch.images).cuda(), batch.labels.roll(1).cuda())
        before = method.heads["image"].weight.clone()
        assert graphed(batch, factor)[0].item() == pytest.approx(
            plain(batch, factor)[0].item(), 0.02
        )
        assert torch.equal(method.heads["image"].weight, before) == (factor == 0)
    assert graphed.run.graph is not None


def test_without_a_compiler_training_goes_on_and_says_so(monkeypatch, capsys):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=broken, **options))
    torch.compiler.reset()
    method, batch = make("baseline")
    step = Step(method, Acceleration(CPU, compiled=True))
    assert step(batch).isfinite().all() and not step.acceleration.compiled
    assert "going on uncompiled" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["paper", "quick"])
@pytest.mark.parametrize(
    "settings",
    [
        {"teacher": False},
        {"num_parts": 0},
        {"num_parts": 0, "teacher": False},
        {"num_parts": 1, "num_proposals": 2, "ranking": "listwise"},
        {"num_parts": 7, "num_proposals": 8, "ranking": "pointwise"},
        {"image_size": 33, "classes": 2},
        {"image_size": 101, "classes": 1000},
    ],
    ids=str,
)
def test_nts_net_variants(recipe, settings):
    method, batch = make("nts-net", recipe, **settings)
    terms = method.losses(batch)
    sum(terms.values()).backward()
    taught = {"part", "rank"} if method.recipe.teacher else set()
    assert set(terms) == {"image", "concat", *taught}
    assert all(p.grad.isfinite().all() for p in method.parameters() if p.requires_grad)
    logits, regions = method.eval()(batch.images)
    assert logits.shape == (4, method.num_classes)
    assert regions.shape == (4, max(4, method.recipe.num_parts), 4)


def test_crops_keep_their_own_statistics_but_share_the_weights():
    method, batch = make("nts-net", crop_statistics="own")
    Step(method, Acceleration(CPU, tuned=True))(batch)
    photos, crops = method.backbone.net.bn1, method.crop_backbone.net.bn1
    assert photos.weight is crops.weight
    assert photos.num_batches_tracked == crops.num_batches_tracked == 1
    assert not torch.equal(photos.running_var, crops.running_var)
    assert "crop_backbone.net.bn1.weight" not in method.weights()


def test_the_navigator_finds_the_telling_part_of_toy_birds():
    settings = {"image_size": 160, "crop_share": 0.3, "detail": 1, "batch_size": 8, "lr": 3e-4}
    metrics = fgnb.train("nts-net", "toy", "run", "quick", epochs=4, **settings).metrics
    chance = max(metrics["random_anchor_holds_head"], metrics["other_photo_holds_head"])
    assert metrics["region1_holds_head"] > max(3 * chance, 60), metrics
    assert metrics["top1"] > 80, metrics
