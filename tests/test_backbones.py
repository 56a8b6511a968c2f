"""Transformers and ConvNeXt in every method, and the mean of a run's last weights."""

import json
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from conftest import CLASSIFIERS, CPU, TINY, make, narrow
from PIL import Image
from test_export import run_onnx

import fgnb
from fgnb.engine import trainer
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.method import Batch
from fgnb.engine.prediction import fold_batch_norm
from fgnb.ideas.backbones import Backbone
from fgnb.papers.catalogue import METHODS
from fgnb.papers.p2p_net_figures import class_maps

VIT = TINY | {"backbone": "test_vit", "image_size": 72}  # not a whole number of patches


@pytest.mark.parametrize("backbone", ["test_vit", "test_vit3", "test_convnext"])
@pytest.mark.parametrize("paper", METHODS)
def test_every_method_learns_and_predicts(paper, backbone):
    tuned = {"discriminant": False} if paper == "baseline" else {}
    method, batch = make(paper, "best", backbone=backbone, image_size=72, frozen_stages=1, **tuned)
    if paper == "repmet-detector":
        batch = Batch(batch.images, torch.tensor([[[8.0, 8, 50, 60, 1, 0]]] * 4))
    sum(method.losses(batch).values()).backward()
    learning = [p for p in method.parameters() if p.requires_grad]
    assert all(p.grad.isfinite().all() for p in learning)  # DDP needs a gradient for each
    assert not next(method.backbone.parameters()).requires_grad
    assert any(p.grad.any() for p in method.backbone.parameters() if p.requires_grad)
    config = timm.get_pretrained_cfg(backbone)
    assert method.backbone.std.flatten().tolist() == pytest.approx(config.std)
    with torch.no_grad():
        fast, plain = (
            fold_batch_norm(method, Acceleration(CPU))(batch.images),
            method.eval()(batch.images),
        )
    torch.testing.assert_close(fast.logits, plain.logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "name", ["vit_small_patch14_dinov2", "eva02_tiny_patch14_224", "swin_tiny_patch4_window7_224"]
)
def test_maps_of_any_size_have_the_strides_that_are_promised(name):
    with torch.device("meta"):
        backbone = Backbone(name, pretrained=False, stages=(-3, -2, -1))
        maps = backbone.maps(torch.zeros(2, 3, 128, 160))
    assert backbone.strides == [8, 16, 32]
    sizes = zip(backbone.stage_channels, [(16, 20), (8, 10), (4, 5)], strict=True)
    assert [each.shape for each in maps] == [(2, width, *size) for width, size in sizes]


@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_a_transformers_step_reads_nothing_back(paper):
    method, batch = make(paper, "best", **VIT, frozen_stages=0)
    sum(method.to("meta").losses(Batch(*(t.to("meta") for t in batch))).values()).backward()
    assert all(p.grad.is_meta for p in method.parameters() if p.requires_grad)


@pytest.mark.parametrize("labels", [[0, 1, 1, 2], [0, 0, 1, 1], [0, 1, 2]])
def test_the_discriminant_fits_its_photos_in_one_step(labels):
    # In the second case a class has no photo, and in the third none has any spread.
    method, batch = make("baseline", "best", **VIT)
    images = batch.images[: len(labels)] * torch.rand(len(labels), 3, 1, 1)
    before = deepcopy(method.backbone.state_dict())
    trainer.Step(method, Acceleration(CPU))(Batch(images, torch.tensor(labels)))
    method.eval().settle(iter([]))
    logits = method(images).logits
    assert logits.isfinite().all() and logits.argmax(dim=1).tolist() == labels
    torch.testing.assert_close(method.backbone.state_dict(), before, rtol=0, atol=0)


def test_a_transformer_is_exported_and_explained(birds):
    run = fgnb.train("p2p-net", birds, "run", "best", **VIT, **narrow("p2p-net"))
    model, photo = fgnb.load(run, "cpu", "float32"), "photo.png"
    Image.open(birds / "007" / "000.jpg").save(photo)
    _, scores = run_onnx(model.export("model.onnx"), [photo])
    assert scores.max() == pytest.approx(model.predict(photo)["confidence"][0], abs=1e-5)
    heat = class_maps(model.predictor, model.predictor.images([photo]), ["007"])
    assert heat.shape == (1, 3, 3) and heat.isfinite().all()


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext"])
def test_a_run_that_was_saved_without_raw_maps_keeps_them(backbone, birds):
    settings = TINY | {"backbone": backbone, "image_size": 160, "raw_maps": True}
    file = fgnb.train("baseline", birds, "run", **settings).folder / "run.json"
    record = json.loads(file.read_text())
    for key in ("raw_maps", "frozen_stages", "zero_heads", "averaging"):
        del record["recipe"][key]
    file.write_text(json.dumps(record))
    model = fgnb.load("run", "cpu", "float32")
    with model.run.tensors("model") as (saved, _):
        net = timm.create_model(backbone, features_only=True, out_indices=(-1,)).eval()
        net.load_state_dict({key: saved[f"backbone.net.{key}"] for key in net.state_dict()})
    photo = birds / "007" / "000.jpg"
    pixels = (model.predictor.images([photo]) - saved["backbone.mean"]) / saved["backbone.std"]
    logits = net(pixels)[0].mean(dim=(2, 3)) @ saved["heads.image.weight"].T
    expected = (logits + saved["heads.image.bias"]).softmax(dim=1).max().item()
    assert model.predict(photo)["confidence"][0] == pytest.approx(expected, abs=1e-5)
    assert fgnb.train("baseline", birds, "run", **settings).record == model.run.record
    with pytest.raises(fgnb.UserError, match="holds a run with raw_maps=True"):
        fgnb.train("baseline", birds, "run", **settings | {"raw_maps": False})


def test_the_model_is_the_mean_of_the_last_steps(birds, monkeypatch):
    seen, real = [], trainer.Step.__call__

    def watched(step, *arguments):
        terms = real(step, *arguments)
        seen.append(step.method.heads["image"].weight.detach().clone().numpy())
        return terms

    monkeypatch.setattr(trainer.Step, "__call__", watched)
    settings = TINY | {"epochs": 2, "batch_size": 6, "averaging": 0.75, "lr": 0.01}
    with fgnb.train("baseline", birds, "run", **settings).tensors("model") as (saved, _):
        assert len(seen) == 8 and np.abs(seen[-1] - np.mean(seen[2:], axis=0)).max() > 1e-3
        np.testing.assert_allclose(saved["heads.image.weight"], np.mean(seen[2:], 0), atol=1e-6)


@pytest.mark.parametrize("side", [34, 45, 71])
def test_swin_takes_a_side_that_is_no_multiple_of_its_patch(side):
    with torch.device("meta"):
        backbone = Backbone("swin_tiny_patch4_window7_224", pretrained=False)
        cells = -(-round(side / 4) // 8)
        assert backbone(torch.zeros(2, 3, side, side)).shape == (2, 768, cells, cells)
