"""NTS-Net's variants. Its notebook checks that the Navigator learns."""

import pytest
import torch
from conftest import CPU, make

from fgnb.engine.acceleration import Acceleration
from fgnb.engine.trainer import Step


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
