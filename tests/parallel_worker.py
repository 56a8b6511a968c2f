"""The script that each rank runs in `test_parallel.py`. It saves its results."""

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

# Methods that draw random numbers in a step get settings that make them nearly deterministic.
DETERMINISTIC = {
    "ws-dan": {"crop": "none", "drop": "none"},
    "rarl": {"policy": "gaussian", "sigma": 1e-4, "policy_weight": 0},
}


def steps(paper, world, **changes):
    """Losses and weights after two batches of five: in shards of three and two, and whole."""
    settings = {"dropout": 0, "lr": 1e-4, "optimiser": "sgd", "image_size": 96}
    method, _ = make(paper, **settings | DETERMINISTIC.get(paper, {}) | changes)
    side, plain = method.recipe.view_side, Acceleration(CPU)
    single, sharded = Step(deepcopy(method), plain), Step(method, replace(plain, world=world))
    batch, rows = Batch(torch.rand(5, 3, side, side), torch.arange(5) % 3), world.shard([*range(5)])
    for _ in range(2):
        expected = single(batch)
        losses = world.all_reduce(sharded(Batch(batch.images[rows], batch.labels[rows])))
    loss_terms = [i for i, name in enumerate(single.names) if name not in method.gauges]
    return (losses[loss_terms], method.weights()), (expected[loss_terms], single.method.weights())


def runs(paper, data):
    """The metrics and last weights of an uninterrupted run, and of one that is resumed."""
    settings = SMALL | narrow(paper) | {"epochs": 2, "accumulate": 2, "device": "cpu"}
    train_epoch, methods, results = fitting.train_epoch, [], []

    def interrupting(step, photos, labels, epoch, tick):
        methods.append(step.method)
        if len(methods) == 4:
            raise KeyboardInterrupt
        return train_epoch(step, photos, labels, epoch, tick)

    fitting.train_epoch = interrupting
    for folder in ("uninterrupted", "resumed", "resumed"):
        with suppress(KeyboardInterrupt):
            run = fgnb.train(paper, data, f"{folder}/{paper}", **settings)
            results.append((run.metrics, methods[-1].weights()))
    fitting.train_epoch = train_epoch
    return results


if __name__ == "__main__":
    (birds, voc), world = sys.argv[1:], World.from_environment()
    world.init_process_group(CPU, "a test")
    for paper, method in METHODS.items():
        results = {"runs": runs(paper, voc if method.multilabel == "prefers" else birds)}
        if method.fixed_shapes:
            results["steps"] = steps(paper, world)
        if paper == "baseline":
            results["discriminant"] = steps(paper, world, discriminant=True)
        torch.save(results, f"{paper}-{world.rank}.pt")
