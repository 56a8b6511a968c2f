"""Two processes on the CPU, started by torchrun on loopback."""

import os
import socket
from pathlib import Path

import pytest
import torch
from conftest import CLASSIFIERS, SMALL, SMALL_FLAGS, TINY, program, write_voc

import fgnb
from fgnb.engine.runs import Run
from fgnb.papers.catalogue import METHODS


def torchrun(*arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return program("torchrun", *launch, *arguments, env=loopback, timeout=600, **options)


@pytest.fixture(scope="module")
def folder(birds, tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    worker = Path(__file__).with_name("parallel_worker.py")
    result = torchrun(worker, birds, write_voc(folder / "voc"), cwd=folder)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Resuming after epoch 1") == len(METHODS)
    return folder


def rank_results(folder, paper, key):
    return [torch.load(folder / f"{paper}-{rank}.pt")[key] for rank in (0, 1)]


@pytest.mark.parametrize(
    ("paper", "key"), [*((paper, "steps") for paper in CLASSIFIERS), ("baseline", "discriminant")]
)
def test_sharded_steps_match_a_single_process(folder, paper, key):
    (first, single), (second, _) = rank_results(folder, paper, key)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, single, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("paper", METHODS)
def test_every_process_ends_with_the_saved_model_resumed_or_not(folder, paper):
    model = fgnb.load(folder / "resumed" / paper, "cpu")
    with model.run.tensors("model") as (saved, _):
        for metrics, weights in sum(rank_results(folder, paper, "runs"), []):
            torch.testing.assert_close(weights, saved, rtol=0, atol=0)
            assert metrics == model.run.metrics
    data, predictions = model.run.record.data, model.run.table("predictions")
    assert predictions["path"].is_unique and len(predictions) == data.splits[data.scored_on]


def test_only_rank_0_prints_and_one_process_can_reopen_the_run(birds):
    result = torchrun("-m", "fgnb", "train", "baseline", birds, "--out", "run", *SMALL_FLAGS)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Scores on") == result.stderr.count("2 processes") == 1
    assert "Warning" not in result.stderr
    assert fgnb.train("baseline", birds, "run", **SMALL).metrics == Run.open("run").metrics


def test_a_batch_too_small_to_share_is_refused(birds, monkeypatch):
    variables = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "4"}
    for name, value in (variables | {"TORCHELASTIC_RUN_ID": "none"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(fgnb.UserError, match="3 photos cannot be shared among 4"):
        fgnb.train("baseline", birds, "run", **TINY, batch_size=3, device="cpu")


def test_other_commands_refuse_to_run_several_times(command, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Only `fgnb train`" in command("replicate")[1]
