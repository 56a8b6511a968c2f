"""Training, run folders and prediction, through the Python interface."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import CLASSIFIERS, PRECISIONS, SMALL, TINY, contents, narrow
from PIL import Image
from sklearn.metrics import accuracy_score, balanced_accuracy_score

import fgnb
from fgnb import UserError
from fgnb.data.toy import toy
from fgnb.engine import fitting
from fgnb.engine.method import Prediction
from fgnb.metrics.classification import accuracy


@pytest.mark.parametrize("recipe", ["paper", "quick"])
@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_a_resumed_run_ends_bit_for_bit_the_same(paper, recipe, birds, monkeypatch, capsys):
    settings = SMALL | {"recipe": recipe, "epochs": 3, "val_share": 0.2, "device": "cpu"}
    settings |= narrow(paper) | {"precision": PRECISIONS[recipe]}
    unbroken = fgnb.train(paper, birds, "unbroken", **settings)
    real = fitting.train_epoch

    def interrupted(step, photos, labels, epoch, tick):
        losses = real(step, photos, labels, epoch, tick)
        if epoch == 2:
            raise KeyboardInterrupt
        return losses

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting, "train_epoch", interrupted)
        fgnb.train(paper, birds, "broken", **settings)
    with pytest.raises(UserError, match="unfinished"):
        fgnb.load("broken")
    resumed = fgnb.train(paper, birds, "broken", **settings, cache_gib=0)
    assert "Resuming after epoch 1" in capsys.readouterr().err
    weights = [contents(run.folder)["model.safetensors"] for run in (resumed, unbroken)]
    assert weights[0] == weights[1] and resumed.metrics == unbroken.metrics
    assert resumed.history.drop(columns="seconds").equals(unbroken.history.drop(columns="seconds"))
    assert resumed.history["val_top1"].notna().all()


def test_the_seed_matters_and_the_callers_generator_is_untouched(trained, birds):
    state = torch.get_rng_state()
    other = fgnb.train("nts-net", birds, "other", "quick", **TINY, seed=1)
    assert other.history["loss"][0] != trained.history["loss"][0]
    assert other.record.data == trained.record.data
    assert torch.equal(torch.get_rng_state(), state)


def test_no_other_run_or_folder_is_overwritten(trained, birds, tmp_path):
    before = contents(trained.folder)
    assert fgnb.train("nts-net", birds, trained.folder, "quick", **TINY).metrics == trained.metrics
    for paper, data, changes, cause in [
        ("baseline", birds, {}, "a run of nts-net"),
        ("nts-net", "toy", {}, "other photos"),
        ("nts-net", birds, {"epochs": 2}, "epochs=1"),
    ]:
        with pytest.raises(UserError, match=cause):
            fgnb.train(paper, data, trained.folder, "quick", **TINY | changes)
    assert contents(trained.folder) == before
    for name in ["history.csv", "run.json"]:
        (tmp_path / name).write_text("{}")
        for out in (tmp_path, tmp_path / name):
            with pytest.raises(UserError):
                fgnb.train("baseline", birds, out, **TINY)
        assert (tmp_path / name).read_text() == "{}"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"epocs": 1}, "Did you mean 'epochs'"),
        ({"epochs": 0}, "epochs=0"),
        ({"image_size": 100_000}, "image_size=100000.*4096"),
        ({"lr": "fast"}, "lr='fast'"),
        ({"lr": "nan"}, "finite"),
        ({"num_parts": 9}, "cannot exceed"),
        ({"recipe": "quik"}, "Did you mean 'quick'"),
        ({"backbone": "resnet50", "pretrained": True}, "exact tag.*resnet50.tv_in1k"),
        ({"backbone": "resnet18.nope"}, "exact tag"),
        ({"backbone": "restnet18.tv_in1k"}, "Did you mean 'resnet18.tv_in1k'"),
        ({"backbone": "inception_v3"}, "image_size=48"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_bad_settings_stop_before_anything_is_written(birds, tmp_path, settings, cause):
    with pytest.raises(UserError, match=cause):
        fgnb.train("nts-net", birds, "run", **TINY | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("paper", ["nts-net", "p2p-net", "ws-dan"])
def test_crops_too_small_for_the_backbone_stop_before_anything_is_written(paper, birds, tmp_path):
    settings = TINY | {"backbone": "inception_v3", "image_size": 96, "crop_share": 0.2}
    unused_in_prediction = {"nts-net": {"num_parts": 0}, "ws-dan": {"refine": False}}
    with pytest.raises(UserError, match="cannot use 'inception_v3'"):
        fgnb.train(paper, birds, "run", **settings, **unused_in_prediction.get(paper, {}))
    assert not list(tmp_path.iterdir())


def test_broken_photos_of_every_split_are_named_before_training(birds, tmp_path):
    for split in ("train", "test"):
        shutil.copytree(birds, tmp_path / "data" / split)
    (tmp_path / "data/train/007/worse.jpg").touch()
    (tmp_path / "data/test/007/bad.jpg").write_text("not a photo")
    with pytest.raises(UserError, match="(?s)bad.jpg.*worse.jpg"):
        fgnb.train("baseline", "data", "run", **TINY)
    assert not (tmp_path / "run").exists()


def test_a_diverging_run_stops_and_saves_no_model(birds, tmp_path):
    with pytest.raises(UserError, match="finite"):
        fgnb.train("baseline", birds, "run", **TINY | {"lr": 1e30, "batch_size": 4})
    assert fgnb.train("baseline", birds, "run", **TINY).metrics  # the folder is free again


@pytest.mark.parametrize("when", ["first step", "last step"])
@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_a_run_that_stops_being_finite_keeps_its_last_good_state(paper, when, birds, monkeypatch):
    settings, real = SMALL | narrow(paper) | {"epochs": 2, "device": "cpu"}, fitting.train_epoch
    unbroken = fgnb.train(paper, birds, "unbroken", **settings)

    def poisoned(step, photos, labels, epoch, tick):
        def poison():
            next(step.method.parameters()).detach().fill_(torch.nan)

        if epoch == 1:
            return real(step, photos, labels, epoch, tick)
        if when == "first step":
            poison()
        ticks = iter([tick, poison])  # an epoch has two steps
        return real(step, photos, labels, epoch, lambda: next(ticks)())

    with monkeypatch.context() as patch, pytest.raises(UserError, match="after epoch 1 is kept"):
        patch.setattr(fitting, "train_epoch", poisoned)
        fgnb.train(paper, birds, "broken", **settings)
    resumed = fgnb.train(paper, birds, "broken", **settings)
    weights = [contents(run.folder)["model.safetensors"] for run in (resumed, unbroken)]
    assert weights[0] == weights[1]


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_a_photo_gets_the_same_answer_alone_or_in_any_batch(birds, precision):
    model = fgnb.load(fgnb.train("nts-net", birds, "run", "paper", **TINY), precision=precision)
    together = model.predict(birds)
    backwards = model.predict(together["path"][::-1])[::-1].reset_index(drop=True)
    alone = pd.concat([model.predict(path) for path in together["path"][:10]], ignore_index=True)
    assert together.equals(backwards) and together[:10].equals(alone)
    assert together["confidence"].nunique() > 5


def test_a_moved_run_gives_its_recorded_answers(trained, birds, tmp_path):
    moved = shutil.copytree(trained.folder, tmp_path / "moved")
    saved = trained.table("predictions")
    again = fgnb.load(moved).predict([birds / path for path in saved["path"]])
    assert again["regions"].equals(saved["regions"]) and again["label"].equals(saved["label"])
    np.testing.assert_allclose(again["confidence"], saved["confidence"], atol=1e-8)
    assert all(str(birds.parent).encode() not in content for content in contents(moved).values())


@pytest.mark.parametrize("name", ["run.json", "model.safetensors"])
def test_a_damaged_run_names_the_file(trained, tmp_path, name):
    copy = shutil.copytree(trained.folder, tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:200])
    with pytest.raises(UserError, match=name):
        fgnb.load(copy)


def test_changed_weights_are_noticed(trained, birds, tmp_path):
    copy = shutil.copytree(trained.folder, tmp_path / "copy")
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    for use in (
        lambda: fgnb.load(copy),
        lambda: fgnb.train("nts-net", birds, copy, "quick", **TINY),
    ):
        with pytest.raises(UserError, match="model.safetensors.*checksum"):
            use()


def test_a_run_with_a_newer_setting_says_so(trained, tmp_path):
    file = shutil.copytree(trained.folder, tmp_path / "copy") / "run.json"
    file.write_text(file.read_text().replace('"zoom"', '"warp"'))
    with pytest.raises(UserError, match="newer fgnb.*warp"):
        fgnb.load("copy")


def test_classes_are_matched_by_name(trained, birds, tmp_path):
    saved, last = trained.table("predictions"), trained.record.classes[-1]
    shutil.copytree(birds / last, tmp_path / "one" / last)
    right = saved["label"][saved["truth"] == last] == last
    assert fgnb.evaluate(trained, "one")["top1"] == 100 * right.mean()


def test_a_run_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="newer fgnb"):
        fgnb.load(tmp_path)


def test_evaluation_never_scores_training_photos(trained, birds, tmp_path):
    assert fgnb.evaluate(trained, birds) == trained.metrics
    grown = shutil.copytree(birds, tmp_path / "grown")
    for file in toy().part("test").files[:5]:
        shutil.copy(file, grown / "007" / f"new-{file.name}")
    assert fgnb.evaluate(trained, grown)["photos"] == trained.metrics["photos"] + 5
    shutil.copytree(birds, tmp_path / "resplit" / "test")
    assert fgnb.evaluate(trained, "resplit") == trained.metrics
    with pytest.raises(UserError, match="no training photo"):
        fgnb.evaluate(trained, "toy")


def test_regions_are_drawn_on_the_upright_original(trained, monkeypatch):
    tags = Image.Exif()
    tags[274] = 6
    Image.new("RGB", (4000, 2000)).save("tall.jpg", exif=tags)
    model = fgnb.load(trained)
    side, stored = model.predictor.view
    margin = (stored - side) // 2
    box = torch.tensor([0, 0, stored / 2, stored / 4]) - margin  # the photo's top left
    answer = Prediction(torch.eye(3)[[0] * 64], box.expand(64, 1, 4))
    monkeypatch.setattr(model.predictor.method, "forward", lambda images: answer)
    assert model.predict("tall.jpg")["regions"][0] == [[0, 0, 1000, 1000]]
    axis = model.explain("tall.jpg").axes[0]
    assert (axis.get_xlim(), axis.get_ylim()) == ((0, 2000), (4000, 0))
    assert axis.patches[0].get_width() == 1000 and axis.get_title().startswith("007")


@pytest.mark.parametrize("seed", range(3))
def test_accuracy_agrees_with_scikit_learn(seed):
    truth, predicted = np.random.default_rng(seed).choice(list("aaabbc"), (2, 50))
    ours = accuracy(pd.Series(truth), pd.Series(predicted))
    assert ours["top1"] == pytest.approx(100 * accuracy_score(truth, predicted))
    assert ours["mean_class_top1"] == pytest.approx(100 * balanced_accuracy_score(truth, predicted))
