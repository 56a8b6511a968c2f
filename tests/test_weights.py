"""Backbones from a file, a folder or the Hub."""

import json
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from conftest import SMALL, contents, make
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

import fgnb
from fgnb.ideas import weights
from fgnb.ideas.backbones import Backbone
from fgnb.ideas.weights import resolve_backbone
from fgnb.papers.catalogue import METHODS
from fgnb.planning import plan_replication
from fgnb.report.tables import setup

PRETRAINED = SMALL | {"pretrained": True}


def saved(name, file, **options):
    net = timm.create_model(name, num_classes=7, **options)
    Path(file).parent.mkdir(exist_ok=True)
    (save_file if file.endswith(".safetensors") else torch.save)(net.state_dict(), file)
    return net.eval()


def test_torchvisions_file_gives_torchvisions_features():
    theirs, images = torchvision.models.resnet18(num_classes=3).eval(), torch.rand(1, 3, 32, 32)
    torch.save(theirs.state_dict(), "resnet18-f37072fd.pth")
    backbone, theirs.fc = Backbone("resnet18-f37072fd.pth").eval(), torch.nn.Identity()
    torch.testing.assert_close(backbone(images).flatten(1), theirs(images))
    assert backbone.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext"])
def test_every_method_starts_from_the_file_and_is_rebuilt_without_it(name):
    first = next(p for p in saved(name, "mine.safetensors").parameters() if p.ndim == 4)
    hashed = pickle.loads(pickle.dumps(resolve_backbone(f"{name}:mine.safetensors")))
    for paper in METHODS:
        settings = {"deformable": False} if paper == "repmet-detector" else {}
        method, _ = make(paper, backbone=hashed, pretrained=True, **settings)
        assert next(p for p in method.backbone.parameters() if p.ndim == 4).equal(first)
        assert method.backbone.is_vit == (name == "test_vit")
        assert method.backbone.needs_norm == (name == "test_convnext")
    reopened, _ = make(paper, backbone=str(hashed), **settings)
    reopened.load_state_dict(method.state_dict())


def test_a_run_knows_its_weights_by_content_and_outlives_them(birds, command, monkeypatch):
    saved("test_resnet", "secret/test_resnet.pt")
    flags = [word for key, value in PRETRAINED.items() for word in ("--set", f"{key}={value}")]
    flags += ["--set", "backbone=secret/test_resnet.pt"]
    assert not command("train", "baseline", birds, "--out", "run", *flags)[1]
    before = contents(Path("run"))
    assert not any(b"secret" in content for content in before.values())
    shutil.move("secret/test_resnet.pt", "test_resnet.bin")
    settings = PRETRAINED | {"backbone": Path("test_resnet.bin")}
    run = fgnb.train("baseline", birds, "run", **settings)
    assert "pretrained on unknown data" in setup(run.record.recipe)
    (plans,) = plan_replication(["nts-net"], birds, "both", None, settings)
    assert [plan.recipe.backbone.source for plan in plans] == ["test_resnet.bin"] * 2
    saved("test_resnet", "test_resnet.bin")
    with pytest.raises(fgnb.UserError, match="holds a run with backbone=test_resnet.sha256_"):
        fgnb.train("baseline", birds, "run", **settings)
    with pytest.raises(fgnb.UserError, match="have changed since"):
        Backbone(plans[0].recipe.backbone)
    with pytest.raises(fgnb.UserError, match="would ignore the weights"):
        fgnb.train("baseline", birds, "other", **settings | {"pretrained": False})
    assert contents(Path("run")) == before

    monkeypatch.delattr(weights, "_fetch")
    assert len(fgnb.load("run").predict(birds / "007")) == 10
    record = json.loads(before["run.json"])
    for source in ("test_resnet.bin", "local-dir:secret", "hf-hub:timm/resnet18.tv_in1k"):
        record["recipe"]["backbone"] = source
        Path("run/run.json").write_text(json.dumps(record))
        with pytest.raises(fgnb.UserError, match="damaged"):
            fgnb.load("run")


def test_a_folder_brings_its_own_pixel_statistics():
    net = timm.create_model("test_resnet", pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3)})
    timm.models.save_for_hf(net, "folder", safe_serialization=True)
    for source in ("local-dir:folder", "folder/model.safetensors"):
        assert Backbone(source).mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
    shutil.copy("folder/model.safetensors", "test_resnet.safetensors")
    assert resolve_backbone("test_resnet.safetensors") != resolve_backbone("local-dir:folder")
    timm.models.save_for_hf(net, "other", model_args={"act_layer": "gelu"}, safe_serialization=True)
    with pytest.raises(fgnb.UserError, match="model_args act_layer"):
        Backbone("local-dir:other")


def test_a_timeout_of_years_still_reaches_the_hub(monkeypatch):
    requests = []
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *x: requests.append(x))
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as hub:  # of an empty folder
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        download = partial(hf_hub_download, endpoint=f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
        with pytest.raises(fgnb.UserError) as error:
            resolve_backbone("hf-hub:owner/name")
        hub.shutdown()
    assert "too large" not in str(error.value) and requests


def test_the_hubs_names(monkeypatch):
    assert resolve_backbone("hf-hub:timm/resnet18.tv_in1k") == "resnet18.tv_in1k"
    net = timm.create_model("test_resnet")
    timm.models.save_for_hf(net, "repository", safe_serialization=True)
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: f"repository/{filename}"
    )
    assert resolve_backbone("hf-hub:owner/name") == resolve_backbone("local-dir:repository")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("mine.pth", "backbone=resnet50:mine.pth"),
        ("test_resnet:absent.pth", "no weights file"),
        ("resnet19:mine.pth", "Unknown backbone"),
        ("test_convnext:mine.pth", "do not fit test_convnext"),
        ("dla46_c:mine.pth", "do not fit dla46_c: they lack"),
        ("test_resnet:half.pth", "do not fit test_resnet: Missing.*layer4"),
        ("test_resnet:more.pth", "do not fit test_resnet: Unexpected.*layer5"),
        ("test_resnet:pickled.pth", "not a pickled model"),
        ("test_vit:patches.pth", "patches have another size"),
        ("vit_base_patch16_224:mine.pth", "differ in their pixel statistics"),
        ("local-dir:absent", "config.json"),
        ("test_resnet.sha256_0123456789abcdef", "only a hash"),
    ],
)
def test_bad_weights_are_refused(source, message):
    net = saved("test_resnet", "mine.pth")
    saved("test_vit", "patches.pth", patch_size=8)
    state = net.state_dict()
    torch.save({key: state[key] for key in state if "layer4" not in key}, "half.pth")
    torch.save(state | {"layer5.weight": torch.ones(1)}, "more.pth")
    torch.save(torch.nn.Linear(1, 1), "pickled.pth")
    with pytest.raises(fgnb.UserError, match=message):
        Backbone(source)
