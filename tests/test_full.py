"""The experiment notebooks at full size, on a GPU, on whichever benchmarks are present.

Runs are kept under `results/runs/full`, so the tests can be stopped and started again.
"""

import subprocess
import sys

import pytest
import torch
from conftest import ROOT

from fgnb.book.results import TOLERANCES, read_records, targets
from fgnb.data.sources import FOLDERS
from fgnb.files import with_hash_suffix
from fgnb.settings import paths

pytestmark = pytest.mark.full
DATA, OUT = paths(ROOT).data, paths(ROOT).results / "runs" / "full"
PRESENT = [target for target in targets() if (DATA / FOLDERS[target.data]).is_dir()]


@pytest.fixture(autouse=True, scope="module")
def a_gpu():
    if not torch.cuda.is_available():
        pytest.exit("The tests at full size need an NVIDIA GPU.", 1)


def run(words, out):
    command = [sys.executable, "-m", "fgnb", *words, "--out", out]
    subprocess.run(command, cwd=ROOT, check=True)
    return list(read_records(out))


def test_a_benchmark_is_present():
    assert PRESENT, f"There is none in {DATA}. Try `fgnb download cub`."


@pytest.mark.parametrize("target", PRESENT, ids=lambda each: f"{each.data}-{each.figure.model}")
def test_a_published_figure_is_reached(target):
    changes = {key: value for key, value in target.figure.changes.items() if key != "shots"}
    records = run(
        target.command, OUT / with_hash_suffix(f"{target.data}-{target.method.name}", changes)
    )
    scores, figure = target.measured(records), target.figure
    assert scores, f"{target.data} is not the whole benchmark"
    assert min(scores) >= figure.score - TOLERANCES[figure.measure]


@pytest.mark.parametrize("paper", ["nts-net", "p2p-net", "ws-dan", "repmet"])  # RARL's is above
def test_an_ablation_reaches_its_published_rows(paper):
    data = next((target.data for target in PRESENT if target.method.name == paper), None)
    if not data:
        pytest.skip("none of its benchmarks is present")
    words = ["ablate", paper, "--data", data, "--recipe", "paper", "--seeds", "1"]
    (study,) = (each for each in run(words, OUT / f"{data}-{paper}-ablation") if "claims" in each)
    rows = [row for row in study["rows"] if row["published"]]
    assert rows and study["published_on"] == study["data"]["benchmark"]
    assert not [row for row in rows if row["score"] < row["published"] - TOLERANCES["top1"]]
