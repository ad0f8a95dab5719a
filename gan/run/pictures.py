"""Scatter plots, sample grids and the progress figure."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from gan.config import Config
from gan.data.points import MIXTURES

PANELS = 6


def picture_count(config: Config) -> int:
    return 3_000 if config.is_points else 64


def tile(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Images (n, side, side, 3) as one near-square sheet, with white gaps."""
    count, side = pixels.shape[:2]
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.pad(pixels, ((0, rows * columns - count), (1, 1), (1, 1), (0, 0)), constant_values=255)
    sheet = cells.reshape(rows, columns, side + 2, side + 2, 3).swapaxes(1, 2)
    return sheet.reshape(rows * (side + 2), columns * (side + 2), 3)


def draw_panels(path: Path, config: Config, panels: dict[int, NDArray]) -> None:
    """One column for each step: points over the true distribution (the paper's Figure 1), or a sheet."""
    inches = 5.0 if len(panels) == 1 else 2.6
    figure = Figure(figsize=(inches * len(panels), inches + 0.3))
    figure.subplots_adjust(left=0.01, right=0.99, bottom=0.01, top=inches / (inches + 0.3), wspace=0.04)
    columns = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (step, content) in zip(columns, panels.items(), strict=True):
        axes.set(title=f"step {step:,}", xticks=[], yticks=[], aspect="equal")
        if config.is_points:
            mixture = MIXTURES[config.data]
            reach = 1.3 * float(mixture.means.max())
            # True points lie below and are wider, so that a missed mode shows as green with no blue in it.
            axes.scatter(*mixture.sample(3_000, seed=0).numpy().T, s=30, c="#8fd694", linewidths=0)
            axes.scatter(*content.T, s=3, c="#1450a0", alpha=0.5, linewidths=0)
            axes.set(xlim=(-reach, reach), ylim=(-reach, reach))
        else:
            axes.imshow(content)
    figure.savefig(path, dpi=110)


def draw_samples(path: Path, config: Config, step: int, samples: NDArray) -> None:
    if config.is_points:
        draw_panels(path, config, {step: samples})
    else:
        Image.fromarray(tile(samples)).save(path)


def draw_progress(path: Path, config: Config, snapshots: dict[int, Path]) -> None:
    """Up to six snapshots from first to last, closer together early on, when most changes."""
    steps = sorted(snapshots)
    if len(steps) > PANELS:
        places = [max(i, round((len(steps) - 1) * (i / (PANELS - 1)) ** 2)) for i in range(PANELS)]
        steps = [steps[place] for place in places]
    read = np.load if config.is_points else _read_sheet
    draw_panels(path, config, {step: read(snapshots[step]) for step in steps})


def _read_sheet(path: Path) -> NDArray[np.uint8]:
    with Image.open(path) as sheet:
        return np.asarray(sheet)
