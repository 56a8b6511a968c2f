"""`make gpu-records`, on the CPU at a tiny size."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import SMALL

from fgnb.book.gpu_records import record_all

TRIAL = [f"{key}={value}" for key, value in SMALL.items()]


def test_it_resumes_and_leaves_only_the_small_files(birds, capsys):
    shutil.copytree(birds, "data/cub40")
    records = Path("results/runs/trial/cub40-fast")
    record_all(0.001, "fast/nts-net", TRIAL)
    assert "The time is up" in capsys.readouterr().out and not records.exists()
    record_all(None, "fast/nts-net", TRIAL)
    assert {file.relative_to(records).as_posix() for file in records.rglob("*.*")} == {
        f"{run}/{name}"
        for run in ("nts-net", "nts-net-baseline")
        for name in ("run.json", "history.csv")
    }
    record = json.loads((records / "nts-net" / "run.json").read_bytes())
    assert record["recipe_name"] == "fast" and record["metrics"]["photos"] == 6
    capsys.readouterr()
    record_all(None, "fast/nts-net", TRIAL)
    assert "Making" not in capsys.readouterr().out


def test_a_job_that_fails_is_named_and_leaves_no_record():
    with pytest.raises(SystemExit, match="failed: speed/gpu-baseline.json"):
        record_all(None, "speed/gpu-baseline", ["unheard_of=1"])
    assert not list(Path().rglob("*.json"))


def test_a_cpu_makes_no_record_of_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="need an NVIDIA GPU"):
        record_all()
