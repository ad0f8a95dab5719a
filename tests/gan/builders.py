"""Small trainers, and readers for what runs leave behind."""

import json
import lzma
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from gan.config import configure
from gan.data.images import ImageSource
from gan.kinds import kind_of
from gan.networks import dcgan, resnet
from gan.system.runtime import Runtime
from gan.training.trainer import Trainer

CPU = torch.device("cpu")
_PATH = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
CHILD_ENVIRONMENT = os.environ | {
    "PYTHONPATH": _PATH,
    "OMP_NUM_THREADS": "1",
    "NO_COLOR": "1",
    "TERM": "dumb",
}
FAMILIES = {
    "mlp": ("grid", "mlp", None),
    "mnist": ("stacked-mnist", "conv2", 28),
    "dcgan": ("cifar10", "dcgan", 8),
    "resnet": ("cifar10", "resnet", 8),
}


def narrow_networks(patch):
    """The same layers, with a sixteenth of the channels or fewer."""
    for name, layout in dcgan.LAYOUTS.items():
        widths = {
            part: tuple(w // 16 for w in getattr(layout, part)) for part in ("generator", "discriminator")
        }
        patch.setitem(dcgan.LAYOUTS, name, layout._replace(**widths))
    patch.setattr(resnet, "WIDTH", 8)
    patch.setattr(resnet._conv3, "__defaults__", (8,))


def small_trainer(method, family="mlp", device=CPU, **choices):
    data, network, side = FAMILIES[family]
    config = configure(data, network).changed(method=method, image_size=side, **{"batch_size": 4} | choices)
    if side is None:
        return Trainer(config, kind_of(config, Runtime(device)).load(), device)
    random = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (50, side, side, config.channels), dtype=torch.uint8, generator=random)
    return Trainer(config, ImageSource(pixels, device, config.pixel_noise), device)


def load(data, side=8, **choices):
    """The table that a run would train on."""
    return kind_of(configure(str(data), image_size=side, **choices), Runtime()).real.numpy()


def given(pixels):
    """Samples for a kind's measures."""
    return lambda count: iter([torch.as_tensor(pixels[:count])])


class Projection(torch.nn.Module):
    """An extractor whose features and logits are the first ten values, and which counts its images."""

    num_features = 10

    def __init__(self):
        super().__init__()
        self.scale, self.seen = torch.nn.Buffer(torch.ones(())), 0

    def forward(self, images):
        self.seen += len(images)
        return (self.scale * images.flatten(1)[:, :10].double(),) * 2


def flat_weights(network):
    return torch.cat([p.detach().flatten() for p in network.parameters()])


def saved(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_log(folder, name="log.jsonl"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def assert_same_run(a, b):
    first, second = saved(a), saved(b)
    for part in ("step", "networks", "optimizers"):
        torch.testing.assert_close(first[part], second[part], rtol=0, atol=0)
    assert Path(a, "log.jsonl").read_bytes() == Path(b, "log.jsonl").read_bytes()


def stored_run(version):
    """Makes `r` a run of 3 steps as that format wrote it. Its tensors are coarse so that they compress."""
    Path("r").mkdir()
    packed = Path(__file__).with_name(f"version-{version}.pt.xz")  # never remake these
    Path("r/checkpoint.pt").write_bytes(lzma.decompress(packed.read_bytes()))
    return saved("r")


def as_files(images, folder="set", ending="png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        signed = {"tiffinfo": {339: 2}} if image.dtype == np.int16 else {}  # TIFF's SampleFormat
        Image.fromarray(image.view(np.uint16) if signed else image).save(
            f"{folder}/{number:02d}.{ending}", **signed
        )
    return folder


class Trap:
    """Unpickling this creates the file `code-ran`."""

    def __reduce__(self):
        return Path.touch, (Path("code-ran"),)


def as_version(version, folder, **settings):
    """Rewrite a run's checkpoint with the keys of format version 1 or 2."""
    state = saved(folder)
    config = state["config"] | {"weight": None, "critic_steps": None} | state["config"]["options"] | settings
    new = {"options", "channels", "array", "pixel_range", "fourth_channel", "header", "ema", "init"}
    old = {key: state[key] for key in ("step", "networks", "optimizers", "window", "setup")}
    old["config"] = {name: value for name, value in config.items() if name not in new}
    old["images"] = config["image_size"] and state["data_count"]
    torch.save(old | {"format_version": version}, Path(folder, "checkpoint.pt"))


def peak_megabytes(setup, work):
    """How far `work` raises the peak memory of a fresh Python that has run `setup`."""
    peak = "int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    program = f"import re\n{setup}\nbefore = {peak}\n{work}\nprint(({peak} - before) // 1024)"
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=child_environment()
    )
    assert result.returncode == 0, result.stderr
    return int(result.stdout.split()[-1])


def child_environment():
    """With the test's own cache folders."""
    return CHILD_ENVIRONMENT | {name: os.environ[name] for name in ("XDG_CACHE_HOME", "TORCH_HOME")}
