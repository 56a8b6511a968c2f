"""What each of two processes does in `test_parallel.py`. It saves what it ends with."""

import sys
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

import torch
from conftest import CPU, SMALL, make, narrow

import fgnb
from fgnb.engine import fitting
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.distributed import World
from fgnb.engine.method import Batch
from fgnb.engine.trainer import Step
from fgnb.papers.catalogue import METHODS

# Methods that draw random numbers in a step are given settings under which they hardly do.
STEADY = {"ws-dan": {"crop": "none", "drop": "none"}, "rarl": {"sigma": 1e-4, "policy_weight": 0}}


def steps(paper, world, **changes):
    """Losses and weights after two batches of five, taken whole and in shares of three and two."""
    settings = {"dropout": 0, "lr": 1e-4, "optimiser": "sgd", "image_size": 96}
    method, _ = make(paper, **settings | STEADY.get(paper, {}) | changes)
    side, plain = method.recipe.view_side, Acceleration(CPU)
    alone, shared = Step(deepcopy(method), plain), Step(method, replace(plain, world=world))
    batch, mine = Batch(torch.rand(5, 3, side, side), torch.arange(5) % 3), world.shard([*range(5)])
    for _ in range(2):
        expected = alone(batch)
        losses = world.all_reduce(shared(Batch(batch.images[mine], batch.labels[mine])))
    gradual = [i for i, name in enumerate(alone.names) if name not in method.gauges]
    return (losses[gradual], method.weights()), (expected[gradual], alone.method.weights())


def runs(paper, data):
    """The metrics and last weights of an unbroken run, and of one that is stopped and resumed."""
    settings = SMALL | narrow(paper) | {"epochs": 2, "accumulate": 2, "device": "cpu"}
    real, methods, results = fitting.train_epoch, [], []

    def watched(step, photos, labels, epoch, tick):
        methods.append(step.method)
        if len(methods) == 4:
            raise KeyboardInterrupt
        return real(step, photos, labels, epoch, tick)

    fitting.train_epoch = watched
    for folder in ("unbroken", "broken", "broken"):
        with suppress(KeyboardInterrupt):
            run = fgnb.train(paper, data, f"{folder}/{paper}", **settings)
            results.append((run.metrics, methods[-1].weights()))
    fitting.train_epoch = real
    return results


if __name__ == "__main__":
    (birds, voc), world = sys.argv[1:], World.from_environment()
    world.init_process_group(CPU, "a test")
    for paper, method in METHODS.items():
        found = {"runs": runs(paper, voc if method.multilabel == "prefers" else birds)}
        if method.fixed_shapes:
            found["steps"] = steps(paper, world)
        if paper == "baseline":
            found["discriminant"] = steps(paper, world, discriminant=True)
        torch.save(found, f"{paper}-{world.rank}.pt")
