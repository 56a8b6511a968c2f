"""Kills, Ctrl-C, a full disk, a rival process and a small card lose nothing."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest
import torch
from conftest import CPU, TINY, contents, make, narrow

import fgnb
from fgnb import UserError
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.method import Batch
from fgnb.engine.trainer import Step
from fgnb.papers.baseline import Baseline
from fgnb.papers.catalogue import METHODS

SMALL = TINY | {"backbone": "lcnet_035", "image_size": 64, "epochs": 2, "device": "cpu"}


class Killed(BaseException):
    """Nothing handles this, as nothing handles a kill."""


def assert_same(run, unbroken):
    ours, theirs = contents(run.folder), contents(unbroken.folder)
    assert ours.keys() == theirs.keys() and run.metrics == unbroken.metrics
    assert all(ours[name] == theirs[name] for name in ours.keys() - {"run.json", "history.csv"})


@pytest.mark.parametrize("paper", METHODS)
def test_a_run_that_is_killed_after_every_write_ends_as_an_unbroken_one(paper, birds, voc):
    data = voc if METHODS[paper].multilabel == "prefers" else birds
    settings, real = SMALL | narrow(paper) | {"accumulate": 2, "averaging": 0.8}, Path.replace
    unbroken, written = fgnb.train(paper, data, "unbroken", **settings), set()

    def dying(partial, target):
        real(partial, target)
        news = target.name, target.read_bytes()
        if news not in written and (paper == "baseline" or target.suffix == ".safetensors"):
            written.add(news)
            raise Killed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", dying)
        for deaths in count():
            try:
                run = fgnb.train(paper, data, "broken", **settings)
                break
            except Killed:
                assert deaths < 12
    assert deaths >= 3
    assert_same(run, unbroken)


def test_real_signals_and_a_rival_process(birds):
    settings = SMALL | {"epochs": 12}
    unbroken = fgnb.train("baseline", birds, "unbroken", **settings)
    words = [Path(sys.executable).with_name("fgnb"), "train", "baseline", birds, "--out", "run"]
    words += [f"--set={key}={value}" for key, value in settings.items()]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    for stop in (signal.SIGKILL, signal.SIGINT):
        Path("run/history.csv").unlink(missing_ok=True)
        with subprocess.Popen(
            words,
            stderr=subprocess.PIPE,
            text=True,
            env=environment,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            while not Path("run/history.csv").exists() and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(UserError, match="Another process"):
                fgnb.train("baseline", birds, "run", **settings)
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
            said = process.communicate()[1]
        assert process.returncode and "Traceback" not in said
    assert "The same command resumes" in said
    assert_same(fgnb.train("baseline", birds, "run", **settings), unbroken)


def test_a_full_disk_keeps_the_last_state(birds, monkeypatch):
    unbroken, real = fgnb.train("baseline", birds, "unbroken", **SMALL), Path.replace
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def filling(partial, target):
        real(partial, target)
        if target.name == "state.safetensors":
            resource.setrlimit(resource.RLIMIT_FSIZE, (target.stat().st_size // 2, limits[1]))

    try:
        with monkeypatch.context() as patch, pytest.raises(UserError, match="write .*state.safe"):
            patch.setattr(Path, "replace", filling)
            fgnb.train("baseline", birds, "run", **SMALL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(Path("run/history.csv").read_text().splitlines()) == 2
    changed = shutil.copytree(birds, Path("changed"))
    (changed / "007" / "000.jpg").unlink()
    for data, changes, cause in [(changed, {}, "other photos"), (birds, {"lr": 0.1}, "with lr=")]:
        with pytest.raises(UserError, match=cause):
            fgnb.train("baseline", data, "run", **SMALL | changes)
    assert_same(fgnb.train("baseline", birds, "run", **SMALL), unbroken)


def test_running_out_of_memory_names_a_setting_that_then_works(birds, monkeypatch):
    real = Baseline.losses

    def on_a_small_card(method, batch):
        if len(batch.images) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return real(method, batch)

    monkeypatch.setattr(Baseline, "losses", on_a_small_card)
    with pytest.raises(UserError, match="out of memory. Set accumulate=2"):
        fgnb.train("baseline", birds, "run", **SMALL)
    assert fgnb.train("baseline", birds, "run", **SMALL, accumulate=2).metrics


@pytest.mark.parametrize("size", [3, 7, 12])
@pytest.mark.parametrize("paper", ["baseline", "nts-net"])
def test_accumulating_gives_the_whole_batchs_update(paper, size):
    torch.manual_seed(size)
    batch, results = Batch(torch.rand(size, 3, 48, 48), torch.arange(size) % 3), []
    for pieces in (1, 3):
        method, _ = make(paper, "paper", accumulate=pieces, lr=0.1)
        losses = Step(method.eval(), Acceleration(CPU))(batch)  # with fixed batch statistics
        results.append((losses, method.weights()))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
