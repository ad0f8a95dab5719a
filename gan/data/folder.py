"""Images from a folder and its subfolders. Each is decoded once, before training starts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from gan.data.table import allocate, as_bytes, square_rgb
from gan.system.console import progress, say, warn
from gan.system.errors import UserError

_CHUNK = 256
_NEARLY_BLACK = 16  # what 12 bits of 16 come to, out of 255


def read_folder(folder: Path, side: int) -> NDArray[np.uint8]:
    paths = list(_files(folder))
    if not paths:
        raise UserError(f"There are no images in {folder}: it holds no files, apart from hidden ones.")
    Image.init()
    formats = [name for name in Image.OPEN if name != "EPS"]  # Pillow hands EPS to Ghostscript to run
    table, count = allocate(len(paths), side), 0
    with ThreadPoolExecutor() as pool, progress("Reading images", len(paths)) as report:
        for start in range(0, len(paths), _CHUNK):
            chunk = paths[start : start + _CHUNK]
            for path, result in zip(chunk, pool.map(lambda p: _decode(p, side, formats), chunk), strict=True):
                if isinstance(result, str):
                    warn(f"Skipping {path}: {result}")
                else:
                    table[count] = result
                    count += 1
            report(start + len(chunk), "")
    if not count:
        raise UserError(
            f"There are no images in {folder}: none of its {len(paths):,} files can be read as one."
        )
    if all(image.max() <= _NEARLY_BLACK for image in table[:count]):
        raise UserError(
            f"Every image in {folder} is nearly black. If they are 16-bit files with 8 to 12 bits in use, "
            "scale them to the full range."
        )
    say(f"Read {count:,} images at {side} x {side} pixels; skipped {len(paths) - count:,} files.")
    return table[:count]


def _files(folder: Path) -> Iterator[Path]:
    """In a fixed order, following links once each, and leaving out hidden names and run folders."""
    seen = set()
    for parent, folders, names in os.walk(
        folder, onerror=lambda error: warn(f"Skipping {error.filename}: {error.strerror}"), followlinks=True
    ):
        real = os.path.realpath(parent)
        # A run kept inside the data folder would otherwise feed on its own pictures.
        if real in seen or ("checkpoint.pt" in names and "snapshots" in folders):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _decode(path: Path, side: int, formats: list[str]) -> NDArray[np.uint8] | str:
    """The image, or why it cannot be read."""
    try:
        if not path.is_file():
            return "it is a broken link, or not a regular file"
        with Image.open(path, formats=formats) as opened:
            image = ImageOps.exif_transpose(opened)
        # Pillow's own conversion clips these modes at 255 instead of scaling them.
        if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
            image = Image.fromarray((np.asarray(image).clip(0, 65_535) / 257).round().astype(np.uint8))
        elif image.mode == "F":
            image = Image.fromarray(as_bytes(np.asarray(image)))
        return square_rgb(image, side)
    except UnidentifiedImageError:
        return "it is not an image" if path.stat().st_size else "it is empty"
    except Exception as error:  # decoders report a damaged file with many kinds of error
        return str(error) or type(error).__name__
