"""Small trainers, and readers for what runs leave behind."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import torch

from gan.config import Config
from gan.data.images import Images
from gan.data.points import Points
from gan.presets import PRESETS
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


def small_trainer(method, family="mlp", device=CPU, **choices):
    data, network, side = FAMILIES[family]
    settings = asdict(PRESETS[data, network]) | {"image_size": side, "batch_size": 4} | choices
    config = Config(data=data, network=network, method=method, **settings)
    if side is None:
        return Trainer(config, Points(data, 0, device), device)
    random = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (50, side, side, 3), dtype=torch.uint8, generator=random)
    return Trainer(config, Images(pixels, device, config.pixel_noise), device)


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


def writable_mnist(data_dir):
    """A data root in the current folder, where torchvision can unpack the archives."""
    raw = Path("store", "MNIST", "raw")
    raw.mkdir(parents=True)
    for archive in (data_dir / "MNIST" / "raw").glob("*.gz"):
        (raw / archive.name).symlink_to(archive)
    return Path("store")


class Trap:
    """Unpickling this creates the file `code-ran`."""

    def __reduce__(self):
        return Path.touch, (Path("code-ran"),)
