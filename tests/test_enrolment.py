"""Adding classes to a trained RepMet."""

import base64
import shutil
from io import BytesIO

import numpy as np
import pytest
import torch
from conftest import AWKWARD, TINY, contents
from PIL import Image
from safetensors.torch import load_file

import fgnb
from fgnb import UserError
from fgnb.data.photos import thumbnail
from fgnb.data.toy import toy


@pytest.fixture(scope="module")
def base(birds, tmp_path_factory):
    return fgnb.train("repmet", birds, tmp_path_factory.mktemp("base"), "quick", **TINY)


def support(folder, **counts):
    """A folder for each of some new classes, of toy species that `birds` lacks."""
    for (name, count), species in zip(counts.items(), toy().classes[1::3], strict=False):
        (folder / name).mkdir(parents=True)
        for file in sorted((toy().root / "train" / species).iterdir())[:count]:
            shutil.copy(file, folder / name)
    return folder


def weights(run):
    return load_file(run.folder / "model.safetensors")


@pytest.mark.parametrize("fine_tune", [False, True])
def test_new_classes_stand_beside_the_old_and_nothing_else_moves(base, tmp_path, fine_tune):
    before, model = contents(base.folder), fgnb.load(base)
    photos = support(tmp_path / "support", wren=1, finch=30)
    grown = model.enrol(photos, "grown", fine_tune=fine_tune)
    assert grown.classes == [*sorted(AWKWARD), "finch", "wren"] and len(model.classes) == 3
    assert contents(base.folder) == before and "enrolled" in repr(grown.run)
    old, new = weights(base), weights(grown.run)
    trained, modes = old.pop("head.representatives"), new.pop("head.representatives")
    assert old.pop("head.variances").equal(new.pop("head.variances")[:3])
    torch.testing.assert_close(old, new, rtol=0, atol=0)
    assert modes[:3, :2].equal(trained) and modes.any(dim=2).sum(dim=1).tolist() == [2, 2, 2, 3, 1]
    moved = fgnb.load(shutil.move("grown", "moved"))
    assert moved.predict(photos).equals(grown.predict(photos))
    if not fine_tune:
        own = moved.explanations(photos / "wren").iloc[0]
        torch.testing.assert_close(modes[4, 0], torch.tensor(own.embedding), atol=5e-3, rtol=0)


def test_only_new_and_enrolling_twice(base, birds, tmp_path, command):
    photos = support(tmp_path / "support", wren=1, finch=1)
    printed, error = command("enrol", base.folder, photos, "--out", "two", "--only-new")
    assert not error and printed.startswith("2 classes")
    two = fgnb.load("two")
    answers = two.explanations(photos)
    assert answers["label"].tolist() == two.classes == ["finch", "wren"]
    assert answers["examples"].tolist() == [["finch/000.jpg"], ["wren/000.jpg"]]
    five = two.enrol(birds)
    assert (
        five.classes == ["finch", "wren", *sorted(AWKWARD)] and len(five.run.record.enrolments) == 2
    )
    with pytest.raises(UserError, match="left out"):
        fgnb.evaluate("two", birds)


def test_the_support_is_never_scored(base, tmp_path):
    grown = fgnb.load(base).enrol(support(tmp_path / "few", wren=2, finch=2), "grown")
    assert fgnb.evaluate(grown.run, support(tmp_path / "more", wren=5, finch=6))["photos"] == 7


def test_no_folder_is_overwritten(base, birds, tmp_path):
    model, photos = fgnb.load(base), support(tmp_path / "support", wren=2)
    grown = model.enrol(photos, "grown").run
    before = [contents(folder) for folder in (base.folder, grown.folder)]
    model.enrol(photos, "grown")  # the same again is no mistake
    for out, options in [(base.folder, {}), ("grown", {"fine_tune": True}), (photos, {})]:
        with pytest.raises(UserError, match="another folder"):
            model.enrol(photos, out, **options)
    with pytest.raises(UserError, match="leaves .* as it is. Choose another folder.$"):
        model.enrol(photos, base.folder / ".." / base.folder.name)
    with pytest.raises(UserError, match="enrolled classes"):
        fgnb.train("repmet", birds, "grown", "quick", **TINY)
    assert [contents(folder) for folder in (base.folder, grown.folder)] == before


def test_mistakes_write_nothing(base, trained, birds, voc, tmp_path):
    one, broken = support(tmp_path / "one", wren=2), support(tmp_path / "broken", wren=2)
    (broken / "wren" / "bad.jpg").write_text("no photo")
    twins = support(tmp_path / "twins", finch=1)
    shutil.copytree(twins / "finch", twins / "wren")
    for run, photos, only_new, cause in [
        (trained, one, False, "no representatives"),
        (base, one, True, "only 'wren' would be left"),
        (base, birds, False, "no example of a class that is new"),
        (base, one / "wren", False, "a folder for each class"),
        (base, broken, False, "bad.jpg"),
        (base, twins, False, "wren is a copy"),
        (base, voc, False, "a folder for each class"),
        (base, "nowhere", False, "no folder"),
    ]:
        with pytest.raises(UserError, match=cause):
            fgnb.load(run).enrol(photos, "out", only_new)
    assert not (tmp_path / "out").exists()


def test_explain_shows_the_nearest_training_photos_where_they_are_at_hand(birds, tmp_path):
    data = shutil.copytree(birds, tmp_path / "data")
    run = fgnb.train("repmet", data, "run", "quick", **TINY)
    model, training = fgnb.load(run), run.table("photos").query("split == 'train'")["path"]
    known = model.explanations([data / path for path in training]).set_index(training)
    row = model.explanations(toy().files[-1]).iloc[0]
    won = model.predictor.method.representatives()[model.classes.index(row.label), row["mode"]]
    own = known["embedding"][known.index.str.startswith(f"{row.label}/")]
    assert row.examples == list(own.map(won.cpu().numpy().dot).nlargest(3).index)
    assert len(model.explain(toy().files[-1]).axes[0].child_axes) == 3
    assert run.table("examples").groupby("label")["photos"].sum().tolist() == [8, 8, 8]
    originals = [Image.open(data / path).resize((128, 128)) for path in row.examples]
    assert np.abs(np.array(row.thumbnails, float) - np.array(originals)).mean() < 2
    shutil.copy(toy().files[-1], data / row.examples[0])  # another photo has taken its name
    assert len(fgnb.load(run).explain(toy().files[-1]).axes[0].child_axes) == 2
    shutil.rmtree(data)
    assert fgnb.load(run).explanations(toy().files[-1]).iloc[0].examples == row.examples
    assert len(fgnb.load(run).explain(toy().files[-1]).axes[0].child_axes) == 0
    (run.folder / "examples.json").unlink()
    assert len(fgnb.load(run).explain(toy().files[-1]).axes[0].child_axes) == 0


def test_a_thumbnail_keeps_no_metadata(tmp_path):
    tags = Image.Exif()
    tags[270] = "at my home"
    Image.new("RGB", (300, 150)).save("a.jpg", exif=tags, comment="at my home")
    small = Image.open(BytesIO(base64.b64decode(thumbnail(Image.open(tmp_path / "a.jpg")))))
    assert small.size == (128, 64) and not small.getexif() and "comment" not in small.info


@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_detector_enrols_the_classes_that_it_lacks(detector_run, voc, fine_tune, capsys):
    grown = fgnb.load(detector_run).enrol(voc, "grown", fine_tune=fine_tune)
    assert grown.classes == detector_run.record.classes + detector_run.record.data.held_out
    assert "knows these already" in capsys.readouterr().err and not grown.run.record.data.held_out
    assert fgnb.evaluate(detector_run, voc) == detector_run.metrics
    assert fgnb.evaluate("grown", voc)["photos"] == 16 > detector_run.metrics["photos"]
