"""Which values mean black and white. A set of images gets one answer, so its images stay comparable."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gan.system.console import note, warn
from gan.system.errors import UserError

Range = tuple[float, float]

BYTES = (0.0, 255.0)
NEARLY_BLACK = 1 / 16  # what 12 bits of 16 come to
ASK = "Give the values of black and white as --pixel-range LOW HIGH"


class Levels(NamedTuple):
    """One image's extremes, and the same without the outer 1%, where hot and dead pixels lie."""

    low: float
    dark: float
    bright: float
    high: float

    @classmethod
    def of(cls, image: NDArray) -> Levels:
        low, high = float(image.min()), float(image.max())
        if not math.isfinite(high - low):
            raise ValueError("it holds NaN or infinite values")
        stride = max(1, min(image.shape[:2]) // 64)
        values = np.sort(image[::stride, ::stride], axis=None)
        outer = max(1, len(values) // 100)
        return cls(low, float(values[outer % len(values)]), float(values[~outer % len(values)]), high)


def checked(pixel_range: Range | None) -> Range | None:
    if pixel_range and not 0 < pixel_range[1] - pixel_range[0] < math.inf:
        raise UserError(f"--pixel-range takes two finite values, the lower first, not {pixel_range}.")
    return pixel_range


def find_range(levels: Sequence[Levels], dtype: np.dtype) -> Range:
    """The range that a set of images plainly has. Raises ValueError if it has none."""
    lows, darks, brights, highs = np.array(levels).T
    low, high = lows.min(), highs.max()
    found = f"its values run from {low:g} to {high:g}"
    # Resampling overshoots a little, so a slightly negative value does not mean the range -1 to 1.
    if low >= -0.1 and high <= (1.2 if dtype.kind == "f" else 1):
        black, white = 0.0, 1.0
    elif -1.2 <= low <= -0.4 and high <= 1.2:
        black, white = -1.0, 1.0
    # Below 32 the values are more likely standardised or scaled features than very dark pictures.
    elif low >= 0 and 32 <= high < 255.5:
        black, white = BYTES
    elif dtype.kind == "u" and dtype.itemsize == 2:
        black, white = 0.0, 65_535.0
    elif dtype.kind == "i" and high - low >= 32:  # instruments write signed integers, in no agreed range
        black, white = min(low, 0.0), high
        # The extremes set this scale, so a few hot or dead pixels would squeeze all the others.
        if 0 < brights.max() - darks.min() <= (high - low) / 4:
            raise ValueError(f"{found}, but nearly all from {darks.min():g} to {brights.max():g}. {ASK}")
    else:
        raise ValueError(f"{found}, not 0 to 255, 0 to 1 or -1 to 1. {ASK}")
    dark, bright = np.quantile(darks, 0.1, method="higher"), np.quantile(brights, 0.9, method="lower")
    # A sparse mask is flat apart from its outliers, and those are its content.
    if 0 < bright - (dark if dark < bright else black) <= NEARLY_BLACK * (white - black):
        raise ValueError(
            f"{found}, but nearly all from {dark:g} to {bright:g}, so on a scale of {black:g} to {white:g} "
            f"the images would be nearly black or blank. {ASK}"
        )
    note(f"Taking {black:g} as black and {white:g} as white; --pixel-range changes that.")
    return black, white


def suits_bytes(pixel_range: Range, images: Iterable[NDArray[np.uint8]]) -> bool:
    """Whether a given range is for these 8-bit images. It may be meant for wider ones beside them."""
    black, white = pixel_range
    if black >= 0 and white <= 255:
        # A range such as 0 to 1 lies within that of bytes too, but would turn ordinary pictures white.
        beyond = [Levels.of(image).bright > 4 * white for image in islice(images, 256)]
        if 2 * sum(beyond) <= len(beyond):
            return True
    warn(f"--pixel-range {black:g} {white:g} does not fit these 8-bit images, so they are taken as they are.")
    return False


def darkest(pixel_range: Range | None, applied: bool) -> float:
    """The level that an image must pass so as not to count as nearly black."""
    if applied:
        return 1  # someone who states the range may well have dark images, but never black ones
    # 16-bit colour files are read as their upper bytes, which such a range would leave this dark.
    upper_byte = pixel_range[1] / 256 if pixel_range and pixel_range[1] < 2**15 else 0
    return max(256 * NEARLY_BLACK, upper_byte)


def as_bytes(image: NDArray, pixel_range: Range) -> NDArray[np.uint8]:
    if image.dtype == np.uint8 and pixel_range == BYTES:
        return image
    black, white = pixel_range
    values = image.astype(np.promote_types(image.dtype, np.float32))
    values -= black
    values *= 255 / (white - black)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
