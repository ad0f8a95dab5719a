"""Data as people have it: named sets, folders and archives."""

import io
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
from gan.data.points import MIXTURES
from gan.kinds import kind_of
from gan.presets import OWN_IMAGES, OWN_POINTS, PRESETS
from gan.system.errors import UserError
from gan.system.runtime import Runtime
from gan.training.trainer import Trainer
from tests.gan.builders import CPU, load, read_log, writable_mnist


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
        (lambda p: {"cats": p, "dogs": p}, r"--array. It holds cats \(12, 8, 8, 3\), dogs"),
        (lambda p: {"images": p.reshape(12, -1)}, r"shape \(12, 192\)"),
        (lambda p: {"images": p[0]}, r"shape \(8, 8, 3\)"),
        (lambda p: {"images": p[:0]}, "is empty"),
        (lambda p: {"images": (p - p.mean()) / p.std()}, r"values run from -1\.\d+ to 1\.\d+.*--pixel-range"),
        (lambda p: {"images": np.where(p > 9, p, np.nan)}, "NaN"),
        (lambda p: {"images": p.astype(object)}, "object, not real numbers"),
        (lambda p: {"images": p.astype(str)}, "not real numbers"),
    ],
)
def test_archives_that_cannot_be_understood_name_the_cause(make, cause, pixels):
    np.savez("a.npz", **make(pixels))
    with pytest.raises(UserError, match=cause):
        load("a.npz")


def test_a_cut_off_archive_is_named(own):
    Path("own.npz").write_bytes(Path("own.npz").read_bytes()[:500])
    with pytest.raises(UserError, match=r"own\.npz is not a complete"):
        load("own.npz")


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
        "empty.png: it is empty",
        "notes.txt: it is not an image",
        "cut.jpg: image file is truncated",
    ):
        assert f"my [bold]photos/{line}" in before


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
    assert isinstance(table.allocate(12, 8), np.memmap)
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


@pytest.fixture
def published(data_dir, monkeypatch):
    """Real MNIST. torchvision checks md5 sums, so the other loaders are stood in for, over real images."""
    from torchvision import datasets

    def stand_in(name, archive, axes, **wanted):
        def loader(root, download, **options):
            assert options == wanted
            return SimpleNamespace(data=np.load(data_dir / archive)["images"][:100].transpose(axes))

        monkeypatch.setattr(datasets, name, loader)

    stand_in("CIFAR10", "cifar10_10k.npz", (0, 1, 2, 3), train=True)
    stand_in("CIFAR100", "cifar100_1k.npz", (0, 1, 2, 3), train=True)
    stand_in("STL10", "stl10_128.npz", (0, 3, 1, 2), split="unlabeled")
    return Runtime(data_root=writable_mnist(data_dir))


def test_stl10_is_upright_and_resized_by_lanczos(published, data_dir):
    first = np.load(data_dir / "stl10_128.npz")["images"][0]
    np.testing.assert_array_equal(load("stl10", 96)[0], first)
    np.testing.assert_array_equal(
        load("stl10", 48)[0], Image.fromarray(first).resize((48, 48), Image.Resampling.LANCZOS)
    )


@pytest.mark.parametrize(
    ("data", "network"),
    [pytest.param(*key, marks=[pytest.mark.slow] if "resnet" in key[1] else []) for key in PRESETS],
)
def test_every_preset_trains(published, data_dir, data, network):
    np.save("points.npy", np.load(data_dir / "mixed_units.npz")["breast_cancer"])
    data = {OWN_IMAGES: str(data_dir / "cifar100_1k.npz"), OWN_POINTS: "points.npy"}.get(data, data)
    kind = kind_of(configure(data, network, batch_size=2), published)
    source, config = kind.load(), kind.config
    trainer = Trainer(config, source, CPU)
    assert trainer.draws.real().shape == (2, *config.sample_shape)
    first, second = trainer.advance(), trainer.advance()
    assert 0 < second["bures"] <= 4
    assert second["discriminator"] != first["discriminator"]
    assert trainer.is_finite()
