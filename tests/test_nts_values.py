"""Values computed with NTS-Net's released functions, and checks against other implementations.

The released code writes boxes as (y0, x0, y1, x1) in an image padded by 224 pixels.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
import torchvision

from fgnb.engine.method import Batch
from fgnb.ideas.anchors import make_anchors, nms, overlaps
from fgnb.ideas.crops import crop_boxes
from fgnb.ideas.navigator import Navigator
from fgnb.ideas.ranking import listwise_loss, pointwise_loss, ranking_loss
from fgnb.papers.nts_net import PAPER, NTSNet

YXYX = [1, 0, 3, 2]


@pytest.fixture(scope="module")
def navigator():
    return Navigator(2048, side=448)


def test_anchors(navigator):
    first = make_anchors()[0, YXYX].tolist()
    assert first == pytest.approx([-21.0247, -8.6955, 53.0247, 40.6955], abs=1e-4)
    released = (navigator.anchors[:, YXYX] + 224).long()
    assert released[[0, 1, 196, 1176, 1470, 1613]].tolist() == [
        [202, 215, 277, 264],
        [202, 247, 277, 296],
        [209, 209, 270, 270],
        [181, 206, 330, 305],
        [170, 209, 405, 366],
        [547, 485, 796, 858],
    ]
    assert (len(released), released.sum()) == (1614, 2_907_524)


def test_nms_on_the_anchors(navigator):
    k = torch.arange(1614.0)
    assert nms(torch.stack([k, 37 * k % 1619]), navigator.overlapping, 6).tolist() == [
        [1613, 1611, 1608, 1606, 1605, 1603],
        [175, 350, 525, 700, 875, 1050],
    ]


def test_nms_discards_at_exactly_the_threshold(navigator):
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 5, 5], [0, 7, 10, 17], [20, 20, 30, 30]])
    scores = torch.tensor([[4.0, 3, 2, 1]])
    assert nms(scores, overlaps(boxes[:, YXYX]), 3).tolist() == [[0, 2, 3]]
    iou = torchvision.ops.box_iou(navigator.anchors.double(), navigator.anchors.double())
    assert (iou == 0.25).triu().sum() == 728
    assert torch.equal(navigator.overlapping, iou >= 0.25)


@pytest.mark.parametrize("seed", range(5))
def test_nms_agrees_with_torchvision_away_from_the_threshold(seed):
    torch.manual_seed(seed)
    corners = torch.rand(200, 2) * 100
    boxes = torch.cat([corners, corners + 5 + torch.rand(200, 2) * 40], dim=1)
    scores = torch.randn(3, 200)
    expected = [torchvision.ops.nms(boxes, row, 0.25)[:8].tolist() for row in scores]
    assert nms(scores, overlaps(boxes), 8).tolist() == expected


def test_ranking():
    scores = torch.tensor([[2, 1, 0.5, -1], [0, 0.3, -0.2, 0.1]], requires_grad=True)
    teacher_loss = torch.tensor([[0.1, 0.7, 0.4, 2], [1.5, 0.2, 0.9, 0.9]])
    loss = ranking_loss(scores, (-teacher_loss).exp())
    loss.backward()
    assert loss.item() == pytest.approx(2.8)
    assert scores.grad.tolist() == [[0, 0.5, -0.5, 0], [1.5, -1.5, 0, 0]]
    assert ranking_loss(torch.zeros(1, 6), torch.arange(6.0)[None] / 6) == 15


@pytest.mark.parametrize("loss", [pointwise_loss, ranking_loss, listwise_loss])
def test_ranking_losses_prefer_the_right_order_and_leave_the_teacher_alone(loss):
    confidence = torch.tensor([[0.9, 0.5, 0.3, 0.1]], requires_grad=True)
    orders = list(itertools.permutations([2.0, 0.5, -0.5, -2.0]))
    values = torch.stack([loss(torch.tensor([order]), confidence) for order in orders])
    assert values.argmin() == 0 and not values.requires_grad
    assert loss(torch.zeros(1, 4), torch.zeros(1, 4)).isfinite()


def test_crop():
    box = torch.tensor([[[1.0, 2, 4, 5]]])[..., YXYX] - 2
    crop = crop_boxes(torch.arange(1.0, 17).view(1, 1, 4, 4), box, 5)[0, 0, 0]
    assert crop[[0, 1, 4]].tolist() == [[0] * 5, [0.5, 0.75, 1, 1.25, 1.5], [5, 5.5, 6, 6.5, 7]]


@pytest.mark.parametrize("seed", range(5))
def test_crops_equal_padding_slicing_and_resizing(seed):
    torch.manual_seed(seed)
    images = torch.rand(2, 3, 30, 41)
    corners = torch.randint(-10, 30, (2, 3, 2))
    boxes = torch.cat([corners, corners + torch.randint(1, 20, (2, 3, 2))], dim=2)
    crops = crop_boxes(images, boxes.float(), 9)
    for b, m in itertools.product(range(2), range(3)):
        x0, y0, x1, y1 = (boxes[b, m] + 20).tolist()
        cut = F.pad(images[[b]], [20] * 4)[..., y0:y1, x0:x1]
        expected = F.interpolate(cut, 9, mode="bilinear", align_corners=True)[0]
        torch.testing.assert_close(crops[b, m], expected)


def test_parameter_counts(navigator):
    model = NTSNet(PAPER.changed({"pretrained": False}), 200)
    counts = [sum(p.numel() for p in module.parameters()) for module in (navigator, model)]
    assert counts == [2_657_301, 29_033_133]


def test_each_score_belongs_to_the_anchor_over_its_cell():
    navigator = Navigator(1, side=448)
    for layer in [*navigator.down, *navigator.score]:
        torch.nn.init.zeros_(layer.bias)
        torch.nn.init.zeros_(layer.weight)
    navigator.down[0].weight.data[0, 0, 1, 1] = 1
    navigator.score[0].weight.data[1, 0] = 1  # the smallest square anchor
    features = torch.zeros(1, 1, 14, 14)
    features[0, 0, 2, 9] = 1  # centred at x = 304, y = 80
    assert navigator(features, keep=1).boxes.tolist() == [[[273, 49, 334, 110]]]


def test_the_four_losses_equal_a_loop_over_photos_and_regions():
    torch.manual_seed(0)
    model = NTSNet(PAPER.changed({"backbone": "resnet10t", "pretrained": False}), 5).eval()
    images, labels = torch.rand(2, 3, 448, 448), torch.tensor([3, 1])
    expected = dict.fromkeys(["image", "concat", "part", "rank"], 0.0)
    with torch.no_grad():
        for image, label in zip(model.backbone.normalise(images), labels, strict=True):
            features = model.backbone(image[None])
            boxes, scores = (item[0] for item in model.navigator(features, keep=6))
            parts = []
            for x0, y0, x1, y1 in (boxes + 224).long().tolist():
                cut = F.pad(image, [224] * 4)[None, :, y0:y1, x0:x1]
                crop = F.interpolate(cut, 224, mode="bilinear", align_corners=True)
                parts.append(model.backbone(crop).mean((0, 2, 3)))
            whole = features.mean((0, 2, 3))
            judged = [F.cross_entropy(model.heads["part"](part), label) for part in parts]
            joined = torch.cat([*parts[:4], whole])
            expected["image"] += F.cross_entropy(model.heads["image"](whole), label) / 2
            expected["concat"] += F.cross_entropy(model.heads["concat"](joined), label) / 2
            expected["part"] += sum(judged) / 12
            for i, j in itertools.permutations(range(6), 2):
                if judged[i] < judged[j]:
                    expected["rank"] += (1 - (scores[i] - scores[j])).relu() / 2
        torch.testing.assert_close(model.losses(Batch(images, labels)), expected)
