"""A set of images gets one scale, whatever its files and their outliers."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gan.data.own import open_images
from gan.system.errors import UserError
from tests.gan.builders import load, peak_megabytes, read_json, saved

QUICK = "--image-size 8 --batch-size 4 --steps 1 --no-score"


def stored(images, form):
    """As an array file, or as a folder of files with the ending `form`."""
    if form == "npy":
        np.save("set.npy", images)
        return "set.npy"
    Path("set").mkdir()
    for number, image in enumerate(images):
        if image.dtype == np.int16:
            signed = {339: 2}  # TIFF's SampleFormat
            Image.fromarray(image.view(np.uint16)).save(f"set/{number:02d}.{form}", tiffinfo=signed)
        else:
            Image.fromarray(image).save(f"set/{number:02d}.{form}")
    return "set"


@pytest.mark.parametrize("form", ["tif", "npy"])
@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_signed_images_share_one_scale(form, dtype):
    images = np.stack([20 * np.random.default_rng(s).standard_normal((32, 32)) + 100 for s in range(40, 44)])
    images[2:, :4, :4] = 900
    images = images.astype(dtype)
    np.testing.assert_allclose(load(stored(images, form), 32)[..., 0], images / 900 * 255, atol=0.501)


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1 / 127.5, -1)])
def test_a_dark_or_bright_float_file_takes_the_scale_of_its_set(factor, offset):
    levels = np.arange(64, dtype=np.float32).reshape(8, 8)
    images = np.stack([4 * levels, levels // 63, 192 + levels, 3 * levels])
    np.testing.assert_array_equal(load(stored(images * factor + offset, "tif"))[..., 0], images)


@pytest.mark.parametrize("form", ["png", "npy"])
@pytest.mark.parametrize("hot", [0, 1, 20])
def test_twelve_bit_data_is_refused_whatever_its_hot_pixels(run, form, hot):
    images = np.random.default_rng(0).integers(0, 4096, (20, 8, 8), dtype=np.uint16)
    images[:hot, 3, 3] = 65_535
    data = stored(images, form)
    assert "--pixel-range" in run(f"train --data {data} {QUICK} --out r", status=1)
    wanted = (images / 4095 * 255).clip(0, 255)
    np.testing.assert_allclose(load(data, pixel_range=(0, 4095))[..., 0], wanted, atol=0.501)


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


def test_overshoot_keeps_the_range_and_an_unclear_range_is_refused():
    def loaded(*values):
        return load(stored(np.resize(values, (1, 9, 9)), "npy"), 9).flatten()[:3].tolist()

    assert loaded(-0.07, 0.2, 1.1) == loaded(-1.05, -0.6, 1.0) == [0, 51, 255]
    with pytest.raises(UserError, match=r"from -0\.25 to 1"):
        loaded(-0.25, 1.0)


def test_a_run_names_its_array_and_keeps_the_choices(run, pixels):
    standardised = (pixels - 127.5) / 50
    np.savez("a.npz", x_train=standardised, x_test=standardised[:5])
    assert "Taking x_train (12, 8, 8, 3)" in run(f"train --data a.npz {QUICK} --pixel-range -2.55 2.55")
    run(f"train --data a.npz {QUICK} --array x_test --pixel-range -2.55 2.55 --out r")
    assert "Taking x_test" in run("train --resume --out r --steps 2 --no-score")
    assert read_json("r/config.json")["pixel_range"] == [-2.55, 2.55]
    assert "now gives 12" in run("train --resume --out r --array x_train --no-score", status=1)
    np.testing.assert_array_equal(load("a.npz", pixel_range=(-2.55, 2.55)), pixels)
    assert "no array 'x'. It holds x_train" in run("train --data a.npz --array x", status=1)


@pytest.mark.parametrize("form", ["zip", "npz", "folder"])
def test_a_message_stays_short_however_many_files_there_are(run, pixels, form):
    if form == "zip":
        with zipfile.ZipFile("many.zip", "w") as archive:
            for number in range(3_000):
                archive.writestr(f"{number}.png", b"")
    elif form == "npz":
        np.savez("many.npz", *[pixels[:1]] * 3_000)
    else:
        Path("many.folder").mkdir()
        for number in range(3_000):
            Path(f"many.folder/{number}.txt").touch()
    lines = run(f"train --data many.{form}", status=1).splitlines()
    assert len(lines) <= (40 if form == "folder" else 1)
    assert max(map(len, lines)) < 500


def test_images_stream_at_their_own_sizes(pixels):
    stored(pixels[:3], "png")
    Image.fromarray(pixels[3, :, :6, 0]).save("set/03.png")
    first, second = open_images(Path("set")).batches()
    np.testing.assert_array_equal(first, pixels[:3])
    np.testing.assert_array_equal(second, pixels[3:4, :, :6, :1])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("form", "most"), [("jpg", 100), ("bmp", 400)])
def test_large_photos_take_little_memory(form, most):
    Path("set").mkdir()
    photo = Image.linear_gradient("L").resize((8_000, 6_000), Image.Resampling.NEAREST).convert("RGB")
    photo.save(f"set/0.{form}")
    for number in range(1, 4):
        Path(f"set/{number}.{form}").symlink_to(f"0.{form}")
    setup = "import numpy, pathlib; from gan.data.own import open_images"
    work = "numpy.save('small', list(open_images(pathlib.Path('set'), 32)))"
    assert peak_megabytes(setup, work) < most
    np.testing.assert_allclose(np.load("small.npy")[:, :, 5, 0], [np.arange(32) * 8 + 3.5] * 4, atol=2)


@pytest.mark.parametrize("form", ["png", "npy"])
@pytest.mark.parametrize("wide", [(0, 4095), (0, 65_535), (-1, 1), (0, 1), (0, 10)])
def test_a_range_for_wider_values_leaves_bytes_as_they_are(pixels, form, wide):
    np.testing.assert_array_equal(load(stored(pixels, form), pixel_range=wide), pixels)


@pytest.mark.parametrize("form", ["png", "npy"])
def test_a_range_for_bytes_stretches_them_and_upper_bytes_are_refused(pixels, form):
    data = stored(pixels // 4, form)
    np.testing.assert_array_equal(load(data, pixel_range=(0, 51)), (pixels // 4).clip(0, 51) * 5)
    with pytest.raises(UserError, match="upper 8 bits"):
        load(data, pixel_range=(0, 16_383))


@pytest.mark.usefixtures("extractor")
def test_a_runs_range_does_not_darken_other_data(run, pixels):
    np.save("wide.npy", pixels.astype(np.uint16) * 16)
    run(f"train --data wide.npy {QUICK} --pixel-range 0 4080 --samples 8 --out r")
    run(f"evaluate r --data {stored(pixels, 'png')}")
    assert read_json("r/scores.json")["data_digest"] == saved("r")["data_digest"]


@pytest.mark.parametrize("form", ["tif", "npy"])
@pytest.mark.parametrize("outlier", [32_767, 20_000, -32_768])
def test_one_pixel_does_not_set_the_scale_of_signed_images(form, outlier):
    images = np.random.default_rng(0).integers(0, 4096, (20, 8, 8), dtype=np.int16)
    images[0, 3, 3] = outlier
    data = stored(images, form)
    with pytest.raises(UserError, match="--pixel-range"):
        load(data)
    wanted = (images / 4095 * 255).clip(0, 255)
    np.testing.assert_allclose(load(data, pixel_range=(0, 4095))[..., 0], wanted, atol=0.501)
