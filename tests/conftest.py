import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fgnb
from fgnb.data.toy import toy
from fgnb.engine.method import Batch
from fgnb.papers.catalogue import METHODS

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
TINY = {"backbone": "resnet10t", "pretrained": False, "image_size": 48, "epochs": 1}
TINY_FLAGS = [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]


def make(paper, recipe="quick", classes=3, **settings):
    """A small untrained method, and a batch for it."""
    torch.manual_seed(0)
    method = METHODS[paper](METHODS[paper].recipes[recipe].changed(TINY | settings), classes)
    side = method.recipe.view_side
    return method, Batch(torch.rand(4, 3, side, side), torch.tensor([0, 1, 1, classes - 1]))


def program(name, *words, folder=Path(sys.executable).parent, **options):
    """Run an installed program as a user would."""
    command = [folder / name, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def birds(tmp_path_factory):
    """A folder per class with no split: three classes of ten photos, with awkward names."""
    root = tmp_path_factory.mktemp("data") / "my {birds}"
    for name, species in zip(["007", "=NA $x^$", "<i>Grünfink"], toy().classes[::3], strict=True):
        (root / name).mkdir(parents=True)
        for file in sorted((toy().root / "train" / species).glob("*.jpg"))[:10]:
            shutil.copy(file, root / name)
    return root


@pytest.fixture(scope="session")
def trained(birds, tmp_path_factory):
    return fgnb.train("nts-net", birds, tmp_path_factory.mktemp("run"), "quick", **TINY)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FGNB_TEST_DATA", "absent"))
    if not (folder / "cub40").is_dir():
        pytest.skip("FGNB_TEST_DATA does not name a folder with cub40 in it")
    return folder
