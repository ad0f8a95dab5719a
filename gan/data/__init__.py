"""Training data, by the name or path that `--data` takes."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from gan.config import Config, locate_data
from gan.data import published
from gan.data.archive import read_archive
from gan.data.draws import Source
from gan.data.folder import read_folder
from gan.data.images import Images, StackedDigits
from gan.data.points import Points
from gan.data.table import resized
from gan.presets import NAMED_DATA
from gan.system.runtime import Runtime


def load_source(config: Config, runtime: Runtime) -> Source:
    if config.is_points:
        return Points(config.data, config.seed, runtime.device)
    if config.data == "stacked-mnist":
        return StackedDigits(published.on_every_rank(published.mnist, runtime.data_root)[0], runtime.device)
    return Images(load_pixels(config, runtime.data_root), runtime.device, config.pixel_noise)


def load_pixels(config: Config, data_root: Path) -> Tensor:
    """All the images of a colour data set at the run's size: (N, side, side, 3) uint8."""
    side = config.sample_shape[-1]
    if config.data in NAMED_DATA:
        images = published.on_every_rank(published.COLOUR_SETS[config.data], data_root)
        return torch.from_numpy(resized(images, side))
    path = Path(locate_data(config.data))
    return torch.from_numpy(read_folder(path, side) if path.is_dir() else resized(read_archive(path), side))
