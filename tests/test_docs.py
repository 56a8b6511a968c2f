"""The manual says what the records and the code say."""

import json
import re

import pytest
from conftest import ROOT

from fgnb.engine.recipe import Runtime, shown
from fgnb.engine.runs import Run
from fgnb.papers.catalogue import METHODS

GUIDE = ROOT / "nbs" / "guide"


def text(file):
    return file.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [ROOT / "README.md", GUIDE / "results.md"])
def test_scores_match_the_records(page):
    runs = [Run.open(folder) for folder in (ROOT / "results" / "cub40-quick").iterdir()]
    assert runs
    for run in runs:
        record, metrics = run.record, run.metrics
        assert len(run.history) == record.recipe["epochs"]
        assert (
            f"| {METHODS[record.paper].title} | {record.recipe['epochs']} | "
            f"{record.seconds / 60:.1f} min | {metrics['top1']:.1f} | "
            f"{metrics['top1_low']:.1f} to {metrics['top1_high']:.1f} |"
        ) in text(page)
        for key in metrics.keys() & {"region1_on_object", "random_anchor_on_object"}:
            assert f"{metrics[key]:.1f}" in text(page)


def test_the_recorded_run_has_todays_recipe():
    record = Run.open(ROOT / "results" / "cub40-quick" / "nts-net").record
    quick = METHODS["nts-net"].recipes["quick"]
    assert type(quick)().changed(record.recipe) == quick


@pytest.mark.parametrize("name", ["cpu-quick", "cpu-paper"])
def test_speeds_match_the_records(name):
    for row in json.loads(text(ROOT / "results" / "speed" / f"{name}.json"))["rows"]:
        cells = "| {task} | {tuned:.1f} | {plain:.1f} | {over_plain:.2f} |".format(**row)
        assert cells in text(GUIDE / "speed.md")


def test_every_setting_is_documented_with_its_values():
    page = text(GUIDE / "recipes.md")
    for method in METHODS.values():
        recipes = [method.recipes[name].model_dump() for name in ("paper", "fast", "quick")]
        for key in recipes[0]:
            assert f"| `{key}` | {' | '.join(shown(recipe[key]) for recipe in recipes)} |" in page
    assert all(f"| `{key}` |" in page for key in Runtime.model_fields)


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *GUIDE.glob("*.md"), *(ROOT / "nbs").rglob("[!.]*.ipynb")]
    for page in (page for page in pages if ".ipynb_checkpoints" not in page.parts):
        for target in re.findall(r"\w\]\(([\w./-]+\.(?:md|ipynb))", text(page)):
            assert (page.parent / target).exists(), (page, target)
