"""ONNX Runtime gives what `predict` gives."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from conftest import CLASSIFIERS, ROOT, SMALL, TINY, narrow
from PIL import Image, ImageCms

import fgnb
from fgnb.data.toy import toy


def run_onnx(file, photos):
    """For plain RGB photos, without fgnb."""
    session = onnxruntime.InferenceSession(file)
    side = session.get_inputs()[0].shape[1]
    images = [Image.open(p).convert("RGB").resize((side, side), Image.BILINEAR) for p in photos]
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    return about, *session.run(None, {"images": np.stack(images)})


@pytest.mark.parametrize("paper", CLASSIFIERS)
def test_onnx_runtime_gives_the_scores_and_regions_of_predict(paper, birds, voc, command, tmp_path):
    data, ten = (voc, {"views": 10, "mirror": "map"}) if paper == "rarl" else (birds, {})
    size = {"image_size": 160} if paper == "nts-net" else {}  # on a tiny map, anchors tie
    run = fgnb.train(paper, data, "run", "quick", **TINY | narrow(paper) | ten | size)
    assert not command("export", "run", "model.onnx")[1]
    photos = [tmp_path / f"{number}.png" for number in range(5)]
    for photo, file in zip(photos, sorted(birds.rglob("*.jpg"))[::6], strict=True):
        Image.open(file).resize((300, 200)).save(photo)
    model = fgnb.load(run, "cpu", "float32")
    table = model.predict(photos, top_k=len(model.classes))
    for count in (1, 5):
        about, scores, *regions = run_onnx("model.onnx", photos[:count])
        assert (about["classes"], about["threshold"]) == (model.classes, run.record.threshold)
        for row in table[: scores.size].itertuples():
            photo, label = row.Index // len(model.classes), about["classes"].index(row.label)
            assert scores[photo, label] == pytest.approx(row.confidence, abs=1e-5)
            assert bool(regions) == bool(row.regions)
            if regions:
                boxes = regions[0][photo, [label] if paper == "rarl" else slice(None)]
                np.testing.assert_allclose(boxes * [300, 200, 300, 200], row.regions, atol=0.1)
    assert np.ptp(scores, axis=0).max() > 1e-4  # the photos' scores differ by more than is allowed
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()


def awkward_photos():
    """One bird, in each form that `convert("RGB")` or a plain resize gets wrong."""
    bird, tags = Image.open(toy().files[0]).crop((0, 0, 256, 200)), Image.Exif()
    tags[274] = 6
    clear = bird.convert("RGBA")
    clear.putalpha(Image.linear_gradient("L").resize(bird.size))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    strip = Image.new("RGB", (1600, 200), "white")
    strip.paste(bird, (1100, 0))
    forms = {
        "clear.png": (clear, {}),
        "grey and clear.png": (clear.convert("LA"), {}),
        "palette.png": (bird.quantize(8), {"transparency": 0}),
        "deep.png": (Image.fromarray(np.asarray(bird.convert("L")).astype(np.uint16) * 257), {}),
        "float.tif": (Image.fromarray(np.asarray(bird.convert("L"), np.float32) / 255), {}),
        "print.jpg": (bird.convert("CMYK"), {}),
        "turned.jpg": (bird.resize((1024, 800)), {"exif": tags}),
        "profile.png": (
            bird,
            {
                "icc_profile": swapped.replace(
                    "sRGB".encode("utf-16-be"), "Odd ".encode("utf-16-be")
                )
            },
        ),
        "wide.png": (strip, {}),
        "tall.png": (strip.rotate(90, expand=True), {}),
    }
    for name, (image, options) in forms.items():
        image.save(name, **options)
        yield Path(name)


def test_the_guides_example_gives_the_answers_of_predict(birds, capsys):
    run = fgnb.train("baseline", birds, "run", **SMALL | {"epochs": 15, "lr": 0.003})
    model = fgnb.load(run, "cpu", "float32")
    model.export("birds.onnx")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "nbs/guide/export.md").read_text(), re.S)
    expected = model.predict(photos := list(awkward_photos()))
    for photo, row in zip(photos, expected.itertuples(), strict=True):
        exec(code.replace("robin.jpg", photo.name), {})
        label, _, confidence = capsys.readouterr().out.strip().rpartition(" ")
        assert (label, float(confidence)) == (row.label, pytest.approx(row.confidence, abs=1e-5)), (
            photo
        )
    assert expected["confidence"].round(3).nunique() > 6


def test_what_cannot_be_exported_is_named(detector_run, trained, command, tmp_path):
    assert "A detector cannot" in command("export", detector_run.folder, "model.onnx")[1]
    assert "must end in .onnx" in command("export", trained.folder, "photo.jpg")[1]
    assert not list(tmp_path.iterdir())
