"""bfloat16 changes no decision by itself, and torch's own settings stay the user's."""

import itertools
import re

import pytest
import torch
from conftest import CLASSIFIERS, CPU, SMALL, make

import fgnb
from fgnb import UserError
from fgnb.engine import trainer
from fgnb.engine.acceleration import Acceleration, choose_device
from fgnb.engine.prediction import fold_batch_norm
from fgnb.papers.catalogue import METHODS

HALF = Acceleration(CPU, bfloat16=True, tuned=True)


@pytest.mark.parametrize("paper", [name for name in CLASSIFIERS if name != "repmet"])
def test_logits_that_bfloat16_would_tie_stay_apart(paper):
    method, batch = make(paper, **SMALL)
    for layer in method.heads.modules():
        if isinstance(layer, torch.nn.Linear) and layer.out_features == 3:
            layer.weight.detach().zero_()
            layer.bias.detach().copy_(torch.tensor([67.08, 67.2, 0]))
    with torch.no_grad(), HALF.autocast():
        logits = fold_batch_norm(method, HALF)(batch.images).logits
    heads = 4 if paper == "p2p-net" else 1
    assert (logits[:, 1] - logits[:, 0]).tolist() == pytest.approx([0.12 * heads] * 4, abs=1e-3)


@pytest.mark.parametrize("paper", METHODS)
def test_every_last_layer_computes_in_float32(paper):
    method, batch = make(paper, **SMALL)
    last = r"heads\.\w+|.*\.(single\.\d|joint)\.5|.*embed\.\d"
    last += r"|.*\.(policy|correction|score\.\d|cls_logits|bbox_pred)"
    types = {}
    for name, layer in method.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and re.fullmatch(last, name):
            layer.register_forward_hook(
                lambda _, __, out, name=name: types.update({name: out.dtype})
            )
    with torch.no_grad(), HALF.autocast():
        assert method.eval()(batch.images).logits.dtype == torch.float32
    assert set(types.values()) == {torch.float32}, types


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (3, 4), (5, 2), (7, 1), (7, 2)])
def test_convolutions_of_tiny_maps_have_the_right_gradients(kernel, stride):
    torch.manual_seed(0)
    for size, groups in itertools.product([(1, 1), (2, 1), (2, 2), (3, 3), (8, 8)], [1, 32]):
        layer = torch.nn.Conv2d(32, 32, kernel, stride, kernel // 2, groups=groups)
        HALF.move_model(layer)
        maps, gradients = torch.randn(4, 32, *size).contiguous(memory_format=HALF.memory_format), []
        for acceleration in (Acceleration(CPU), HALF):
            with acceleration.autocast():
                output = layer(maps)
            gradients += torch.autograd.grad(output.sum(), layer.weight)
        assert output.dtype == torch.bfloat16
        torch.testing.assert_close(*gradients, rtol=0, atol=0.02 * gradients[0].abs().max().item())


def test_training_leaves_cudnns_settings_to_the_user(birds, monkeypatch):
    cudnn, real, seen = torch.backends.cudnn, trainer.Step.__call__, set()

    def watched(*arguments):
        seen.add((cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision))
        return real(*arguments)

    monkeypatch.setattr(trainer.Step, "__call__", watched)
    monkeypatch.setattr(cudnn, "deterministic", True)
    before, cudnn.conv.fp32_precision = cudnn.conv.fp32_precision, "ieee"
    try:
        fgnb.train("baseline", birds, "run", **SMALL)
    finally:
        cudnn.conv.fp32_precision = before
    assert seen == {(True, False, "ieee")}
    monkeypatch.setattr(cudnn, "deterministic", False)
    with HALF.cudnn_benchmark():
        assert cudnn.benchmark
    assert not cudnn.benchmark


@pytest.mark.parametrize(
    ("capability", "built", "advice"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 sm_120 compute_120", "cu126"),
        ((6, 1), "sm_75 sm_80 sm_90 sm_120 compute_120", "cu126"),
        ((12, 0), "sm_50 sm_60 sm_90", "cu130"),
        ((3, 7), "sm_50 sm_60 sm_90", "No current build"),
        ((6, 1), "sm_50 sm_60 sm_90", None),
        ((8, 9), "sm_75 sm_80 sm_86 sm_90a", None),
        ((12, 0), "sm_90 compute_90", None),
        ((9, 4), "gfx90a gfx942", None),
    ],
)
def test_a_card_that_torch_was_not_built_for_is_not_chosen(
    capability, built, advice, monkeypatch, capsys
):
    card = {"is_available": True, "device_count": 1, "get_arch_list": built.split()}
    card |= {"get_device_capability": capability, "get_device_name": "Some card"}
    for name, answer in card.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert choose_device("auto").type == ("cpu" if advice else "cuda")
    if advice:
        assert advice in capsys.readouterr().err
        with pytest.raises(UserError, match=f"not built for the Some card.*{advice}"):
            choose_device("cuda")
