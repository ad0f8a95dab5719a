"""The user's own images and points, from a folder or an array file."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gan.data import arrays, levels
from gan.data.folder import Folder
from gan.data.levels import Levels, Range
from gan.data.table import fitted_array
from gan.system.errors import UserError

MOST_COORDINATES = 4_096
_BATCH_BYTES = 1 << 20


class ImageStream:
    """At most `most` images, each uint8 (H, W, 1 or 3), read as they are asked for. It runs once."""

    def __init__(self, path: Path, most: int, images: Iterator[NDArray[np.uint8]], darkest: float) -> None:
        self.path, self.most, self._images, self._darkest = path, most, images, darkest

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        count = black = 0
        for image in self._images:
            count, black = count + 1, black + int(image.max() <= self._darkest)
            yield image
        if black > 0.9 * count:
            raise UserError(
                f"The images in {self.path} come out nearly black. {levels.ASK}. "
                "Of a 16-bit colour file only the upper 8 bits are read, so save those as an array."
            )

    def batches(self) -> Iterator[Tensor]:
        for shape, alike in groupby(self, np.shape):
            while batch := list(islice(alike, max(1, _BATCH_BYTES // int(np.prod(shape))))):
                yield torch.from_numpy(np.stack(batch))


def open_images(
    path: Path, side: int | None = None, array: str | None = None, pixel_range: Range | None = None
) -> ImageStream:
    """The images of a folder or an array file: as they are, or cropped and resized to `side`."""
    given = levels.checked(pixel_range)
    if path.is_dir():
        folder = Folder(path, side, given)
        darkest = levels.darkest(given, folder.range_is_applied)
        return ImageStream(path, len(folder.files), folder.images(), darkest)
    values = arrays.read(path, array)
    with arrays.reading(path):
        if values.ndim != 4:
            raise ValueError(f"its array of shape {values.shape} holds points, not images")
        if values.dtype == np.uint8:
            own = levels.BYTES if values.max() > 1 else (0.0, 1.0)
            scale = given if given and levels.suits_bytes(given, values) else own
        else:
            found = [Levels.of(image) for image in values]
            scale = given or levels.find_range(found, values.dtype)
    images = (fitted_array(levels.as_bytes(image, scale), side) for image in values)
    return ImageStream(path, len(values), images, levels.darkest(given, scale == given))


def read_points(path: Path, array: str | None = None, coordinates: int | None = None) -> Tensor:
    """(N, k) in float64."""
    entry = arrays.choose(path, array)
    with arrays.reading(path):
        if len(entry.shape) != 2 or entry.shape[0] < 2 or entry.shape[1] > MOST_COORDINATES:
            raise ValueError(
                f"points are N x k, with N at least 2 and k at most {MOST_COORDINATES:,}, and {entry} is not"
            )
        if coordinates not in (None, entry.shape[1]):
            raise ValueError(f"this run's points have {coordinates} coordinates, unlike {entry}")
        points = np.array(arrays.read(path, array), np.float64, order="C")
        if not np.isfinite(points).all():
            row, column = np.argwhere(~np.isfinite(points))[0]
            raise ValueError(f"it holds NaN or infinite values, the first at [{row}, {column}]")
    return torch.from_numpy(points)
