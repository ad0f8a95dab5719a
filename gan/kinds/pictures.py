"""Sheets of images and rows of panels, as PNG files."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def png(pixels: NDArray[np.uint8]) -> bytes:
    """Of (H, W, 1 or 3)."""
    content = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(content, "PNG")
    return content.getvalue()


def tile(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Images (n, side, side, C) as one near-square sheet, with white gaps."""
    count, side = pixels.shape[:2]
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.pad(pixels, ((0, rows * columns - count), (1, 1), (1, 1), (0, 0)), constant_values=255)
    sheet = cells.reshape(rows, columns, side + 2, side + 2, -1).swapaxes(1, 2)
    return sheet.reshape(rows * (side + 2), columns * (side + 2), -1)


def picture(draw: Callable[[Axes, NDArray], None], step: int, view: NDArray) -> bytes:
    """A PNG of one view. A sheet of images keeps its own pixels."""
    return png(view) if view.dtype == np.uint8 else panels(draw, {step: view})


def panels(draw: Callable[[Axes, NDArray], None], views: dict[int, NDArray]) -> bytes:
    """One column for each step, over a legend of whatever `draw` labels."""
    from matplotlib.figure import Figure  # slow to import, and --help does without it

    inches, margin = 5.0 if len(views) == 1 else 2.6, 0.35
    height = inches + 2 * margin
    figure = Figure(figsize=(inches * max(len(views), 1.1), height))
    figure.subplots_adjust(
        left=0.01, right=0.99, bottom=margin / height, top=1 - margin / height, wspace=0.04
    )
    for axes, (step, view) in zip(
        figure.subplots(1, len(views), squeeze=False)[0], views.items(), strict=True
    ):
        axes.set(title=f"step {step:,}", xticks=[], yticks=[], aspect="equal")
        draw(axes, view)
    handles, labels = axes.get_legend_handles_labels()
    if labels:
        figure.legend(
            handles, labels, loc="lower center", ncols=3, frameon=False, fontsize=8, markerscale=1.5
        )
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return content.getvalue()
