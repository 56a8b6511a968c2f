"""The one decoder, on photos as people have them."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

import fgnb
from fgnb import UserError
from fgnb.data.copies import drop_unreadable
from fgnb.data.finding import find_photos
from fgnb.data.photos import Named, Trimmed, read_photo
from fgnb.data.sources import open_data
from fgnb.data.toy import toy


@pytest.fixture
def grey():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 10), np.uint8))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "gif"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "tif"), ("RGB", "bmp")]
    + [("I;16", "png"), ("I;16", "tif")],
)
def test_one_picture_in_many_forms(grey, mode, suffix):
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    (deep if mode == "I;16" else grey.convert(mode)).save(f"a.{suffix}")
    assert read_photo(f"a.{suffix}").image.tobytes() == grey.convert("RGB").tobytes()


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_come_upright(grey, orientation, suffix):
    tags = grey.getexif()
    tags[274] = orientation
    grey.save(
        f"a.{suffix}", exif=tags, quality=100, lossless=True
    ) if suffix != "tif" else grey.save("a.tif", exif=tags)
    upright, photo = ImageOps.exif_transpose(grey), read_photo(f"a.{suffix}")
    assert photo.size == photo.image.size == ((6, 10) if orientation > 4 else (10, 6))
    np.testing.assert_allclose(np.asarray(photo.image, int)[..., 0], np.asarray(upright), atol=3)


def test_transparency_shows_white():
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save("a.png")
    assert read_photo("a.png").image.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("cache_gib", [0, 1])
def test_every_unreadable_photo_is_named(birds, cache_gib):
    folder = shutil.copytree(birds, Path("data")) / "007"
    (folder / "cut.jpg").write_bytes((folder / "000.jpg").read_bytes()[:3000])
    (folder / "empty.jpg").touch()
    with pytest.raises(UserError, match=r"(?s)cut\.jpg.*empty\.jpg"):
        fgnb.train("baseline", "data", "run", cache_gib=cache_gib)


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
@pytest.mark.parametrize("suffix", ["HEIC", "avif"])
def test_phone_formats_come_upright_and_only_once(orientation, suffix):
    bird, tags = read_photo(toy().files[0]).image.crop((0, 0, 256, 192)), Image.Exif()
    tags[274] = orientation
    bird.save(f"a.{suffix}", exif=tags.tobytes(), quality=95)
    bird.save("a.png", exif=tags)
    photo, expected = read_photo(f"a.{suffix}"), read_photo("a.png")
    assert photo.size == expected.size == ((192, 256) if orientation > 4 else (256, 192))
    assert np.abs(np.asarray(photo.image, int) - np.asarray(expected.image)).mean() < 3


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    Path("a.heic").write_text("no decoder knows this")
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    with pytest.raises(UserError, match="`heic` extra"):
        read_photo("a.heic")


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "xBGR".encode("utf-16-be"))
    for used, colour in [(profile, (255, 0, 0)), (swapped, (0, 0, 255)), (b"broken", (255, 0, 0))]:
        Image.new("RGB", (2, 2), "red").save("a.png", icc_profile=used)
        assert read_photo("a.png").image.getpixel((0, 0)) == pytest.approx(colour, abs=2)


def test_arrays_and_float_files_give_the_same_pixels(grey):
    levels, expected = np.asarray(grey), grey.convert("RGB").tobytes()
    Image.fromarray(levels / np.float32(255)).save("a.tif")
    opaque = np.dstack([levels, levels, levels, np.full_like(levels, 255)])
    for form in ["a.tif", levels[..., None], levels / 255, levels * np.uint16(257), opaque]:
        assert read_photo(form).image.tobytes() == expected


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("uint16", 256), ("int32", 1), ("int32", 256), ("float32", 1), ("float32", 1 / 255)],
)
def test_deep_files_in_any_usual_range(grey, dtype, scale):
    Image.fromarray((np.asarray(grey, float) * scale).astype(dtype)).save("a.tif")
    assert read_photo("a.tif").image.tobytes() == grey.convert("RGB").tobytes()


@pytest.mark.parametrize(
    "values",
    [np.int32([0, 2**30]), np.int32([-1000, 400]), np.float32([0, 4095]), np.float32([0, 7])]
    + [np.float32([0, np.nan])],
)
def test_values_that_are_no_brightness_are_refused(values):
    Image.fromarray(values[None]).save("a.tif")
    with pytest.raises(UserError, match="a.tif: its values are from"):
        read_photo("a.tif")


@pytest.mark.parametrize(
    ("scales", "refused"),
    [([256, 200, 8], 0), ([16, 16, 4], 3), ([1, 1, 1], 3), ([64, 60, 8], 3), ([256, 16, 8], 2)],
)
def test_16_bit_photos_keep_one_scale_and_a_dim_set_is_refused(grey, scales, refused):
    for number, scale in enumerate(scales):
        (file := Path("data", str(number), "a.tif")).parent.mkdir(parents=True)
        Image.fromarray(levels := (np.asarray(grey, np.uint16) - number) % 256 * scale).save(file)
        assert np.array_equal(np.asarray(read_photo(file).image)[..., 0], levels >> 8)
    _, failures = drop_unreadable(open_data("data"))
    assert len(failures) == refused and all("white is 65535" in each for each in failures)


def test_a_12_bit_photo_is_refused_when_it_comes_alone(grey):
    levels = np.asarray(grey, np.uint16) * 16
    for photo in (levels, Image.fromarray(levels)):
        with pytest.raises(UserError, match="16 bits and is nearly black"):
            read_photo(photo)


def test_12_bit_colour_is_refused_since_pillow_drops_its_low_bytes():
    def read(level):
        chunks = [b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)]
        chunks += [b"IDAT" + zlib.compress(struct.pack(">B3H", 0, level, 0, 0)), b"IEND"]
        body = b"".join((len(x) - 4).to_bytes(4) + x + zlib.crc32(x).to_bytes(4) for x in chunks)
        Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
        return read_photo(Named("a.png", Path("a.png"))).image.getpixel((0, 0))

    assert read(65535) == (255, 0, 0)
    with pytest.raises(UserError, match="16 bits and is nearly black"):
        read(4095)


@pytest.mark.parametrize("suffix", ["ppm", "PGM", "jp2", "tga", "pcx"])
def test_any_format_that_pillow_reads_is_a_photo(grey, suffix, tmp_path):
    grey.save(f"a.{suffix}")
    Path("weights.h5").touch()
    assert find_photos(tmp_path) == [f"a.{suffix}"]
    assert read_photo(f"a.{suffix}").image.tobytes() == grey.convert("RGB").tobytes()


def test_a_large_jpeg_is_decoded_small():
    Image.new("RGB", (4000, 3000)).save("a.jpg")
    image, size = read_photo("a.jpg", at_least=256)
    assert (image.size, size) == ((500, 375), (4000, 3000))


def test_a_200_megapixel_photo_is_read():
    Image.new("L", (16320, 12240)).save("a.jpg")
    assert read_photo("a.jpg", at_least=256).size == (16320, 12240)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("side", "cause"),
    [
        (22_000, "484 megapixels, and only a JPEG"),
        (23_000, "more than 500 megapixels"),
        (100_000, "more than 500 megapixels"),
    ],
)
def test_a_photo_above_the_limit_is_refused_from_its_header(side, cause):
    Image.new("RGBA", (1, 1)).save("a.png")
    content = Path("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    Path("a.png").write_bytes(content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:])
    with pytest.raises(UserError, match=f"a.png: it has {cause}"):
        read_photo("a.png")


@pytest.mark.parametrize("at_least", [None, 100])
def test_a_banner_is_cut_off(at_least):
    plane = Image.new("L", (1000, 660), 255)
    plane.paste(0, (0, 640, 1000, 660))
    plane.save("a.jpg")
    image, size = read_photo(Trimmed(Path("a.jpg"), 20), at_least)
    assert size == (1000, 640) and np.asarray(image).min() > 240


@pytest.mark.filterwarnings("ignore:Truncated File Read", "ignore:Corrupt EXIF")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "gif", "bmp", "heic"])
def test_a_damaged_file_is_read_or_named(suffix):
    read_photo(toy().files[0]).image.resize((64, 64)).save(f"a.{suffix}")
    content, rng = Path(f"a.{suffix}").read_bytes(), np.random.default_rng(0)
    for end in rng.integers(0, len(content) // 2, 10):
        Path(f"b.{suffix}").write_bytes(content[:end])
        with pytest.raises(UserError, match=f"b.{suffix}"):
            read_photo(f"b.{suffix}")
