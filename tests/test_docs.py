"""The manual says what the records and the code say."""

import json
import re

import pytest
from conftest import ROOT

from fgnb.engine.recipe import Runtime, shown
from fgnb.engine.runs import Run
from fgnb.papers.catalogue import METHODS
from fgnb.report.few_shot import read_result, table

GUIDE = ROOT / "nbs" / "guide"
QUOTED = {
    "region1_on_object",
    "random_anchor_on_object",
    "slot1_holds_head",
    "top1_one_pass",
    "localisation_error",
    "glimpse_on_object",
    "other_photo_glimpse_on_object",
}


def text(file):
    return file.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [ROOT / "README.md", GUIDE / "results.md"])
def test_scores_match_the_records(page):
    runs = [Run.open(folder) for folder in (ROOT / "results").glob("*-quick/*")]
    if page.name == "README.md":  # has the headline figures only
        runs = [run for run in runs if not run.record.data.held_out]
    assert runs
    for run in runs:
        record, metrics, key = run.record, run.metrics, run.measure
        assert len(run.history) == record.recipe["epochs"]
        assert (
            f"| {record.recipe['backbone'].partition('.')[0]} | {record.recipe['epochs']} | "
            f"{record.seconds / 60:.1f} min | {metrics[key]:.1f} | "
            f"{metrics[f'{key}_low']:.1f} to {metrics[f'{key}_high']:.1f} |"
        ) in text(page)
        for key in metrics.keys() & QUOTED:
            assert f"{metrics[key]:.1f}" in text(GUIDE / "results.md")


@pytest.mark.parametrize("paper", [name for name in METHODS if name != "baseline"])
def test_the_recorded_run_has_todays_recipe(paper):
    quick, folders = METHODS[paper].recipes["quick"], [*(ROOT / "results").glob(f"*-quick/{paper}")]
    recipes = [Run.open(folder).record.recipe | {"novel": "none"} for folder in folders]
    assert {type(quick)().changed(recipe) for recipe in recipes} == {quick}


@pytest.mark.parametrize("file", sorted((ROOT / "results").glob("*/*/few-shot.json")))
def test_few_shot_tables_match_the_records(file):
    result, page = read_result(file), text(GUIDE / "few_shot.md")
    assert result["run"]["recipe"] == Run.open(file.parent).record.recipe
    for key in result["rows"][0].keys() & {"top1", "pooled_ap", "map"}:
        assert all(f"| {' | '.join(row)} |" in page for row in table(result, key).values)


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
        for key in recipes[0]:
            row = f"| `{key}` | {' | '.join(shown(recipe[key]) for recipe in recipes)} |"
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
