"""A method from outside the package, the guide's own example, does all that a paper does."""

import json
import re
import sys
from pathlib import Path

import nbformat
import numpy as np
import onnxruntime
import pytest
import torch
from conftest import ROOT, SMALL, SMALL_FLAGS, contents
from torchvision.transforms import Normalize

import fgnb
from fgnb import UserError
from fgnb.data.photos import read_square
from fgnb.engine import fitting
from fgnb.engine.method import Method, Prediction
from fgnb.engine.runs import Run
from fgnb.papers.baseline import Baseline
from fgnb.papers.catalogue import METHODS, find_method

GUIDE = (ROOT / "nbs" / "guide" / "adding_a_paper.md").read_text(encoding="utf-8")
SOURCE = "\n".join(re.findall(r"```python\n(.*?)```", GUIDE, re.S))
EXACT = SMALL | {"device": "cpu", "precision": "float32"}


@pytest.fixture(autouse=True)
def peak_file(away_from_the_checkout, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("peak.py").write_text(SOURCE)


def defined(source, name):
    """A class as a notebook holds it: in `__main__`, with no file."""
    exec(source, names := {"__name__": "__main__"})
    return names[name]


def test_a_new_kind_of_output_trains_resumes_predicts_exports_and_is_reported(birds, monkeypatch):
    method, settings = defined(SOURCE, "PointingPeak"), EXACT | {"epochs": 2, "image_size": 64}
    unbroken, train_epoch = fgnb.train(method, birds, "unbroken", **settings), fitting.train_epoch

    def interrupted(step, photos, labels, epoch, tick):
        if epoch == 2:
            raise KeyboardInterrupt
        return train_epoch(step, photos, labels, epoch, tick)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting, "train_epoch", interrupted)
        fgnb.replicate(method, birds, "runs", **settings)
    assert len(Run.open("runs/pointing-peak").history) == 1
    run, baseline = fgnb.replicate(method, birds, "runs", **settings)
    assert (
        contents(run.folder)["model.safetensors"] == contents(unbroken.folder)["model.safetensors"]
    )
    assert baseline.record.paper == "baseline" and baseline.record.method_class is None

    # A map of 2 × 2 cells over a photo of 256 pixels has its centres at 64 and 192.
    peaks = np.stack(run.table("predictions")["peak"])
    assert set(peaks.flat) <= {64, 192}
    assert run.metrics["peak_in_upper_half"] == 100 * np.mean(peaks[:, 1] == 64)
    assert fgnb.evaluate(run, birds, "cpu", "float32", method=method) == run.metrics

    model, photo = fgnb.load(run, "cpu", "float32", method=method), birds / "007" / "000.jpg"
    (marker,) = model.explain(photo).axes[0].lines
    assert marker.get_xydata().tolist() == model.explanations(photo)["peak"].tolist()
    session = onnxruntime.InferenceSession(model.export("peak.onnx"))
    (scores,) = session.run(None, {"images": read_square(photo, 64)[0][None]})
    assert scores.max() == pytest.approx(model.predict(photo)["confidence"][0], abs=1e-5)

    page = (run.folder / "report.html").read_text()
    assert f"{run.metrics['peak_in_upper_half']:.1f}% are in the upper half" in page
    assert "<h2>Where the peaks lie</h2>" in page and page.count("<img") == 4
    notebook = nbformat.read(run.folder / "report.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert "Where the peaks lie" in str(notebook.cells[-1].outputs)


def test_the_commands_take_a_file_or_a_module(birds, command):
    assert not command("train", "peak.py:Peak", birds, "--out", "run", *SMALL_FLAGS)[1]
    assert "--method FILE.py:Peak" in command("predict", "run", birds / "007")[1]
    assert "not of PointingPeak" in command("evaluate", "run", "--method=peak:PointingPeak")[1]
    by_file, by_module = (
        command("predict", "run", birds / "007", "--method", name)
        for name in ("peak.py:Peak", "peak:Peak")
    )
    assert by_file == by_module and by_file[0].count("\n") == 11
    assert not any(str(Path.cwd()).encode() in file for file in contents(Path("run")).values())
    del sys.modules["peak"]

    words = "ablate", "peak.py:Peak", "--data", birds, "--out=study", "--seeds=1", *SMALL_FLAGS
    assert not command(*words)[1]
    result = json.loads(Path("study/ablation.json").read_text())
    full, *others = (Run.open(Path("study", row["runs"][0])) for row in result["rows"])
    assert [run.record.recipe.get("peak_share") for run in (full, *others)] == [0.5, None, 0]
    leads = [full.metrics["top1"] - run.metrics["top1"] for run in others]
    assert [claim["lead"] for claim in result["claims"]] == pytest.approx(leads)


def test_a_run_folder_never_causes_an_import(birds):
    run = fgnb.train("peak.py:Peak", birds, "run", **SMALL)
    Path("peak.py").write_text("open('imported', 'w')")
    record = json.loads((run.folder / "run.json").read_text())
    for changes in [{"method_class": "peak.py:Peak"}, {"method_class": None, "paper": "peak:Peak"}]:
        (run.folder / "run.json").write_text(json.dumps(record | changes))
        with pytest.raises(UserError, match="not part of fgnb|damaged"):
            fgnb.load("run")
    assert not Path("imported").exists()


def test_a_finished_run_is_not_the_result_of_changed_code(birds, capsys):
    first = fgnb.train("peak.py:Peak", birds, "run", **SMALL)
    before = contents(first.folder)
    Path("peak.py").write_text("# A comment moves every line.\n" + SOURCE)
    for same in ("peak.py:Peak", defined(SOURCE, "Peak")):
        assert fgnb.train(same, birds, "run", **SMALL).record == first.record
    Path("peak.py").write_text(SOURCE.replace('"image": self.cross', '"image": -self.cross'))
    with pytest.raises(UserError, match="Peak has changed since"):
        fgnb.train("peak.py:Peak", birds, "run", **SMALL)
    assert contents(first.folder) == before
    capsys.readouterr()
    assert fgnb.load("run", method="peak.py:Peak") and "has changed" in capsys.readouterr().err
    by_default = [fgnb.train(x, birds, **SMALL) for x in ("peak.py:Peak", defined(SOURCE, "Peak"))]
    assert by_default[0].history["loss"][0] < 0 < by_default[1].history["loss"][0]
    with_property = SOURCE.replace("0.5\n", "0.5\n    output = property(lambda _: 'softmax')\n", 1)
    with pytest.raises(UserError, match="Peak has changed since"):
        fgnb.train(defined(with_property, "Peak"), birds, "run", **SMALL)
    wider = defined(SOURCE.replace("channels, num_classes", "channels, 9"), "Peak")
    with pytest.raises(UserError, match="do not fit Peak: heads.image.bias"):
        fgnb.load("run", method=wider)


def chapter_cells(name):
    notebook = nbformat.read(ROOT / "nbs" / "papers" / f"{name}.ipynb", as_version=4)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def test_editing_a_chapters_loss_changes_its_result(birds, monkeypatch):
    cells, train, runs = chapter_cells("nts_net"), fgnb.train, []
    definitions = "\n".join(cell for cell in cells if cell.startswith("#| export"))
    (training,) = (cell for cell in cells if "fgnb.train(" in cell)

    def briefly(method, *_, **__):
        runs.append(train(method, birds, f"run-{len(runs)}", "quick", **EXACT))
        raise StopIteration

    monkeypatch.setattr(fgnb, "train", briefly, raising=False)
    assert definitions.count("        return terms\n") == 1
    for result in ("terms", "{name: 0 * term for name, term in terms.items()}"):
        edited = definitions.replace("        return terms\n", f"        return {result}\n")
        with pytest.raises(StopIteration):
            exec(f"{edited}\n{training}", {"__name__": "__main__"})
    built_in = train("nts-net", birds, "built-in", "quick", **EXACT)
    as_written, zeroed = (contents(run.folder)["model.safetensors"] for run in runs)
    assert runs[0].metrics == built_in.metrics and as_written != zeroed
    assert (
        runs[0].history["loss"][0] == built_in.history["loss"][0] > runs[1].history["loss"][0] == 0
    )


@pytest.mark.parametrize("paper", [name for name in METHODS if name != "baseline"])
def test_no_chapter_trains_the_exported_class(paper):
    code = "\n".join(chapter_cells(paper.replace("-", "_")))
    assert not re.search(rf"\(\s*\"{paper}\"|import .*\b{METHODS[paper].__name__}\b", code)


class MeanColour(Method):
    """It has no name, no title and no recipe."""

    multilabel = "can"

    def __init__(self, recipe, num_classes):
        super().__init__(recipe, num_classes)
        self.heads["image"] = torch.nn.Linear(3, num_classes)

    def forward(self, images):
        return Prediction(self.heads["image"](images.mean(dim=(2, 3))))

    def losses(self, batch):
        return {"image": self.cross_entropy(self(batch.images).logits, batch.labels)}


def test_a_bare_method_learns_either_task(birds, voc):
    for data, measure in [(birds, "top1"), (voc, "map")]:
        run = fgnb.train(MeanColour, data, epochs=1, image_size=32)
        assert (run.folder.name, run.measure) == ("mean-colour", measure)
        assert fgnb.evaluate(run, data, method=MeanColour) == run.metrics


def test_a_mistake_in_a_method_shows_before_anything_is_written(birds):
    bare = SOURCE.replace('Prediction(self.heads["image"](pooled))', 'self.heads["image"](pooled)')
    with pytest.raises(UserError, match="such as Prediction.logits., and not a Tensor"):
        fgnb.train(defined(bare, "Peak"), birds, "run", **SMALL)
    narrower = SOURCE.replace("self.backbone.channels, num_classes", "5, num_classes")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fgnb.train(defined(narrower, "Peak"), birds, "run", **SMALL)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("peak.py", "Name the class too"),
        ("absent.py:Peak", "no file 'absent.py'"),
        ("absent.module:Peak", "Cannot import 'absent.module'"),
        (":Peak", "Cannot import"),
        ("peak.py:Peek", "Did you mean 'Peak'"),
        ("peak.py:PeakRecipe", "subclass of fgnb's Method"),
        (torch.nn.Linear(1, 1), "subclass of fgnb's Method"),
        (Method, "must define forward and losses"),
        (type("Empty", (Baseline,), {"recipes": {}}), "recipes is empty"),
    ],
)
def test_what_is_no_method_is_refused(given, cause):
    with pytest.raises(UserError, match=cause):
        find_method(given)


def test_the_module_gives_the_answers_of_predict_and_refuses_other_input(trained, birds):
    model, photo = fgnb.load(trained, "cpu", "float32"), birds / "007" / "000.jpg"
    pixels = torch.tensor(read_square(photo, model.input_size)[0]).permute(2, 0, 1)[None]
    confidence = model.module(pixels / 255).logits.softmax(dim=1).max().item()
    assert confidence == pytest.approx(model.predict(photo)["confidence"][0], abs=1e-4)
    assert (
        model.module.weights().keys() == type(model.module)(model.module.recipe, 3).weights().keys()
    )
    normalise = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    for wrong, cause in [
        (normalise(pixels / 255), "without Normalize"),
        (pixels, "torch.uint8"),
        (pixels.float(), "floats from 0 to 1"),
        (torch.rand(1, 3, 224, 224), r"not \(B, 3, 96, 96\)"),
        (pixels[0] / 255, "shape"),
    ]:
        for call in (model.module, model.module.explain):
            with pytest.raises(UserError, match=cause):
                call(wrong)
