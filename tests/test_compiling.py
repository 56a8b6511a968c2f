"""`torch.compile` gives the eager step, or steps aside."""

import inspect
from copy import deepcopy

import pytest
import torch
from conftest import CLASSIFIERS, CPU, SMALL, make
from torch._inductor.exc import GPUTooOldForTriton, TritonMissing

from fgnb.engine.acceleration import Acceleration
from fgnb.engine.trainer import Step


@pytest.mark.parametrize(
    ("recipe", "bfloat16", "backend"),
    # AOTAutograd rewrites operations, and in bfloat16 their other rounding can choose another
    # region or order. So it is compared in float32, and bfloat16 on the captured graph itself.
    [("paper", False, "aot_eager"), ("quick", False, "aot_eager"), ("quick", True, "eager")],
)
@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_the_step_compiles_with_no_graph_break(paper, recipe, bfloat16, backend):
    method, batch = make(paper, recipe, dropout=0, **SMALL | {"image_size": 96})
    twin = deepcopy(method)
    torch.compiler.reset()
    whole = torch.compile(method.losses, fullgraph=True, dynamic=False, backend=backend)
    with Acceleration(CPU, bfloat16).autocast():
        compiled, eager = [(torch.manual_seed(0), f(batch))[1] for f in (whole, twin.losses)]
    sum(compiled.values()).backward()
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(method.weights(), twin.weights(), rtol=1e-3, atol=1e-3)
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())


@pytest.fixture
def compile_with(monkeypatch):
    def use(backend):
        real = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **rest: real(f, backend=backend, **rest))

    return use


@pytest.mark.parametrize("fault", ["no compiler", "no Triton", "old card"])
def test_without_a_compiler_training_goes_on_and_says_so(fault, compile_with, capsys):
    class Card:
        name, major, minor = "GTX 1080", 6, 1

    def broken(graph, inputs):
        frame = inspect.currentframe()
        raise {
            "no compiler": RuntimeError("no C++ compiler"),
            "no Triton": TritonMissing(frame),
            "old card": GPUTooOldForTriton(Card(), frame),
        }[fault]

    compile_with(broken)
    method, batch = make("baseline", **SMALL)
    plain, step = (
        Step(deepcopy(method), Acceleration(CPU)),
        Step(method, Acceleration(CPU, compiled=True)),
    )
    assert step(batch).equal(plain(batch)) and not step.acceleration.compiled
    assert "going on uncompiled" in capsys.readouterr().err


def test_one_process_compiles_more_runs_than_dynamos_limit(compile_with):
    graphs = []
    compile_with(lambda graph, inputs: graphs.append(graph) or graph)
    with torch._dynamo.config.patch(recompile_limit=2):
        for classes in (2, 3, 4):
            method, batch = make("baseline", classes=classes, **SMALL)
            step = Step(method, Acceleration(CPU, compiled=True))
            assert step(batch).isfinite().all() and step.acceleration.compiled
    assert len(graphs) == 3
