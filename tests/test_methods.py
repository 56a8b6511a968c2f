"""What the engine asks of every method."""

from copy import deepcopy

import pytest
import safetensors.torch
import torch
from conftest import CLASSIFIERS, CPU, PRECISIONS, SMALL, make, narrow

import fgnb
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.method import Batch
from fgnb.engine.prediction import fold_batch_norm
from fgnb.engine.recipe import Runtime
from fgnb.engine.trainer import Step

EVERY = [(paper, recipe) for paper in CLASSIFIERS for recipe in ("paper", "quick")]
NARROW = SMALL | {"image_size": 96}


def same_draws(function, *arguments):
    torch.manual_seed(0)
    return function(*arguments)


@pytest.mark.parametrize(("paper", "recipe"), EVERY)
def test_the_contract(paper, recipe, birds):
    runtime = {"device": "cpu", "precision": PRECISIONS[recipe]}
    method, batch = make(paper, recipe, **NARROW)
    Step(method, Acceleration(CPU))(batch)  # new residual blocks start shut, and pass no gradient
    with Acceleration(CPU, bfloat16=True).autocast():
        loss = sum(method.losses(batch).values())
    loss.backward()
    assert loss.isfinite()
    for name, parameter in method.named_parameters():
        assert parameter.grad.isfinite().all(), name
        # Ranking ignores what all scores share, and normalisation the bias before it.
        assert parameter.grad.any() or name.endswith(".bias") or ".navigator." in f".{name}", name

    before = deepcopy(method.eval().weights())
    together = method.explain(batch.images)
    torch.testing.assert_close(method.explain(batch.images), together, rtol=0, atol=0)
    torch.testing.assert_close(method(batch.images).logits, together.logits, rtol=0, atol=0)
    torch.testing.assert_close(method.weights(), before, rtol=0, atol=0)
    singles = torch.cat([method(image[None]).logits for image in batch.images])
    torch.testing.assert_close(singles, together.logits, rtol=1e-4, atol=1e-4)

    torch.manual_seed(1)
    loaded = type(method)(method.recipe, method.num_classes).eval()
    loaded.load_weights(safetensors.torch.load(safetensors.torch.save(method.weights())))
    torch.testing.assert_close(loaded.state_dict(), method.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.explain(batch.images), together, rtol=0, atol=0)

    # 24 training photos leave one over from a batch of 23, and nine to predict one from eight.
    run = fgnb.train(
        paper, birds, "run", recipe, **SMALL, **narrow(paper), batch_size=23, **runtime
    )
    assert run.record.acceleration.startswith(PRECISIONS[recipe])
    assert run.record.data.splits["train"] == 24 and run.history.notna().all(axis=None)
    model, files = fgnb.load(run, **runtime), sorted(birds.rglob("*.jpg"))[:9]
    answers = model.predict(files)
    assert answers["confidence"].between(1 / 3, 1).all()
    assert answers.iloc[8].tolist() == model.predict(files[8]).iloc[0].tolist()
    assert answers["confidence"].equals(model.explanations(files)["confidence"])
    assert fgnb.evaluate(run, birds, **runtime) == run.metrics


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
    method, batch = make(paper, recipe, dropout=0, lr=1e-5, image_size=96)
    plain = Step(deepcopy(method), Acceleration(CPU))
    tuned = Step(method, Acceleration(CPU, tuned=True))
    for factor in (1, 0.5, 0.1):
        losses = [same_draws(step, batch, factor) for step in (tuned, plain)]
        # Rounding can move a pixel across the edge of WS-DAN's drop.
        torch.testing.assert_close(*losses, rtol=1e-3, atol=5e-3 if paper == "ws-dan" else 1e-3)
    # AdamW makes a full step of a gradient that is only rounding, and maxima pass that on.
    torch.testing.assert_close(tuned.method.weights(), plain.method.weights(), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet", "test_convnext"])
@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_folding_changes_no_prediction_and_leaves_the_model_alone(paper, backbone):
    method, batch = make(paper, backbone=backbone, image_size=96)
    for layer in method.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.detach().uniform_(0.5, 1)  # opens the residual blocks
    for _ in range(3):
        method.losses(batch)  # moves the running statistics
    before = deepcopy(method.weights())
    torch.testing.assert_close(
        fold_batch_norm(method, Acceleration(CPU))(batch.images),
        method.eval()(batch.images),
        rtol=0,
        atol=1e-4,
    )
    with Acceleration(CPU, bfloat16=True).autocast():
        assert (
            fold_batch_norm(method, Acceleration(CPU, bfloat16=True))(batch.images)
            .logits.isfinite()
            .all()
        )
    torch.testing.assert_close(method.weights(), before, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_a_replayed_graph_follows_new_batches_and_the_schedule(paper, compiled):
    # A graph draws other random numbers, so RARL's policy is given next to none.
    steady = {"policy": "gaussian", "sigma": 1e-4} if paper == "rarl" else {}
    method, batch = make(paper, dropout=0, lr=1e-5, image_size=96, **steady)
    graphed = Step(method, Acceleration.choose(Runtime(precision="float32", compile=compiled)))
    plain = Step(deepcopy(method), Acceleration(graphed.acceleration.device))
    for factor in (1, 1, 1, 1, 0.5, 0):
        batch = Batch(torch.rand_like(batch.images).cuda(), batch.labels.roll(1).cuda())
        weight = next(method.backbone.parameters())
        before = weight.detach().clone()
        assert graphed(batch, factor)[0].item() == pytest.approx(
            plain(batch, factor)[0].item(), 0.02
        )
        assert torch.equal(weight, before) == (factor == 0)
    assert graphed.replayed.graph is not None


@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_zero_heads_start_with_no_opinion_and_then_learn(paper):
    method, batch = make(paper, zero_heads=True, **NARROW)
    method.start_from(batch.labels)
    with torch.no_grad():
        method.eval().settle(iter([batch]))
    logits = method(batch.images).logits
    torch.testing.assert_close(logits, logits[:, :1].expand(-1, 3), rtol=0, atol=1e-6)
    Step(method.train(), Acceleration(CPU))(batch)
    assert method.eval()(batch.images).logits.std(dim=1).min() > 1e-5


def test_a_gauge_is_logged_and_not_minimised():
    plain, batch = make("baseline", **SMALL)
    gauged, weight = deepcopy(plain), "heads.image.weight"
    real, gauged.gauges = gauged.losses, ("norm",)
    gauged.losses = lambda batch: real(batch) | {"norm": gauged.get_parameter(weight).norm()}
    before = gauged.get_parameter(weight).norm().item()
    terms = [Step(method, Acceleration(CPU))(batch) for method in (plain, gauged)]
    assert terms[1].tolist() == pytest.approx([terms[0].item(), before])
    torch.testing.assert_close(gauged.weights(), plain.weights(), rtol=0, atol=0)


@pytest.mark.parametrize(("decayed", "bias"), [("all", 0.95), ("weights", 1)])
def test_which_parameters_decay(decayed, bias):
    method, _ = make("baseline", "paper", lr=0.1, weight_decay=0.5, decayed=decayed)
    optimiser = Step(method, Acceleration(CPU, tuned=True)).optimiser
    for parameter in method.parameters():
        parameter.grad = torch.zeros_like(parameter.detach().fill_(1))
    optimiser.step()
    head, net = method.heads["image"], method.backbone.net
    values = [
        p.mean().item() for p in (head.weight, net.conv1[0].weight, head.bias, net.bn1.weight)
    ]
    assert values == pytest.approx([0.95, 0.95, bias, bias])
