"""Each paper's ablation notebook, and runs that are spread over devices."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, SMALL, SMALL_FLAGS, contents, narrow, program
from PIL import Image

from fgnb.ablation.study import devices_for, fit_all
from fgnb.engine.fitting import fit
from fgnb.engine.runs import Run
from fgnb.planning import plan_run


def row_of(result, name):
    return next(row for row in result["rows"] if row["variant"] == name)


@pytest.mark.parametrize(
    ("paper", "published"), [("p2p-net", 90.2), ("ws-dan", 89.4), ("rarl", 92.0), ("repmet", 89.0)]
)
def test_a_notebook_reports_the_scores_of_its_runs(paper, published, birds, voc):
    data = voc if paper == "rarl" else birds
    parameters = {"data": data, "out": "study", "seeds": 2, "variant_seeds": 1}
    if paper == "repmet":
        parameters |= {"data": "toy", "few_shot": "repmet", "episodes": 4, "shots": 5}
    flags = [w for pair in (parameters | SMALL | narrow(paper)).items() for w in ("-p", *pair)]
    notebook = ROOT / "nbs" / "experiments" / f"ablate_{paper.replace('-', '_')}.ipynb"
    done = program("papermill", notebook, "out.ipynb", *flags)
    assert done.returncode == 0, done.stderr
    result = json.loads(Path("study/ablation.json").read_text())
    for row in result["rows"]:
        runs = [Run.open(Path("study", folder)) for folder in row["runs"]]
        one_pass = paper == "ws-dan" and row["variant"] not in ("Baseline", "Whole")
        scores = [run.metrics["top1_one_pass" if one_pass else run.measure] for run in runs]
        assert row["score"] == pytest.approx(np.mean(scores)) or row["variant"] == "Both scales"
        assert [run.record.seed for run in runs] == list(range(row["seeds"]))
    full, baseline = (row_of(result, name) for name in ("Whole", "Baseline"))
    assert full["seeds"] == baseline["seeds"] == 2 and full["over"] == "seeds"
    assert result["claims"][0]["lead"] == pytest.approx(full["score"] - baseline["score"])
    page = Path("study/ablation.html").read_text()
    assert "<td>Full model</td>" in page
    assert f"<td>{published}</td>" in page and "not the paper&#x27;s data" in page
    if paper == "rarl":
        both = row_of(result, "Both scales")
        assert both["metrics"]["map"] == pytest.approx(both["score"])
    if paper == "repmet":
        ours, *others = (row for row in result["few_shot"]["rows"] if not row["fine_tuned"])
        leads = [ours["top1"] - row["top1"] for row in others if row["classes"] == "unseen"]
        assert [claim["lead"] for claim in result["few_shot_claims"]] == pytest.approx(leads)
        assert "<td>Trained representatives</td>" in page


def test_the_command_skips_finished_runs_and_shares_equal_ones(birds):
    earlier = fit(plan_run("nts-net", birds, "study/whole/seed-0", "quick", SMALL))
    before = contents(earlier.folder)
    done = program(
        "fgnb", "ablate", "nts-net", "--data", birds, "--out=study", "--seeds=1", *SMALL_FLAGS
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(Path("study/ablation.json").read_text())
    assert row_of(result, "Ranking: pairwise")["runs"] == ["whole/seed-0"]
    assert len(list(Path("study").glob("*/seed-0"))) == 8 and contents(earlier.folder) == before
    assert row_of(result, "K = 2")["published"] == 87.3
    assert "leave out the spread over seeds" in done.stdout and "The Teacher helps" in done.stdout


def test_repmets_study_goes_on_without_episodes_where_the_classes_are_too_few(birds):
    flags = [f"--set={key}={value}" for key, value in (SMALL | narrow("repmet")).items()]
    done = program("fgnb", "ablate", "repmet", "--data", birds, "--out=study", "--seeds=1", *flags)
    assert done.returncode == 0 and "no few-shot table" in done.stderr, done.stderr
    assert "few_shot" not in json.loads(Path("study/ablation.json").read_text())


def test_the_front_page_picture():
    notebook = ROOT / "nbs" / "experiments" / "side_by_side.ipynb"
    parameters = json.dumps({"settings": SMALL | {"batch_size": 64}, "out": "runs"})
    done = program("papermill", notebook, "out.ipynb", "-y", parameters)
    assert done.returncode == 0, done.stderr
    assert len([Run.open(folder).headline for folder in Path("runs").iterdir()]) == 5
    fifths = np.array_split(np.asarray(Image.open("five.png").convert("L")), 5, axis=1)
    assert all((fifth < 250).mean() > 0.3 for fifth in fifths)  # each panel holds the picture


def test_every_gpu_is_used_unless_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert devices_for("auto") == ["cuda:0", "cuda:1", "cuda:2"]
    assert devices_for("cuda:1") == ["cuda:1"] and devices_for("cpu") == ["cpu"]


def test_runs_that_are_spread_are_the_runs_that_one_process_makes(birds):
    plans = [plan_run("baseline", birds, str(n), "quick", SMALL | {"seed": n}) for n in range(3)]
    runs = fit_all(plans, ["cpu", "cpu"])
    assert [run.record.seed for run in runs] == [0, 1, 2]
    alone = fit(
        replace(plans[2], folder=Path("alone"), runtime=plans[2].runtime.changed({"device": "cpu"}))
    )
    assert runs[2].history["loss"][0] == pytest.approx(alone.history["loss"][0], rel=1e-2)
