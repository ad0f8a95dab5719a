"""Data as people have it: named sets, folders and archives."""

import functools
import io
import shutil
import sys
import zipfile
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from gan.config import configure
from gan.data import table
from gan.data.draws import Draws
from gan.data.images import ImageSource, StackedSource, from_pixels, to_pixels
from gan.data.own import open_data
from gan.data.points import MIXTURES
from gan.data.reading import Reading
from gan.kinds import kind_of
from gan.presets import OWN_IMAGES, OWN_POINTS, PRESETS
from gan.system.errors import UserError
from gan.system.runtime import Runtime
from gan.training.trainer import Trainer
from tests.gan.builders import CPU, as_files, load, read_log


def test_the_mixtures_are_the_papers():
    ring, grid = MIXTURES["ring"], MIXTURES["grid"]
    assert (ring.sigma, grid.sigma) == (0.01, 0.05)
    assert sorted(map(tuple, grid.means.tolist())) == [
        (x, y) for x in range(-4, 5, 2) for y in range(-4, 5, 2)
    ]
    wanted = 2.5 * np.exp(2j * np.pi * np.arange(8) / 8)
    np.testing.assert_allclose(torch.view_as_complex(ring.means), wanted, atol=1e-6)


def test_pixels_map_to_the_unit_range_and_back():
    levels = torch.arange(256, dtype=torch.uint8)
    assert from_pixels(levels)[[0, -1]].tolist() == [-1, 1]
    assert to_pixels(from_pixels(levels)).equal(levels)


def test_pixel_noise_is_one_level_wide():
    source = ImageSource(torch.full((3, 32, 32, 3), 100, dtype=torch.uint8), CPU, pixel_noise=True)
    levels = Draws(source, 256, 100, 0, CPU).real() * 127.5 + 127.5
    assert (levels.min().item(), levels.max().item()) == pytest.approx((99.5, 100.5), abs=1e-3)


def test_stacked_digits_are_independent_and_fresh_at_every_step():
    digits = torch.arange(10, dtype=torch.uint8)[:, None, None].expand(10, 28, 28)
    draws, seen = Draws(StackedSource(digits, CPU), 256, 100, 0, CPU), set()
    for step in range(50):
        draws.seek(step)
        seen |= set(map(tuple, to_pixels(draws.real()[..., 0, 0]).tolist()))
    assert len(seen) == 1000


ARCHIVES = {
    "another key": lambda p: {"arr_0": p, "labels": np.arange(len(p))},
    "images among others": lambda p: {"images": p, "masks": p[..., 0]},
    "keras": lambda p: {"x_test": p[:3], "x_train": p, "y_train": np.eye(12)},
    "medmnist": lambda p: {"val_images": p[:3], "train_images": p, "train_masks": p[..., 0]},
    "object labels": lambda p: {"x": p, "names": np.array([{}], dtype=object)},
    "channels first": lambda p: {"x": p.transpose(0, 3, 1, 2)},
    "column-major": lambda p: {"x": np.asfortranarray(p)},
    "int64": lambda p: {"x": p.astype(np.int64)},
    "uint16": lambda p: {"x": p.astype(np.uint16) * 257},
    "0 to 255 in floats": lambda p: {"x": p.astype(np.float32)},
    "0 to 1": lambda p: {"x": p / 255},
    "0 to 1 in float16": lambda p: {"x": (p / 255).astype(np.float16)},
    "-1 to 1": lambda p: {"x": p / 127.5 - 1},
    "opaque alpha": lambda p: {"x": np.pad(p, ((0, 0), (0, 0), (0, 0), (0, 1)), constant_values=255)},
}


@pytest.mark.parametrize("form", ARCHIVES)
def test_archives_in_other_forms_give_the_same_images(form, pixels):
    np.savez_compressed("a.npz", **ARCHIVES[form](pixels))
    np.testing.assert_array_equal(load("a.npz"), pixels)


@pytest.mark.parametrize("shape", [(12, 8, 8), (12, 8, 8, 1), (12, 1, 8, 8)])
def test_grey_archives_have_one_channel(shape, pixels):
    np.savez("a.npz", pixels[..., 0].reshape(shape))
    np.testing.assert_array_equal(load("a.npz"), pixels[..., :1])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: {"cats": p, "dogs": p}, r"--array NAME. It holds cats \(12, 8, 8, 3\), dogs"),
        (lambda p: {"training": p, "testing": p[:3]}, "--array NAME"),
        (lambda p: {"x": p, "y": np.eye(12)}, "--array NAME"),
        (lambda p: {"images": p.reshape(12, -1)}, r"shape \(12, 192\)"),
        (lambda p: {"images": p[0]}, r"shape \(8, 8, 3\)"),
        (lambda p: {"images": p[:0]}, "is empty"),
        (lambda p: {"images": (p - p.mean()) / p.std()}, r"values run from -1\.\d+ to 1\.\d+.*--pixel-range"),
        (lambda p: {"images": np.where(p > 9, p, np.nan)}, "NaN"),
        (lambda p: {"images": p.astype(object)}, "Object arrays"),
        (lambda p: {"images": p.astype(str)}, "not real numbers"),
    ],
)
def test_archives_that_cannot_be_understood_name_the_cause(make, cause, pixels):
    np.savez("a.npz", **make(pixels))
    with pytest.raises(UserError, match=cause):
        load("a.npz")


@pytest.mark.parametrize("ending", ["npz", "zip"])
def test_a_cut_off_archive_is_named(own, ending):
    Path(f"own.{ending}").write_bytes(Path("own.npz").read_bytes()[:500])
    with pytest.raises(UserError, match=rf"own\.{ending}: it is not a complete"):
        load(f"own.{ending}")


def odd_folder():
    """Nine spellings of a picture that is dark above and light below, and three files that are none."""
    grey = np.repeat([60, 200], 20 * 40).reshape(40, 40).astype(np.uint8)
    rgb, folder = Image.fromarray(grey).convert("RGB"), Path("my [bold]photos")
    (folder / "nested" / "deeper").mkdir(parents=True)
    rgb.save(folder / "nested" / "deeper" / "plain.png")
    rgb.resize((131, 90), Image.Resampling.NEAREST).save(folder / "wide.JPG", quality=98)
    Image.fromarray(grey).save(folder / "grey.bmp")
    rgb.convert("RGBA").save(folder / "alpha.png")
    rgb.quantize(4).save(folder / "palette.gif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep.png")
    Image.fromarray(grey.astype(np.float32) / 255).save(folder / "float.tif")
    rgb.convert("CMYK").save(folder / "print.jpeg", quality=98)
    exif = Image.Exif()
    exif[0x0112] = 6
    rgb.rotate(90).save(folder / "phone é.jpg", exif=exif, quality=98)
    (folder / "empty.png").touch()
    (folder / "notes.txt").write_text("holiday")
    (folder / ".DS_Store").write_text("hidden")
    whole = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(whole, "JPEG")
    (folder / "cut.jpg").write_bytes(whole.getvalue()[:1200])
    (folder / "nested" / "loop").symlink_to(folder.resolve())
    return folder, np.asarray(rgb.resize((8, 8), Image.Resampling.LANCZOS))


def test_odd_images_are_converted():
    folder, wanted = odd_folder()
    np.testing.assert_allclose(load(folder).astype(int), np.stack([wanted[..., :1]] * 9), atol=3)


def test_unreadable_files_are_named_before_training(run):
    output = run("train --image-size 8 --batch-size 4 --steps 2 --no-score --data", odd_folder()[0])
    before = output[: output.index("Training")]
    for line in (
        "empty.png: it is not an image",
        "notes.txt: it is not an image",
        "cut.jpg: image file is truncated",
    ):
        assert f"my [bold]photos/{line}" in before


def test_a_broken_image_is_named_ahead_of_captions(run, pixels):
    as_files(pixels.repeat(5, 0), ending="jpg")
    for number in range(60):
        Path(f"set/{number:02d}.txt").write_text("a caption")
    Path("set/57.jpg").write_bytes(Path("set/57.jpg").read_bytes()[:-20])
    output = run("train --data set --image-size 8 --batch-size 4 --steps 1 --no-score")
    assert "set/57.jpg: image file is truncated" in output.split("Skipping")[1]
    assert "Read 59 images; skipped 61 files" in output


def test_a_zip_gives_the_images_of_its_folder_in_their_order(pixels):
    for part, folder in zip(np.split(pixels, 3), ("set", "set/00000", "set/00000 b"), strict=True):
        as_files(part, folder)
    Path("set/dataset.json").write_text("{}")
    with zipfile.ZipFile(shutil.make_archive("set", "zip", "set"), "a") as archive:
        archive.write("set/00.png", "__MACOSX/._00.png")
    np.testing.assert_array_equal(load("set.zip"), pixels)
    np.testing.assert_array_equal(load("set"), pixels)


@pytest.mark.parametrize("data", ["set", "set.zip"])
@pytest.mark.parametrize("ending", ["tif", "png", "gif"])
def test_every_page_is_an_image(pixels, ending, data):
    first, *rest = map(Image.fromarray, pixels)
    as_files(pixels[:1])
    first.save(f"set/stack.{ending}", save_all=True, append_images=rest)
    shutil.make_archive("set", "zip", "set")
    np.testing.assert_array_equal(load(data), [pixels[0], *pixels])


def test_one_tiff_is_a_set_whose_pages_share_a_scale(pixels):
    first, *rest = map(Image.fromarray, (pixels[..., 0] / 255).astype(np.float32))
    first.save("stack.tiff", save_all=True, append_images=rest, compression="tiff_lzw")
    np.testing.assert_array_equal(load("stack.tiff"), pixels[..., :1])


@pytest.mark.parametrize("form", ["MPO", "TIFF"])
def test_a_preview_is_no_page(pixels, form):
    first, preview = map(Image.fromarray, pixels[:2])
    Path("set").mkdir()
    first.save("set/photo", form, save_all=True, append_images=[preview], tiffinfo={254: 1})
    assert (Image.open("set/photo").n_frames, len(load("set"))) == (2, 1)


@pytest.mark.parametrize("fourth", [0, 90])
def test_a_fourth_channel_that_is_not_opaque_needs_its_flag(pixels, fourth):
    values = np.pad(pixels, ((0, 0), (0, 0), (0, 0), (0, 1)), constant_values=255)
    values[5:, ..., 3] = fourth
    np.save("a.npy", values)
    with pytest.raises(UserError, match="--fourth-channel alpha"):
        load("a.npy")
    np.testing.assert_array_equal(load("a.npy", fourth_channel="drop"), pixels)
    over_white = 255 - (255.0 - pixels) * values[..., 3:] / 255
    np.testing.assert_allclose(load("a.npy", fourth_channel="alpha"), over_white, atol=1)


@pytest.mark.parametrize(
    "wrap", [lambda t: t, lambda t: {"step": 3, "samples": t.half(), "labels": torch.arange(12)}]
)
def test_a_pt_holds_images_too(pixels, wrap):
    torch.save(wrap(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255), "a.pt")
    np.testing.assert_array_equal(load("a.pt"), pixels)


@pytest.mark.parametrize("name", ["a.h5", "a.tar.gz", "a.xlsx", "a.png", "a"])
def test_any_other_format_is_named_as_unsupported(run, name):
    Path(name).write_bytes(b"something")
    if name == "a.xlsx":
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("xl/workbook.xml", "")
    assert f"{name} is not supported. Give a folder" in run(f"train --data {name}", status=1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and Linux's limit on private memory")
def test_an_npy_larger_than_memory_streams(pixels):
    import resource

    np.lib.format.open_memmap("big.npy", "w+", np.uint8, (200_000_000, 8, 8, 3))[:12] = pixels
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (30 << 30, before[1]))
    try:
        images = open_data(Path("big.npy"), Reading())
        np.testing.assert_array_equal(list(islice(images.images(), 12)), pixels)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
        Path("big.npy").unlink()
    assert images.count == 200_000_000


def test_transparency_becomes_white():
    Path("f").mkdir()
    Image.new("RGBA", (8, 8), (9, 9, 9, 0)).save("f/clear.png")
    assert (load("f") == 255).all()


def test_a_run_inside_the_data_folder_is_not_read_as_data(run, pixels):
    Image.fromarray(pixels[0]).save("only.png")
    run("train --data . --image-size 8 --batch-size 4 --steps 1 --no-score")
    np.testing.assert_array_equal(load("."), pixels[:1])


@pytest.mark.parametrize("content", [[], ["a.txt"]])
def test_a_folder_without_images_names_the_cause_and_leaves_no_run(run, content):
    Path("f").mkdir()
    for name in content:
        Path("f", name).write_text("text")
    assert "There are no images in" in run("train --data f --out r", status=1)
    assert not Path("r").exists()


def test_five_images_train_at_batch_256(run, pixels):
    np.savez("five.npz", pixels[:5])
    run("train --data five.npz --image-size 8 --steps 2 --out r --no-score")
    assert read_log("r")[-1]["step"] == 2


def test_a_large_folder_streams_from_disk_with_the_same_result(run, monkeypatch):
    folder, _ = odd_folder()
    options = "train --image-size 8 --batch-size 4 --steps 3 --no-score"
    run(f"{options} --out memory --data", folder)
    monkeypatch.setattr(table, "MEMORY_LIMIT", 100)
    assert "stream from a temporary file" in run(f"{options} --out disk --data", folder)
    assert isinstance(table.allocate((12, 9), np.uint8, 100), np.memmap)
    assert read_log("disk") == read_log("memory")
    assert not list(Path("cache", "bures-ops").iterdir())


@pytest.mark.parametrize(
    ("data", "file"),
    [
        ("cifar10", "cifar-10-python.tar.gz"),
        ("cifar100", "cifar-100-python.tar.gz"),
        ("stl10", "stl10_binary.tar.gz"),
        ("stacked-mnist", "MNIST/raw/t10k-labels-idx1-ubyte.gz"),
    ],
)
def test_a_failed_download_says_which_file_to_put_where(run, data, file):
    output = run(f"train --data {data} --data-root store", status=1)
    assert "no network in tests" in output
    assert f"{Path(file).name} at store/{file}" in output
    assert not Path("runs").exists()


@functools.cache
def first_images(archive):
    return np.load(archive)["images"][:20].copy()


@pytest.fixture
def published(data_dir, mnist_root, monkeypatch):
    """A few real images in place of each data set."""
    from torchvision import datasets

    def stand_in(name, archive, axes, **wanted):
        def loader(root, download, **options):
            assert options == wanted
            return SimpleNamespace(data=first_images(data_dir / archive).transpose(axes))

        monkeypatch.setattr(datasets, name, loader)

    digits = datasets.MNIST(mnist_root, train=False, download=True)
    digits.data = digits.data[:20]
    monkeypatch.setattr(datasets, "MNIST", lambda *_, **__: digits)
    stand_in("CIFAR10", "cifar10_10k.npz", (0, 1, 2, 3), train=True)
    stand_in("CIFAR100", "cifar100_1k.npz", (0, 1, 2, 3), train=True)
    stand_in("STL10", "stl10_128.npz", (0, 3, 1, 2), split="unlabeled")
    return Runtime(data_root=mnist_root)


def test_stl10_is_upright_and_resized_by_lanczos(published, data_dir):
    first = np.load(data_dir / "stl10_128.npz")["images"][0]
    np.testing.assert_array_equal(load("stl10", 96)[0], first)
    np.testing.assert_array_equal(
        load("stl10", 48)[0], Image.fromarray(first).resize((48, 48), Image.Resampling.LANCZOS)
    )


@pytest.mark.parametrize(("data", "network"), PRESETS)
def test_every_preset_trains(published, data_dir, data, network):
    np.save("images.npy", first_images(data_dir / "cifar100_1k.npz"))
    np.save("points.npy", np.load(data_dir / "mixed_units.npz")["breast_cancer"])
    data = {OWN_IMAGES: "images.npy", OWN_POINTS: "points.npy"}.get(data, data)
    kind = kind_of(configure(data, network, batch_size=2), published)
    source, config = kind.load(), kind.config
    trainer = Trainer(config, source, CPU)
    assert trainer.draws.real().shape == (2, *config.sample_shape)
    first, second = trainer.advance(), trainer.advance()
    assert 0 < second["bures"] <= 4
    assert second["discriminator"] != first["discriminator"]
    assert trainer.is_finite()
