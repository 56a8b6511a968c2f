"""`fgnb compare`, `--seeds`, `--config` and `--version`."""

import csv
import json
import re
import shutil
from html import escape
from pathlib import Path

import mistune
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, SMALL, SMALL_FLAGS, contents
from scipy import stats
from sklearn.metrics import average_precision_score

import fgnb
from fgnb.engine.runs import Enrolment, Run
from fgnb.files import digest

RESULTS = ROOT / "results"
RECORD = Run.open(RESULTS / "cub40-best" / "baseline").record


def saved(folder, rows, seed=0, recipe=(), data=(), digests=None, **changes):
    """A finished run with those predictions, and with no model."""
    changes |= {
        "seed": seed,
        "classes": ["a", "b"],
        "data": RECORD.data.model_copy(update=dict(data)),
    }
    changes["recipe"] = RECORD.recipe | dict(recipe) | {"seed": seed}
    run, table = Run(Path(folder), RECORD.model_copy(update=changes)), pd.DataFrame(rows)
    table["path"] = [f"{number}.jpg" for number in range(len(table))]
    run.record.metrics = run.task.metrics(table)
    run.save_record()
    run.save_table("predictions", table)
    digests = digests or [digest(path.encode()) for path in table["path"]]
    run.save_table("photos", table[["path"]].assign(digest=digests))
    return run


def answers(correct, count=100):
    return {"truth": ["a"] * count, "label": ["a" if i in correct else "b" for i in range(count)]}


def label_sets(noise):
    present = np.random.default_rng(0).random((60, 2)) < 0.5
    scores = present + np.random.default_rng(1).normal(0, noise, present.shape)
    truth = [np.array(["a", "b"])[row].tolist() for row in present]
    return {"truth": truth, "ignored": [[]] * 60, "scores": list(scores)}, present


def boxes(found):
    box = [0.0, 0.0, 5.0, 5.0]
    photo = {"truth": ["a"], "ignored": [], "objects": [["a", box, False]], "size": [10, 10]}
    return [photo | {"detections": [[*box, 0, 0.9]] * (i in found)} for i in range(20)]


def interval(row, prefix=""):
    return pytest.approx((row[f"{prefix}low"], row[f"{prefix}high"]))


def test_two_single_runs_get_mcnemars_test_whatever_the_order_of_their_photos():
    first, second = saved("a", answers(range(60))), saved("b", answers(range(4, 75)), 0, {"lr": 1})
    reference, row = fgnb.compare(["a", "b"]).to_dict("records")
    assert (row["model"], row["over"], row["test"]) == ("baseline, lr=1", "photos", "McNemar")
    assert stats.binomtest(60, 100).proportion_ci(method="wilson") == pytest.approx(
        (reference["low"] / 100, reference["high"] / 100)
    )
    assert row["p_value"] == pytest.approx(stats.binomtest(4, 19).pvalue)
    reported = first.task.compare(second.table("predictions"), first.table("predictions"))
    assert (11 - reported.margin, 11 + reported.margin) == interval(row, "difference_")

    backwards = second.table("predictions")[::-1], second.table("photos")["digest"].tolist()[::-1]
    saved("c", backwards[0], 0, {"lr": 1}, {"fingerprint": "renamed"}, backwards[1])
    assert fgnb.compare([first, "c"]).to_dict("records")[1] == row


def test_seeds_get_students_test_where_the_photos_make_no_difference():
    for seed, correct in enumerate([range(80), range(80, 100), range(0)]):
        saved(f"runs/a/seed-{seed}", answers(correct), seed)
    for seed, correct in enumerate([range(100), range(100), range(50), range(50, 100)]):
        saved(f"runs/b/seed-{seed}", answers(correct), seed, {"epochs": 2})
    theirs, ours = [80, 20, 0], [100, 100, 50, 50]
    reference, row = fgnb.compare("runs").to_dict("records")
    assert (reference["seeds"], row["seeds"], row["over"]) == (3, 4, "seeds")
    assert row["low"] == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval().low)
    expected = stats.ttest_ind(ours, theirs)
    assert row["p_value"] == pytest.approx(expected.pvalue)
    assert row["difference_low"] == pytest.approx(expected.confidence_interval().low)


def test_several_labels_get_a_paired_bootstrap_and_11_point_runs_are_scored_again():
    (worse, present), (better, _) = label_sets(1.0), label_sets(0.8)
    old = saved("old", worse, threshold=0.5)
    old.record.metrics = {"map": 1.0, "map_low": 0.0, "map_high": 2.0}
    old.save_record()
    saved("new", better, 0, {"lr": 1}, threshold=0.5)
    reference, row = fgnb.compare(["old", "new"]).to_dict("records")
    scores = [np.stack(each["scores"]) for each in (better, worse)]
    assert reference["score"] == pytest.approx(100 * average_precision_score(present, scores[1]))

    def lead(photos):
        ours, theirs = (average_precision_score(present[photos], x[photos]) for x in scores)
        return 100 * (ours - theirs)

    error = stats.bootstrap([np.arange(60)], lead, n_resamples=100, method="basic", rng=0)
    own_error = (row["difference_high"] - row["difference"]) / stats.norm.isf(0.025)
    assert own_error == pytest.approx(error.standard_error, rel=0.25)
    assert row["p_value"] == pytest.approx(2 * stats.norm.sf(row["difference"] / own_error))

    Path("old/predictions.json").unlink()
    table = fgnb.compare(["old", "new"])
    assert list(table["metric"]) == ["11-point mAP", "mAP"] and table["difference"].isna().all()


def test_detectors_get_a_paired_jackknife():
    """With one object a photo and no false box, AP is a mean, and the jackknife a t-test."""
    found = {"a": range(10), "b": range(2, 17)}
    for epochs, (name, photos) in enumerate(found.items(), 1):
        saved(name, boxes(photos), 0, {"epochs": epochs}, {"boxed": True}, threshold=0.5)
    row = fgnb.compare(found).iloc[1]
    expected = stats.ttest_rel(*(100.0 * np.isin(range(20), found[name]) for name in "ba"))
    assert (row["metric"], row["test"]) == ("detection mAP", "paired jackknife")
    assert row["p_value"] == pytest.approx(expected.pvalue)
    assert tuple(expected.confidence_interval()) == interval(row, "difference_")


def test_other_photos_labels_and_tasks_get_no_test():
    saved("a", answers(range(60)))
    saved("b", answers(range(60)), data={"fingerprint": "b"}, digests=list(map(str, range(100))))
    saved("c", answers(range(60)) | {"truth": ["b"] + ["a"] * 99}, data={"fingerprint": "c"})
    saved("d", label_sets(1)[0], threshold=0.5)
    table = fgnb.compare(list("abcd"))
    assert list(table["test"][1:]) == ["none: different photos or labels"] * 2 + [
        "none: different metric"
    ]
    assert table[["difference", "p_value"]].isna().all(axis=None)
    assert list(table["model"]) == ["baseline (a)", "baseline (b)", "baseline (c)", "baseline"]


def test_only_seeds_of_one_experiment_share_a_row(capsys):
    saved("runs/a", answers(range(60)))
    shutil.copytree("runs/a", "runs/copy")
    older = saved("runs/older", answers(range(61)), 1)
    older.record.recipe = {k: v for k, v in older.record.recipe.items() if k != "accumulate"}
    older.save_record()
    Path("runs/loop").symlink_to(".")
    assert list(fgnb.compare(["runs", "runs/a"])["seeds"]) == [2]
    assert "counts once" in capsys.readouterr().err

    saved("again", answers(range(62)))
    assert list(fgnb.compare(["runs", "again"])["model"]) == [
        "baseline (runs/a)",
        "baseline (again)",
    ]

    for seed, (code, transform) in enumerate([("c1", None), ("c2", None), ("c1", "t1")]):
        own = {"paper": "peak", "method_class": "Peak", "code_digest": code}
        saved(f"own/{seed}", answers(range(60)), seed, **own, transform_digest=transform)
    assert list(fgnb.compare("own")["model"]) == [
        "Peak, code=c1, transform=None",
        "Peak, code=c2, transform=None",
        "Peak, code=c1, transform=t1",
    ]


def test_runs_without_a_score_are_left_out_or_refused(command, capsys):
    added = Enrolment(source="", support="", examples={}, only_new=False, fine_tuned=False)
    saved("runs/finished", answers(range(60)))
    for name, enrolments in {"unfinished": [], "enrolled": [added]}.items():
        run = saved(f"runs/{name}", answers(range(60)), 1, enrolments=enrolments)
        run.record.metrics = {}
        run.save_record()
        assert re.search(f"(is|has) {name}", command("compare", "runs/finished", run.folder)[1])
    assert list(fgnb.compare("runs")["seeds"]) == [1]
    assert capsys.readouterr().err.count("Left out") == 2
    assert "neither a run folder" in command("compare", "absent")[1]
    with pytest.raises(fgnb.UserError, match="no run"):
        fgnb.compare([])


def test_the_records_in_results_give_scores_and_no_test():
    folder = RESULTS / "ablations" / "nts-net"
    table, study = fgnb.compare(folder), json.loads((folder / "ablation.json").read_text())
    assert list(table["score"].sort_values()) == pytest.approx(
        sorted({tuple(row["runs"]): row["score"] for row in study["rows"]}.values())
    )
    assert table["model"][0] == "nts-net" and table["model"].is_unique
    assert set(table["test"][1:]) == {"none: no saved predictions"}
    assert set(fgnb.compare(RESULTS)["metric"]) >= {"top-1", "mAP", "detection mAP"}


def test_a_users_text_stays_text(command):
    name = r"=1|<b>*x*_y_ & $5% [a](b) \input{z}"
    saved("a", answers(range(60)), data={"name": name + "\n"})
    saved("b", answers(range(50)), 0, {"lr": 1}, method_class="[A]", code_digest="c")
    text, markdown, latex, sheet = (
        command("compare", "a", "b", "--format", form)[0]
        for form in ("text", "markdown", "latex", "csv")
    )
    assert name in text.splitlines()[1] and "-10.0 (" in text.splitlines()[2]
    page = mistune.create_markdown(escape=False, plugins=["table", "math"])(markdown)
    assert f"<td>{escape(name)}  (test)</td>" in page and page.count("<tr>") == 3
    assert r"x{*}\_y\_ \& \$5\% {[}a{]}(b) \textbackslash{}input\{z\}" in latex
    assert [line.count(" & ") for line in latex.splitlines() if line.endswith(r"\\")] == [7] * 3
    first, second = csv.DictReader(sheet.splitlines(keepends=True))
    assert first["data"] == f"'{name}\n" and float(second["difference"]) == -10


def test_seeds_are_checked_first_and_resume(command, birds):
    words = "train", "baseline", birds, "--out", "run", *SMALL_FLAGS, "--set", "seed=4", "--seeds"
    saved("run/seed-5", answers(range(60)))
    assert "seed-5 holds a run" in command(*words, 2)[1] and not Path("run/seed-4").exists()
    shutil.rmtree("run/seed-5")
    Path("run/notes.txt").touch()
    assert "neither empty nor a run folder" in command(*words, 2)[1]
    Path("run/notes.txt").unlink()

    assert "over photos" in command(*words, 1)[0]
    before = contents(Path("run/seed-4"))
    printed, error = command(*words, 2)
    assert not error and printed.endswith(command("compare", "run")[0]) and "over seeds" in printed
    assert contents(Path("run/seed-4")) == before and Run.open("run/seed-5").record.seed == 5


@pytest.mark.parametrize("out", [["--out", "runs"], []])
def test_replicate_takes_seeds(command, birds, monkeypatch, out):
    trained = []

    def replicate_plans(plans):
        trained.extend(plan.folder for plan in plans)
        return [save(plan) for plan in plans]

    def save(plan):
        record = plan.record.model_dump(include={"paper", "recipe", "seed"})
        data = {"fingerprint": plan.record.data.fingerprint}
        return saved(plan.folder, answers(range(60)), data=data, **record)

    monkeypatch.setattr("fgnb.api.replicate_plans", replicate_plans)
    monkeypatch.setattr(RECORD, "recipe", {})
    words = "replicate", "nts-net", "--data", birds, *out, *SMALL_FLAGS, "--seeds", 2
    for _ in range(2):  # the second time, the folders hold seeds
        printed, error = command(*words)
        assert not error and printed.count("over seeds") == 2 and "bootstrap and seeds" in printed
    assert [folder.parts[-2:] for folder in trained[:4]] == [
        (name, f"seed-{seed}") for seed in (0, 1) for name in ("nts-net", "nts-net-baseline")
    ]
    assert trained[:4] == trained[4:] and trained[0].resolve().is_relative_to(Path.cwd())


def test_a_config_file_is_overruled_by_the_command_line(command, birds):
    settings = SMALL | {"recipe": "paper", "lr": 0.5, "zoom": 0.1, "device": "cpu"}
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    Path("my.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    words = "train", "baseline", birds, "--config", "my.toml", "--set", "lr=0.001", "--out", "run"
    assert not command(*words)[1]
    record = Run.open("run").record
    assert record.recipe_name == "paper"
    assert record.recipe.items() >= (SMALL | {"lr": 0.001, "zoom": 0.1}).items()
    assert "Unknown recipe 'other'" in command(*words, "--recipe", "other")[1]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"backbone = resnet18", "not valid TOML.*line 1"),
        (b"[train]\nepochs = 1", "top-level keys"),
        (b"recipe = 1", "must be a name"),
        (b"epoch = 1", "Did you mean 'epochs'"),
        (b"epochs = true", "Bad setting epochs"),
        (b"# caf\xe9", "save it as UTF-8"),
    ],
)
def test_a_bad_config_file_gets_a_clear_message(command, birds, content, cause):
    Path("my.toml").write_bytes(content)
    assert re.search(cause, command("train", "baseline", birds, "--config", "my.toml")[1])


@pytest.mark.parametrize("words", ["replicate", "train rarl", "ablate rarl", "few-shot", "bench"])
def test_every_command_with_settings_reads_a_config_file(command, words):
    assert "Cannot read absent.toml" in command(*words.split(), "--config", "absent.toml")[1]


def test_version(command):
    assert command("--version") == (f"fgnb {fgnb.__version__}\n", 0)
