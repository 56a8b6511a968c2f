"""The manual says what the records and the code say."""

import json
import re
import shutil

import numpy as np
import pytest
from conftest import ROOT

from fgnb.ablation.report import claim_table
from fgnb.book.pages import refresh
from fgnb.book.results import LINES, targets, verdict
from fgnb.data.sources import FOLDERS
from fgnb.engine.recipe import Runtime, format_value
from fgnb.engine.runs import Run
from fgnb.papers.catalogue import METHODS
from fgnb.report.markup import blocks

GUIDE = ROOT / "nbs" / "guide"
QUOTED = {
    "region1_on_object",
    "other_photo_on_object",
    "slot1_holds_head",
    "top1_one_pass",
    "localisation_error",
    "glimpse_on_object",
    "other_photo_glimpse_on_object",
}


def text(file):
    return file.read_text(encoding="utf-8")


def test_the_made_parts_of_the_manual_are_current():
    assert refresh(ROOT, write=False) == [], "run `make pages`"


def test_a_changed_record_makes_its_pages_stale(tmp_path):
    for folder in ("results", "nbs/guide"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("runs"))
    shutil.copy(ROOT / "README.md", tmp_path)
    file = tmp_path / "results" / "cub40-best" / "baseline" / "run.json"
    record = json.loads(text(file))
    record["metrics"]["top1"] = 12.34
    file.write_text(json.dumps(record))
    assert {page.name for page in refresh()} == {"README.md", "results.md", "accuracy.png"}
    assert "| 12.3 |" in text(tmp_path / "README.md") and not refresh()


def test_quoted_measures_match_the_records():
    for run in map(Run.open, (ROOT / "results").glob("*-quick/*")):
        for key in run.metrics.keys() & QUOTED:
            assert f"{run.metrics[key]:.1f}" in text(GUIDE / "results.md")


@pytest.mark.parametrize("paper", ["nts-net", "p2p-net", "ws-dan", "rarl", "repmet"])
def test_a_recorded_study_follows_from_its_runs_and_is_in_its_chapter(paper):
    folder = ROOT / "results" / "ablations" / paper
    study = json.loads(text(folder / "ablation.json"))
    for row in study["rows"]:
        runs = [Run.open(folder / name) for name in row["runs"]]
        assert all(len(run.history) == run.record.recipe["epochs"] for run in runs)
        assert len(runs) == 3 or row["variant"] not in ("Whole", "Baseline")
        keys = runs[0].metrics.keys() & {"top1", "top1_one_pass", "map"}
        means = [np.mean([run.metrics[key] for run in runs]) for key in keys]
        assert "metrics" in row or pytest.approx(row["score"]) in means
    cells = json.loads(text(ROOT / "nbs" / "papers" / f"{paper.replace('-', '_')}.ipynb"))["cells"]
    assert blocks(claim_table(study["claims"])) in "".join(
        cells[-1]["outputs"][0]["data"]["text/html"]
    )


def test_only_a_papers_own_setup_fills_a_benchmarks_row():
    def record(paper, benchmark, **changes):
        recipe = METHODS[paper].recipe_for("paper", benchmark).changed(changes).model_dump()
        data = {"name": benchmark.lower(), "benchmark": benchmark, "held_out": []}
        return {"paper": paper, "recipe": recipe, "data": data}

    detector = record("repmet-detector", "ImageNet-LOC", novel="imagenet-loc")
    detector["data"] |= {"benchmark": None, "held_out": ["n1"]}
    rows = [{"shots": 5, "pooled_ap": score} for score in (60, 50)]
    records = [
        record("ws-dan", "Dogs", seed=4, accumulate=2) | {"metrics": {"top1": 91}},
        record("ws-dan", "Dogs", lr=0.1) | {"metrics": {"top1": 1}},
        record("ws-dan", "Cars") | {"metrics": {}},  # unfinished
        record("rarl", "VOC 2007") | {"metrics": {"map": 2}},  # one scale
        record("rarl", "COCO 2014") | {"rows": [{}, {"metrics": {"top3_class_f1": 65}}]},
        {"run": detector, "protocol": {"ways": 5}, "rows": rows},
    ]
    filled = {each.figure.score: found for each in targets() if (found := each.measured(records))}
    assert filled == {92.2: [91], 66.2: [65], 68.8: [60]}
    assert {each.data for each in targets()} <= set(FOLDERS)


@pytest.mark.parametrize("paper", [name for name in METHODS if name != "baseline"])
def test_the_recorded_run_has_todays_recipe(paper):
    folder = LINES[paper][0] if paper in LINES else "cub40-base-quick"
    recipe = Run.open(ROOT / "results" / folder / paper).record.recipe | {"novel": "none"}
    assert METHODS[paper].default_settings().changed(recipe) == METHODS[paper].recipes["quick"]


def test_a_verdict_needs_the_papers_recipe_its_data_and_its_figure():
    def judged(score, baseline_high, recipe="paper", benchmark="Flowers-102"):
        run, baseline = (Run.open(ROOT / "results" / "flowers-quick" / "repmet") for _ in range(2))
        run.record.recipe = METHODS["repmet"].recipes[recipe].model_dump()
        run.record.data.benchmark = benchmark
        run.metrics["top1"], baseline.metrics["top1_high"] = score, baseline_high
        return verdict(run, baseline, METHODS["repmet"].published[0])  # 89.0, less 1.5

    assert judged(87.6, 90) == "replicated"
    assert judged(87.4, 90) == judged(95, 96, benchmark=None) == "not"
    assert judged(87.4, 87) == judged(95, 96, "quick") == "partly"


def test_the_recorded_best_has_todays_recipe_and_the_gains_that_are_quoted():
    best, as_long = map(Run.open, sorted((ROOT / "results" / "cub40-best").iterdir()))
    quick = map(Run.open, (ROOT / "results" / "cub40-quick").iterdir())
    others = [as_long, max(quick, key=lambda run: run.metrics["top1"])]
    baseline = METHODS["baseline"]
    assert baseline.default_settings().changed(best.record.recipe) == baseline.recipes["best"]
    for other in others:
        share = 1 - (100 - best.metrics["top1"]) / (100 - other.metrics["top1"])
        assert f"makes {share:.0%} fewer errors" in text(GUIDE / "results.md")


@pytest.mark.parametrize("file", sorted((ROOT / "results" / "speed").glob("*.json")))
def test_speeds_match_the_records(file):
    result, page = json.loads(text(file)), text(GUIDE / "speed.md")
    rate = "| {task} | {tuned:.1f} | {plain:.1f} | {over_plain:.2f} |"
    rows = [rate.format(**row) for row in result.get("rows", [])]
    rows += ["| {what} | {seconds:.2f} |".format(**row) for row in result.get("waits", [])]
    assert rows and all(cells in page for cells in rows)


def test_every_setting_is_documented_with_its_values():
    page = text(GUIDE / "recipes.md")
    sections = dict(part.split("\n", 1) for part in page.split("\n## ")[1:])
    for method in METHODS.values():
        own = sections.get(method.title, "")
        recipes = [method.recipes[name].model_dump() for name in ("paper", "fast", "quick")]
        for key in recipes[0].keys() - {"raw_maps"}:  # which only opens stored runs
            row = f"| `{key}` | {' | '.join(format_value(recipe[key]) for recipe in recipes)} |"
            assert row in (own if f"\n| `{key}` |" in own else sections["Every method"])
    assert all(f"| `{key}` |" in page for key in Runtime.model_fields)


def test_links_to_sections_lead_to_headings():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *GUIDE.glob("*.md")]:
        for target, section in re.findall(r"\]\(([\w./-]+\.md)?#([\w-]+)\)", text(page)):
            headings = re.findall(r"^#+ (.+)", text(page.parent / (target or page.name)), re.M)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert section in anchors, (page, target, section)


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *GUIDE.glob("*.md"), *(ROOT / "nbs").rglob("[!.]*.ipynb")]
    for page in (page for page in pages if ".ipynb_checkpoints" not in page.parts):
        for target in re.findall(r"\w\]\(([\w./-]+\.(?:md|ipynb))", text(page)):
            assert (page.parent / target).exists(), (page, target)
