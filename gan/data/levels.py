"""Which values mean black and white. They follow from the type of value, and any doubt is refused."""

import math

import numpy as np
from numpy.typing import NDArray

from gan.data.reading import Range

BYTES = (0.0, 255.0)
RANGES: dict[str, list[Range]] = {
    "bool": [(0, 1)],
    "uint8": [BYTES],
    "uint16": [(0, 65_535)],
    "integer": [BYTES],
    "float": [(0, 1), (-1, 1), BYTES],
}
LEAST_USE = 0.05  # the share of the non-zero values that must use a range: more than outliers make


def value_type(dtype: np.dtype) -> str:
    return dtype.name if dtype.name in RANGES else "float" if dtype.kind == "f" else "integer"


class Levels:
    """A running count of how the values of one type use each range that it may have."""

    def __init__(self, kind: str) -> None:
        self.kind, self.low, self.high, self.non_zero = kind, math.inf, -math.inf, 0
        self.using = dict.fromkeys(RANGES[kind], 0)

    def add(self, values: NDArray) -> None:
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            raise ValueError("it holds NaN or infinite values")
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.non_zero += int(np.count_nonzero(values))
        for black, white in self.using:
            # A signed range shows in clearly negative values, and any other in values that are not dark.
            telling = values < black / 2 if black else values > white / 16
            self.using[black, white] += int(np.count_nonzero(telling))

    def plain_range(self) -> Range | None:
        """The first range that holds every value to half a grey level, if the values use it."""
        for (black, white), using in self.using.items():
            if max(black - self.low, self.high - white) <= (white - black) / 510:
                # 14 bits of 16, or percentages, fit a range and leave its upper half empty.
                reaches = self.kind == "uint8" or self.high > (black + white) / 2
                return (black, white) if reaches and using > LEAST_USE * self.non_zero else None
        return None


def as_bytes(image: NDArray, pixel_range: Range) -> NDArray[np.uint8]:
    if image.dtype == np.uint8 and pixel_range == BYTES:
        return image
    black, white = pixel_range
    values = image.astype(np.promote_types(image.dtype, np.float32))
    values -= black
    values *= 255 / (white - black)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
