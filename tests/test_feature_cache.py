"""The feature cache changes no result, and is shared by the runs that may share it."""

from pathlib import Path

import pytest
import torch
from conftest import SMALL, narrow

import fgnb
from fgnb.engine import feature_cache
from fgnb.ideas.backbones import Backbone
from fgnb.papers.baseline import Baseline

FROZEN = SMALL | {"frozen_stride": 32, "view_share": 1, "zoom": 0, "epochs": 2, "device": "cpu"}


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Lists the files of a cache that is the test's own."""
    store, folder = feature_cache.FeatureStore, tmp_path / "features"
    monkeypatch.setattr("fgnb.engine.plan.FeatureStore", lambda gib: store(gib, folder))
    return lambda: sorted(folder.glob("*.safetensors"))


def weights(run):
    return fgnb.load(run, "cpu").module.weights()


@pytest.mark.parametrize(
    ("paper", "settings"),
    [
        ("rarl", {"precision": "float32"}),
        ("repmet", {"precision": "bfloat16"}),
        ("baseline", {"frozen_stride": 16, "flip": "both"}),
    ],
)
def test_weights_are_the_same_with_it_cold_warm_damaged_or_off(paper, settings, birds, entries):
    def train(folder, **more):
        return fgnb.train(paper, birds, folder, "quick", **FROZEN | narrow(paper) | settings | more)

    off = train("off", feature_cache_gib=0)
    assert not entries()
    cold, kept = train("cold"), entries()
    assert len(kept) >= 24
    kept[0].write_bytes(kept[0].read_bytes()[:-9])
    kept[1].write_bytes(b"")
    warm = train("warm")
    assert entries() == kept
    for run in (cold, warm):
        torch.testing.assert_close(weights(run), weights(off), rtol=0, atol=0)
        assert run.table("predictions").equals(off.table("predictions"))


def test_another_seed_and_method_compute_nothing_anew(birds, monkeypatch):
    settings = FROZEN | {"backbone": "resnet18.tv_in1k", "pretrained": True, "flip": "none"}
    fgnb.train("baseline", birds, "first", "quick", **settings)
    maps, seen = Backbone.maps, []
    monkeypatch.setattr(Backbone, "maps", lambda self, x: seen.append(x) or maps(self, x))
    run = fgnb.train("rarl", birds, "second", "quick", **settings | narrow("rarl"), seed=1)
    assert not [images for images in seen if images.flatten(2).std(dim=2).max() > 0]  # only blanks
    assert fgnb.evaluate(run, birds, "cpu")["top1"] == run.metrics["top1"]


class Subclass(Baseline):
    pass


@pytest.mark.parametrize(
    ("method", "change"),
    [
        (Baseline, {"rotation": 10}),
        (Baseline, {"transform": lambda photo: photo}),
        (Baseline, {"frozen_stride": 0}),
        (Subclass, {}),
    ],
)
def test_nothing_is_kept_that_might_not_come_again(method, change, birds, entries):
    fgnb.train(method, birds, "run", "quick", **FROZEN | {"epochs": 1} | change)
    assert Path("run/model.safetensors").exists() and not entries()


def test_the_budget_holds(birds, entries):
    fgnb.train("baseline", birds, "run", "quick", **FROZEN, feature_cache_gib=10_000 / 2**30)
    assert 5_000 < sum(file.stat().st_size for file in entries()) <= 10_000
