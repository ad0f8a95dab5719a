"""A set of images gets one scale, whatever its files and their outliers."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gan.system.errors import UserError
from tests.gan.builders import as_files, load, peak_megabytes, read_json, saved

QUICK = "--image-size 8 --batch-size 4 --steps 1 --no-score"


def stored(images, form):
    """As an array file, or as a folder of files with the ending `form`."""
    if form != "npy":
        return as_files(images, ending=form)
    np.save("set.npy", images)
    return "set.npy"


def assert_needs_its_range(data, images, black, white):
    with pytest.raises(UserError, match="--pixel-range LOW HIGH"):
        load(data)
    wanted = ((images - float(black)) / (white - black) * 255).clip(0, 255)
    np.testing.assert_allclose(load(data, pixel_range=(black, white))[..., 0], wanted, atol=0.501)


UNIT = np.random.default_rng(0).random((20, 8, 8), np.float32)


@pytest.mark.parametrize("form", ["tif", "npy"])
@pytest.mark.parametrize(
    ("images", "outlier", "black", "white"),
    [
        pytest.param((120 + 135 * UNIT) / 127.5 - 1, None, -1, 1, id="light in -1 to 1"),
        pytest.param(UNIT - 0.5, None, -0.5, 0.5, id="centred"),
        pytest.param(5 * UNIT - 2.5, None, -2.5, 2.5, id="standardised"),
        *(pytest.param(UNIT, v, 0, 1, id=f"one pixel at {v}") for v in (-0.45, -1, -0.07, 1.1, 200)),
        *(((4095 * UNIT).astype(np.int16), v, 0, 4095) for v in (None, 32_767, -32_768)),
        pytest.param((16_383 * UNIT).astype(np.uint16), None, 0, 16_383, id="14 bits"),
        pytest.param(100 * UNIT, None, 0, 100, id="percentages"),
        ((900 * UNIT).astype(np.int32), None, 0, 900),
    ],
)
def test_a_scale_that_is_not_plain_is_asked_for_and_obeyed(form, images, outlier, black, white):
    images = images.copy()
    images[0, 3, 3] = outlier or images[0, 3, 3]
    assert_needs_its_range(stored(images, form), images, black, white)


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1 / 127.5, -1)])
def test_a_dark_or_bright_float_file_takes_the_scale_of_its_set(factor, offset):
    levels = np.arange(64, dtype=np.float32).reshape(8, 8)
    images = np.stack([4 * levels, levels // 63, 192 + levels, 3 * levels])
    np.testing.assert_array_equal(load(stored(images * factor + offset, "tif"))[..., 0], images)


@pytest.mark.parametrize("form", ["png", "npy"])
@pytest.mark.parametrize("hot", [0, 1, 20])
def test_twelve_bit_data_is_refused_whatever_its_hot_pixels(form, hot):
    images = (4095 * UNIT).astype(np.uint16)
    images[:hot, 3, 3] = 65_535
    assert_needs_its_range(stored(images, form), images, 0, 4095)


@pytest.mark.parametrize("form", ["png", "npy"])
def test_nearly_black_bytes_need_a_range_too(form):
    images = np.random.default_rng(0).integers(0, 16, (20, 8, 8), dtype=np.uint8)
    images[0, 3, 3] = 255
    data = stored(images, form)
    with pytest.raises(UserError, match=r"nearly black.*--pixel-range"):
        load(data)
    np.testing.assert_array_equal(load(data, pixel_range=(0, 15))[..., 0], images.clip(0, 15) * 17)
    with pytest.raises(UserError, match="upper 8 bits"):
        load(data, pixel_range=(0, 4095))


def test_sparse_masks_are_not_taken_for_dark_data():
    masks = np.zeros((5, 32, 32), np.float32)
    masks[:, 3, 3:6] = 1
    np.testing.assert_array_equal(load(stored(masks, "npy"), 32)[..., 0], 255 * masks)


def test_rounding_does_not_leave_a_range():
    np.testing.assert_allclose(load(stored(UNIT / UNIT.max() * 1.001, "npy"))[..., 0], 255 * UNIT, atol=1)


def test_a_run_names_its_array_and_keeps_the_choices(run, pixels):
    standardised = (pixels - 127.5) / 50
    np.savez("a.npz", x_train=standardised, x_test=standardised[:5])
    assert "Taking x_train (12, 8, 8, 3)" in run(f"train --data a.npz {QUICK} --pixel-range -2.55 2.55")
    run(f"train --data a.npz {QUICK} --array x_test --pixel-range -2.55 2.55 --out r")
    assert "Taking x_test" in run("train --resume --out r --steps 2 --no-score")
    assert read_json("r/config.json")["pixel_range"] == [-2.55, 2.55]
    assert "now gives 12" in run("train --resume --out r --array x_train --no-score", status=1)
    np.testing.assert_array_equal(load("a.npz", pixel_range=(-2.55, 2.55)), pixels)
    assert "no array 'x' of images or points. It holds x_train" in run(
        "train --data a.npz --array x", status=1
    )


@pytest.mark.parametrize("form", ["zip", "npz", "folder"])
def test_a_message_stays_short_however_many_files_there_are(run, pixels, form):
    if form == "zip":
        with zipfile.ZipFile("many.zip", "w") as archive:
            for number in range(300):
                archive.writestr(f"{number}.png", b"")
    elif form == "npz":
        np.savez("many.npz", *[pixels[:1]] * 300)
    else:
        Path("many.folder").mkdir()
        for number in range(300):
            Path(f"many.folder/{number}.txt").touch()
    lines = run(f"train --data many.{form}", status=1).splitlines()
    assert len(lines) <= (1 if form == "npz" else 30)
    assert max(map(len, lines)) < 500


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("form", "most"), [("jpg", 100), ("bmp", 400)])
def test_large_photos_take_little_memory(form, most):
    Path("set").mkdir()
    photo = Image.linear_gradient("L").resize((8_000, 6_000), Image.Resampling.NEAREST).convert("RGB")
    photo.save(f"set/0.{form}")
    for number in range(1, 4):
        Path(f"set/{number}.{form}").symlink_to(f"0.{form}")
    setup = "import numpy, pathlib; from gan.data.own import Reading, open_data"
    work = "numpy.save('small', list(open_data(pathlib.Path('set'), Reading()).images(32)))"
    assert peak_megabytes(setup, work) < most
    np.testing.assert_allclose(np.load("small.npy")[:, :, 5, 0], [np.arange(32) * 8 + 3.5] * 4, atol=2)


@pytest.mark.parametrize("form", ["png", "npy"])
def test_a_range_is_obeyed_for_bytes_or_refused_if_they_cannot_have_it(pixels, form):
    data = stored(pixels, form)
    for white in (1, 51):
        np.testing.assert_array_equal(
            load(data, pixel_range=(0, white)), pixels.clip(0, white) * (255 // white)
        )
    for wide in ((0, 4095), (-1, 1)):
        with pytest.raises(UserError, match="does not fit the 8-bit images"):
            load(data, pixel_range=wide)


def test_among_bytes_a_range_is_for_the_wider_files(pixels):
    grey = pixels[..., 0]
    data = stored([*grey[:6], *grey[6:].astype(np.uint16) * 16], "png")
    np.testing.assert_array_equal(load(data, pixel_range=(0, 4080))[..., 0], grey)


@pytest.mark.usefixtures("extractor")
def test_a_runs_range_does_not_darken_other_data(run, pixels):
    np.save("wide.npy", pixels.astype(np.uint16) * 16)
    run(f"train --data wide.npy {QUICK} --pixel-range 0 4080 --samples 8 --out r")
    run(f"evaluate r --data {stored(pixels, 'png')}")
    assert read_json("r/scores.json")["data_digest"] == saved("r")["data_digest"]


@pytest.mark.usefixtures("extractor")
@pytest.mark.parametrize("line", ["evaluate r --data {}", "score {} r"])
def test_other_wide_data_is_not_given_another_scale_than_the_runs(run, pixels, line):
    np.save("own.npy", pixels.astype(np.uint16) * 64)
    np.save("other.npy", pixels[::-1].astype(np.uint16) * 64)
    run(f"train --data own.npy {QUICK} --pixel-range 0 16320 --samples 8 --out r")
    assert "has the range 0 to 16320" in run(line.format("other.npy"), status=1)
    run(line.format("other.npy --pixel-range 0 16320"))
    Path("own.npy").rename("moved.npy")
    run("evaluate r --data moved.npy")
    assert read_json("r/scores.json")["data_digest"] == saved("r")["data_digest"]
