"""The table of square RGB images that training draws from, in memory or on disk."""

from __future__ import annotations

import os
import shutil
import tempfile

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from gan.system.console import progress, say
from gan.system.errors import UserError
from gan.system.files import cache_folder

MEMORY_LIMIT = 4 << 30  # bytes, shared by the ranks of one machine


def allocate(count: int, side: int) -> NDArray[np.uint8]:
    """An empty table. A large one is mapped from a nameless file, which vanishes with the process."""
    shape, size = (count, side, side, 3), count * side * side * 3
    if size * int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= MEMORY_LIMIT:
        return np.empty(shape, np.uint8)
    # Not the system's temporary folder, which is often memory too.
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < size:
        raise UserError(
            f"Streaming {count:,} images needs {size / 1e9:.1f} GB free in {folder}. "
            "Set XDG_CACHE_HOME to a folder on a larger disk."
        )
    say(f"{count:,} images will stream from a temporary file of {size / 1e9:.1f} GB in {folder}.")
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, np.uint8, "w+", shape=shape)


def square_rgb(image: Image.Image, side: int) -> NDArray[np.uint8]:
    """Transparency over white, the central square, and a Lanczos resize."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.LANCZOS))


def resized(images: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """A table from grey, RGB or RGBA images with their channels last."""
    if images.shape[1:] == (side, side, 3):
        return np.ascontiguousarray(images)
    table = allocate(len(images), side)
    with progress("Resizing", len(images)) as report:
        for row, image in enumerate(images):
            table[row] = square_rgb(Image.fromarray(image), side)
            report(row + 1, "")
    return table


def as_bytes(values: NDArray) -> NDArray[np.uint8]:
    """Pixel values in any of the usual ranges, as 0 to 255. Raises ValueError for any other range."""
    if values.dtype.kind not in "buif":
        raise ValueError(f"its values are {values.dtype}, not real numbers")
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinite values")
    # Resampling overshoots a little, so a slightly negative value does not mean the range -1 to 1.
    if low >= -0.1 and high <= (1.001 if values.dtype.kind != "f" else 1.2):
        offset, scale = 0, 255.0
    elif -1.2 <= low <= -0.4 and high <= 1.2:
        offset, scale = 1, 127.5
    elif values.dtype == np.uint8:
        return values
    # Below 32 the values are more likely standardised or scaled features than very dark pictures.
    elif low >= 0 and 32 <= high < 255.5:
        offset, scale = 0, 1.0
    elif low >= 0 and values.dtype.kind == "u" and values.dtype.itemsize == 2 and high > 255:
        if high < 4096:
            raise ValueError(f"its 16-bit values end at {high:g}; scale 10- or 12-bit data to 0 to 1")
        offset, scale = 0, 1 / 257
    else:
        raise ValueError(f"its values run from {low:g} to {high:g}, not 0 to 255, 0 to 1 or -1 to 1")
    result = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), 256):
        part = values[start : start + 256].astype(np.float32)
        result[start : start + 256] = ((part + offset) * scale).round().clip(0, 255)
    return result
