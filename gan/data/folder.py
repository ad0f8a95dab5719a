"""Images from a folder and its subfolders."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from gan.data.levels import Levels, Range, as_bytes, find_range, suits_bytes
from gan.data.table import fitted
from gan.system.console import note, progress, warn
from gan.system.errors import UserError

T = TypeVar("T")

_LARGE = 4_000_000  # pixels; such images are decoded one at a time
_MOST_NAMED = 20
_DRAFT_MARGIN = 4  # JPEG's quick reduction stops this far above the final size, and Lanczos does the rest


class Folder:
    def __init__(self, path: Path, side: int | None, pixel_range: Range | None) -> None:
        self.path, self.side, self.pixel_range = path, side, pixel_range
        self.files = list(_files(path))
        if not self.files:
            raise UserError(f"There are no images in {path}: it holds no files, apart from hidden ones.")
        Image.init()
        self._formats = [
            name for name in Image.OPEN if name != "EPS"
        ]  # Pillow hands EPS to Ghostscript to run
        self._one_large_image = threading.Lock()
        self._ranges = self._find_ranges()
        if pixel_range and not self._ranges:
            decoded = (result for _, result in self._each(self._decode) if not isinstance(result, str))
            if suits_bytes(pixel_range, decoded):
                self._ranges = {"uint8": pixel_range}
        self.range_is_applied = bool(pixel_range and self._ranges)

    def images(self) -> Iterator[NDArray[np.uint8]]:
        skipped = 0
        for path, result in self._each(self._decode):
            if not isinstance(result, str):
                yield result
            elif (skipped := skipped + 1) <= _MOST_NAMED:
                warn(f"Skipping {path}: {result}")
        if skipped == len(self.files):
            raise UserError(
                f"There are no images in {self.path}: none of its {skipped:,} files can be read as one."
            )
        note(f"Read {len(self.files) - skipped:,} images; skipped {skipped:,} files.")

    def _find_ranges(self) -> dict[str, Range]:
        """One range for all the files of each type of value that is wider than a byte."""
        levels: dict[str, list[Levels]] = defaultdict(list)
        with progress("Checking files", len(self.files)) as report:
            for done, (_, result) in enumerate(self._each(self._measure), start=1):
                if isinstance(result, tuple):
                    levels[result[0]].append(result[1])
                report(done, "")
        if self.pixel_range:
            return dict.fromkeys(levels, self.pixel_range)
        try:
            return {dtype: find_range(found, np.dtype(dtype)) for dtype, found in levels.items()}
        except ValueError as error:
            raise UserError(f"Cannot take images from {self.path}: {error}.") from None

    def _measure(self, path: Path) -> tuple[str, Levels] | None:
        with self._open(path) as image:
            return (_dtype(image), Levels.of(np.asarray(image))) if _dtype(image) != "uint8" else None

    def _decode(self, path: Path) -> NDArray[np.uint8]:
        with self._open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            dtype = _dtype(image)
            # Pillow's own conversion clips wide values at 255 instead of scaling them.
            if dtype != "uint8":
                values = np.asarray(image)
                Levels.of(values)  # raises on NaN
                return fitted(Image.fromarray(as_bytes(values, self._ranges[dtype])), self.side)
            pixels = fitted(image, self.side)
            return as_bytes(pixels, self._ranges[dtype]) if dtype in self._ranges else pixels

    @contextmanager
    def _open(self, path: Path) -> Iterator[Image.Image]:
        if not path.is_file():
            raise ValueError("it is a broken link, or not a regular file")
        with path.open("rb") as stream:
            image = Image.open(stream, formats=self._formats)
            large = image.width * image.height > _LARGE
            if large and self.side:
                image.draft(None, (_DRAFT_MARGIN * self.side,) * 2)
                large = image.width * image.height > _LARGE or "progressive" in image.info
            with self._one_large_image if large else nullcontext():
                try:
                    yield image
                finally:
                    image.close()

    def _each(self, action: Callable[[Path], T]) -> Iterator[tuple[Path, T | str]]:
        """Each file with its result, or with why it cannot be read."""

        def attempt(path: Path) -> T | str:
            try:
                return action(path)
            except UnidentifiedImageError:
                return "it is not an image" if path.stat().st_size else "it is empty"
            except MemoryError:
                raise
            except Exception as error:  # decoders report a damaged file with many kinds of error
                return str(error) or type(error).__name__

        size = 256 if self.side else 4
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for start in range(0, len(self.files), size):
                chunk = self.files[start : start + size]
                yield from zip(chunk, pool.map(attempt, chunk), strict=True)


def _dtype(image: Image.Image) -> str:
    if image.mode.startswith("I;16") or (image.mode, image.format) in (("I", "PNG"), ("I", "PPM")):
        return "uint16"
    return {"I": "int32", "F": "float32"}.get(image.mode, "uint8")


def _files(folder: Path) -> Iterator[Path]:
    """In a fixed order, following links once each, and leaving out hidden names and run folders."""
    seen = set()
    for parent, folders, names in os.walk(
        folder, onerror=lambda error: warn(f"Skipping {error.filename}: {error.strerror}"), followlinks=True
    ):
        real = os.path.realpath(parent)
        # A run kept inside the data folder would otherwise feed on its own pictures.
        if real in seen or (
            {"checkpoint.pt", "checkpoint-previous.pt"} & set(names) and "snapshots" in folders
        ):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
