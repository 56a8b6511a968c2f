"""Flips, rotation, class balance, the user's transform and callback, and TensorBoard."""

import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import CPU, SMALL, SMALL_FLAGS, narrow
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision import transforms as v1
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

import fgnb
from fgnb import UserError
from fgnb.data.augmentation import TransformedPhotos, crop_windows, random_windows, transform_boxes
from fgnb.data.loading import PhotoStore, View, balanced_sample
from fgnb.engine.acceleration import Acceleration
from fgnb.engine.distributed import World
from fgnb.engine.recipe import Recipe
from fgnb.engine.tasks import Detection, MultiLabel, SingleLabel
from fgnb.engine.trainer import classes_present, epoch_batches, seeded

OPTIONS = {"flip": "both", "rotation": 20, "class_balance": True}


def batches(photos, labels, rank=0, size=1, every_photo=False, epoch=0, **settings):
    """An epoch's batches of two classes, for one rank."""
    recipe = Recipe(image_size=32, view_share=1, batch_size=4, **settings)
    method = SimpleNamespace(recipe=recipe, task=SingleLabel(), num_classes=2)
    step = SimpleNamespace(method=method, acceleration=Acceleration(CPU))
    with seeded(CPU, epoch):
        return list(epoch_batches(step, photos, labels, World(rank, size), every_photo))


def greys(count):
    return [np.full((8, 8, 3), level, np.uint8) for level in range(count)]


def levels(epoch):
    return [round(255 * image[0, 16, 16].item()) for batch in epoch for image in batch.images]


@pytest.mark.parametrize(
    "flip, corners",
    [("none", {0}), ("horizontal", {0, 1}), ("vertical", {0, 2}), ("both", {0, 1, 2, 3})],
)
def test_a_flip_takes_the_top_left_to_these_corners(flip, corners):
    photo = np.zeros((32, 32, 3), np.uint8)
    photo[0, 0] = 255
    epoch = batches(PhotoStore([photo] * 32, 32, 1), torch.zeros(32, dtype=torch.long), flip=flip)
    seen = torch.cat([batch.images for batch in epoch])[:, 0, ::31, ::31].flatten(1)
    assert set(seen.argmax(dim=1).tolist()) == corners and (seen.amax(dim=1) > 0.99).all()


def test_the_defaults_draw_only_a_permutation_and_four_numbers_for_each_photo():
    with seeded(CPU, 0):
        order, coins = torch.randperm(8), torch.cat([torch.rand(4, 4)[3] for _ in range(2)])
    photos = greys(8)
    for photo in photos:
        photo[:, 0] = 255
    epoch = batches(PhotoStore(photos, 32, 1), torch.arange(8))
    assert levels(epoch) == order.tolist()
    assert torch.equal(
        torch.cat([batch.images[:, 0, 16, -1] for batch in epoch]) > 0.5, coins < 0.5
    )


def test_boxes_follow_flips_and_rotation():
    painted, view = torch.zeros(32, 3, 80, 80, dtype=torch.uint8), View(72, 80)
    painted[..., 22:34, 26:56] = 255
    objects = torch.tensor([26 / 80, 22 / 80, 56 / 80, 34 / 80, 1, 0]).expand(32, 1, 6)
    with seeded(CPU, 0):
        windows = random_windows(painted, view, 0.1, flip="both", rotation=180)
    found = masks_to_boxes(crop_windows(painted, windows, view)[:, 0] > 0.3)
    moved = transform_boxes(objects, windows, view)[:, 0, :4]
    torch.testing.assert_close(moved, found + torch.tensor([0, 0, 1, 1]), atol=1.2, rtol=0)
    assert (moved[:, 3] - moved[:, 1] > moved[:, 2] - moved[:, 0]).any()  # some stand on end


def test_ranks_share_one_balanced_sample():
    photos, labels = PhotoStore(greys(16), 32, 1), torch.tensor([0] * 14 + [1] * 2)
    epoch = batches(photos, labels, **OPTIONS)
    whole = levels(epoch)
    assert len(whole) == 16 and whole.count(14) == whole.count(15) == 4
    assert torch.equal(torch.cat([batch.labels for batch in epoch]), labels[whole])
    for rank in (0, 1):
        assert levels(batches(photos, labels, rank, 2, **OPTIONS)) == whole[rank::2]
    assert sorted(levels(batches(photos, labels, every_photo=True, **OPTIONS))) == list(range(16))


def test_balance_of_several_labels_and_of_boxes():
    label_sets = torch.tensor([[1, 1, 0], [1, -1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 0]])
    objects = torch.zeros(5, 2, 6)
    objects[..., 4] = torch.tensor([[0, 1], [0, 1], [0, 0], [0, -1], [-1, -1]])
    objects[1, 1, 5] = 1  # difficult
    for task, labels in [(MultiLabel(), label_sets), (Detection(), objects)]:
        present = classes_present(SimpleNamespace(task=task, num_classes=3), labels)
        assert torch.equal(present, label_sets == 1)
    with seeded(CPU, 0):
        samples = torch.tensor([balanced_sample(present) for _ in range(400)])
    # Weights of 1/4 + 1 and three of 1/4 share four places. The empty photo keeps its own.
    expected = torch.tensor([2.5, 0.5, 0.5, 0.5, 1])
    torch.testing.assert_close(samples.flatten().bincount() / 400, expected, atol=0.08, rtol=0)
    assert ((samples == 4).sum(dim=1) == 1).all()


@pytest.mark.parametrize(
    "last",
    [
        v1.Resize((5, 70)),
        v1.ToTensor(),
        v1.PILToTensor(),
        v1.Grayscale(),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
        np.array,
    ],
)
def test_a_transform_may_return_any_size_and_type(last):
    photos = TransformedPhotos(greys(4), 32, v1.Compose([v1.RandomInvert(p=1), last]))
    assert sorted(levels(batches(photos, torch.arange(4)))) == [252, 253, 254, 255]


def test_a_transform_is_given_the_upright_original_and_rotates_nothing_twice():
    image, exif, sizes = Image.new("RGB", (60, 40)), Image.Exif(), set()
    image.paste("white", (0, 0, 30, 40))
    exif[0x112] = 6
    image.save("turned.png", exif=exif)
    photos = TransformedPhotos(["turned.png"], 8, lambda photo: sizes.add(photo.size) or photo)
    assert (next(photos.batches([[0]], 0))[0] == photos.pixels(0)).all() and sizes == {(40, 60)}


def noisy(image):
    level = random.randrange(80) + np.random.randint(80) + int(torch.randint(80, ()))
    return image.point(lambda value: (value + level) % 256)


def test_a_transforms_random_numbers_follow_the_seed_and_leave_the_callers_alone():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed_all():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    seed_all()
    expected = draw()
    seed_all()
    photos = TransformedPhotos(greys(1), 8, noisy)
    first, other = (np.array([*photos.batches([[0] * 4] * 2, seed)]) for seed in (1, 2))
    assert draw() == expected
    assert (first == np.array([*photos.batches([[0] * 4] * 2, 1)])).all()
    assert (first != other).any() and (first[0] != first[1]).any()


def test_a_transform_draws_anew_in_each_epoch_and_on_each_rank():
    photos, labels = TransformedPhotos(greys(1) * 8, 32, noisy), torch.arange(8)
    cases = [(0, 1), (0, 1), (0, 2), (1, 1)]
    first, again, *others = (levels(batches(photos, labels, r, 2, epoch=e)) for r, e in cases)
    assert first == again and first not in others


@pytest.mark.parametrize(
    "options, message",
    [
        ({"transform": v1.Compose([v1.ToTensor(), v1.Normalize(0, 1)])}, "Leave out `Normalize`"),
        ({"transform": torch.nn.Sequential(v2.Normalize([0.5], [0.5]))}, "Leave out `Normalize`"),
        ({"transform": lambda image: v1.ToTensor()(image) * 4 - 2}, "floats must be from 0 to 1"),
        ({"transform": v1.FiveCrop(8)}, "must return one image"),
        ({"transform": v1.RandomCrop(5000)}, "failed on a PIL image"),
        ({"transform": [v1.ToTensor()]}, "must be callable"),
        ({"callback": "print"}, "must be a function"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(birds, options, message):
    with pytest.raises(UserError, match=message):
        fgnb.train("baseline", birds, "run", **SMALL, **options)
    assert not Path("run").exists()


def test_a_detector_refuses_what_may_move_pixels(voc):
    for transform in (v2.RandomApply([v2.ColorJitter(0.1), v2.RandomRotation(9)], 0.001), noisy):
        with pytest.raises(UserError, match="`(RandomRotation|noisy)` may move pixels"):
            fgnb.train("repmet-detector", voc, "run", transform=transform, **SMALL)
    assert not Path("run").exists()


def test_a_detector_trains_with_every_option(voc):
    settings = SMALL | narrow("repmet-detector") | OPTIONS | {"recluster": False}
    transform = v2.Compose([v2.Resize(64), v2.RandomGrayscale(), v1.ToTensor()])
    run = fgnb.train("repmet-detector", voc, "run", "quick", transform, **settings)
    assert np.isfinite(run.history["loss"]).all() and run.metrics["photos"] == 16


def scalars(run):
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def test_a_run_with_every_option_resumes_after_its_callback_fails(birds, capsys):
    def train(folder, brightness=0.3, **options):
        steps = [v1.RandomResizedCrop(40), v2.ColorJitter(brightness), v1.Lambda(noisy)]
        options.setdefault("transform", v1.Compose([*steps, v1.ToTensor()]))
        settings = SMALL | OPTIONS | {"epochs": 3, "device": "cpu", "val_share": 0.2}
        return fgnb.train("baseline", birds, folder, **settings, **options)

    def log(row):
        rows.append(dict(row))
        row.clear()
        if len(rows) == 2:
            raise ConnectionError("offline")

    rows, uninterrupted = [], train("uninterrupted")
    with pytest.raises(ConnectionError, match="Epoch 2 is saved"):
        train("run", callback=log, tensorboard=True)
    Path("run/tensorboard/events.out.tfevents.000002").unlink()  # as if killed before writing it
    run = train("run", callback=log, tensorboard=True)
    ours, theirs = (each.folder / "model.safetensors" for each in (run, uninterrupted))
    assert ours.read_bytes() == theirs.read_bytes()
    assert rows == [pytest.approx(row, abs=1e-6) for row in run.history.to_dict("records")]
    assert not (uninterrupted.folder / "tensorboard").exists()
    for each in (run, train("uninterrupted", tensorboard=True)):
        names = sorted(file.name for file in (each.folder / "tensorboard").iterdir())
        assert names == [f"events.out.tfevents.00000{epoch}" for epoch in (1, 2, 3)]
        assert scalars(each).keys() == {"seconds", "loss", "loss_image", "val_top1"}
        for tag, events in scalars(each).items():
            assert [event.step for event in events] == [1, 2, 3]
            values = [event.value for event in events]
            assert values == pytest.approx(each.history[tag].tolist(), abs=1e-5)
    assert "holds this run, finished" in capsys.readouterr().err
    for change in ({"brightness": 0.4}, {"transform": None}):
        with pytest.raises(UserError, match="another transform"):
            train("run", **change)


def test_a_used_transform_is_the_same_and_never_sees_a_scored_photo(birds, capsys, monkeypatch):
    transform = v2.Compose([v2.RandAugment(), v2.RandomHorizontalFlip(), v1.ToTensor()])
    seen, real = [], TransformedPhotos._transformed

    def recording(self, image):
        seen.append(image.tobytes())
        return real(self, image)

    monkeypatch.setattr(TransformedPhotos, "_transformed", recording)
    for _ in range(2):
        run = fgnb.train("baseline", birds, transform=transform, out="run", **SMALL, val_share=0.2)
    assert capsys.readouterr().err.count("holds this run, finished") == 1
    training = run.table("photos").query("split == 'train'")["path"]
    assert set(seen) == {Image.open(birds / path).tobytes() for path in training}


def test_tensorboard_is_asked_for_before_training(birds, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    words = ["train", "baseline", birds, "--out", "run", "--set", "tensorboard=true"]
    assert "pip install tensorboard" in command(*words, *SMALL_FLAGS)[1]
    assert not Path("run").exists()
