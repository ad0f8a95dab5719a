"""What the readers give: rows of numbers, or a set of images that is read as it is asked for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gan.data.levels import BYTES, Levels, as_bytes, value_type
from gan.data.reading import Range, Reading, blaming
from gan.data.table import fitted_array
from gan.system.console import counted, note
from gan.system.errors import UserError

Pixels = NDArray[np.uint8]  # (H, W, 1 or 3)
Scales = dict[str, Range]  # by type of value

_VALUES_AT_ONCE = 1 << 20


class Rows(NamedTuple):
    values: NDArray  # (N, k), perhaps on disk
    columns: list[str] | None = None


def require_same_columns(first: list[str] | None, second: list[str] | None) -> None:
    for number, (one, other) in enumerate(zip(first or [], second or [], strict=False), start=1):
        if one != other:
            raise UserError(
                f"Column {number} is {one!r} on one side and {other!r} on the other. Make them agree."
            )


def parts(values: NDArray) -> Iterator[NDArray]:
    """An array of any length, in pieces that take little memory."""
    rows = max(1, _VALUES_AT_ONCE // values[0].size)
    return (values[start : start + rows] for start in range(0, len(values), rows))


class ImageSet:
    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self.reading = name, reading
        self.count = 0  # at most: damage may show only on decoding
        self.sizes: set[tuple[int, ...]] = set()  # the shorter side first
        self.wide: dict[str, Levels] = {}  # by type of value, for all but bytes

    def _decoded(self, side: int | None, scales: Scales) -> Iterator[Pixels]:
        raise NotImplementedError

    def images(self, side: int | None = None) -> Iterator[Pixels]:
        """As they are, or cropped and resized to `side`."""
        scales = self.scales()
        if self.reading.pixel_range:
            return self._decoded(side, scales)
        for black, white in (scales[kind] for kind in self.wide):
            note(f"Taking {black:g} as black and {white:g} as white in {self.name}.")
        return self._unless_dark(self._decoded(side, scales))

    def scales(self) -> Scales:
        """--pixel-range is for the values that are wider than a byte, and for bytes if there are none."""
        given, run_range = self.reading.pixel_range, self.reading.run_range
        if given and not self.wide and (given[0] < 0 or given[1] > 255):
            raise UserError(
                f"--pixel-range {given[0]:g} {given[1]:g} does not fit the 8-bit images of {self.name}. "
                "Of a 16-bit colour file only the upper 8 bits are read, so save those as an array."
            )
        if given:
            return {"uint8": BYTES} | dict.fromkeys(self.wide or ["uint8"], given)
        if run_range and self.wide:
            raise self._ask(f"the run's own data has the range {run_range[0]:g} to {run_range[1]:g}")
        return {"uint8": BYTES} | {kind: self._plain(levels) for kind, levels in self.wide.items()}

    def _measure(self, values: NDArray) -> None:
        kind = value_type(values.dtype)
        levels = self.wide.get(kind) or Levels(kind)
        levels.add(values)
        self.wide[kind] = levels

    def _unless_dark(self, images: Iterator[Pixels]) -> Iterator[Pixels]:
        """Bytes are judged on their way, which saves decoding them twice."""
        levels = Levels("uint8")
        for image in images:
            levels.add(image)
            yield image
        if not levels.plain_range():
            raise self._ask("its images come out nearly black")

    def _plain(self, levels: Levels) -> Range:
        if found := levels.plain_range():
            return found
        raise self._ask(f"its values run from {levels.low:g} to {levels.high:g}, and fill no usual range")

    def _ask(self, cause: str) -> UserError:
        both = ", or those of both sides as --pixel-range" * bool(self.reading.side)
        return UserError(
            f"The scale of {self.name} is not plain: {cause}. "
            f"Give its black and white as --pixel-range{self.reading.side} LOW HIGH{both}."
        )


class ArraySet(ImageSet):
    def __init__(self, name: str, reading: Reading, values: NDArray) -> None:
        """`values` is (N, H, W, 1, 3 or 4), perhaps on disk."""
        super().__init__(name, reading)
        self.values = values[..., :3] if reading.fourth_channel == "drop" else values
        self.count, self.sizes = len(values), {tuple(sorted(values.shape[1:3]))}
        if values.dtype != np.uint8:
            with blaming(name):
                for part in counted("Checking values", len(values), parts(self.values)):
                    self._measure(part[..., :3])

    def _decoded(self, side: int | None, scales: Scales) -> Iterator[Pixels]:
        scale = scales[value_type(self.values.dtype)]
        unsaid = self.values.shape[3] == 4 and not self.reading.fourth_channel
        if unsaid and any(as_bytes(part[..., 3], scale).min() < 255 for part in parts(self.values)):
            raise UserError(
                f"The fourth channel of {self.name} is not opaque. Give --fourth-channel alpha if it is "
                "transparency, or --fourth-channel drop to leave it out."
            )
        return (fitted_array(as_bytes(image, scale), side) for image in self.values)
