"""Tables in memory or on disk: the square 8-bit images that training draws from, and rows of features."""

import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from PIL import Image, ImageOps
from torch import Tensor

from gan.system.console import note, progress
from gan.system.errors import UserError
from gan.system.files import cache_folder

MEMORY_LIMIT = 4 << 30  # bytes, shared by the ranks of one machine
ROWS_LIMIT = 32 << 20


def allocate(shape: tuple[int, ...], dtype: DTypeLike, limit: int) -> NDArray:
    """An empty table. Past `limit` bytes it lies in a nameless file, which vanishes with the process."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size * int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= limit:
        return np.empty(shape, dtype)
    # Not the system's temporary folder, which is often memory too.
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < size:
        raise UserError(
            f"Streaming {shape[0]:,} samples needs {size / 1e9:.2g} GB free in {folder}. "
            "Set XDG_CACHE_HOME to a folder on a larger disk."
        )
    note(f"{shape[0]:,} samples will stream from a temporary file of {size / 1e9:.2g} GB in {folder}.")
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def gather(batches: Iterable[Tensor], most: int) -> NDArray:
    """Up to `most` rows as one table, which takes little memory however many they are."""
    table, count = np.empty(0), 0
    for rows in (batch.cpu().numpy() for batch in batches):
        table = table if count else allocate((most, rows.shape[1]), rows.dtype, ROWS_LIMIT)
        table[count : count + len(rows)] = rows
        count += len(rows)
    return table[:count]


def fitted(image: Image.Image, side: int | None) -> NDArray[np.uint8]:
    """(H, W, 1 or 3): transparency over white and, given a side, the central square resized by Lanczos."""
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    if side:
        image = ImageOps.fit(image, (side, side), Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(image))


def fitted_array(pixels: NDArray[np.uint8], side: int | None) -> NDArray[np.uint8]:
    if pixels.shape[2] != 4 and (side is None or pixels.shape[:2] == (side, side)):
        return pixels
    return fitted(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), side)


def collect(images: Iterable[NDArray[np.uint8]], most: int, side: int, channels: int | None) -> Tensor:
    """Up to `most` fitted images as (N, side, side, C). Unless told, C is 1 if no image has colour."""
    table, count, grey = allocate((most, side, side, 3), np.uint8, MEMORY_LIMIT), 0, channels != 3
    with progress("Reading images", most) as report:
        for image in images:
            if grey and image.shape[2] == 3 and (image != image[..., :1]).any():
                if channels == 1:
                    raise UserError("This run is on grey images, and these have colour.")
                grey = False
            table[count] = image
            count += 1
            report(count, "")
    pixels = torch.from_numpy(table[:count, ..., : 1 if grey else 3])
    return pixels if isinstance(table, np.memmap) else pixels.contiguous()


def digest(rows: Tensor) -> str:
    """Names a data set by its content."""
    content = hashlib.sha256(repr(tuple(rows.shape)).encode())
    for part in rows.split(256):
        content.update(part.contiguous().cpu().numpy().data)
    return content.hexdigest()[:16]
