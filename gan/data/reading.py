"""The flags that settle what a file leaves open."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gan.system.errors import UserError

Range = tuple[float, float]

FLAGS = ("array", "pixel_range", "fourth_channel", "header")


def checked(pixel_range: Range | None) -> Range | None:
    if pixel_range and not 0 < pixel_range[1] - pixel_range[0] < math.inf:
        raise UserError(f"--pixel-range takes two finite values, the lower first, not {pixel_range}.")
    return pixel_range


@dataclass(frozen=True, kw_only=True)
class Reading:
    array: str | None = None
    pixel_range: Range | None = None
    fourth_channel: str | None = None
    header: bool | None = None
    side: str = ""  # -a or -b: how a flag ends that is for one side of gan.score
    run_range: Range | None = None  # that of a run which this other data is compared with

    def __post_init__(self) -> None:
        checked(self.pixel_range)
        if self.fourth_channel not in (None, "alpha", "drop"):
            raise UserError(f"--fourth-channel must be alpha or drop, not '{self.fourth_channel}'.")

    def flags(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: getattr(self, name) for name in FLAGS if getattr(self, name) is not None}


@contextmanager
def blaming(data: object) -> Iterator[None]:
    """Reports what is wrong with a file's content under its name."""
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot take data from {data}: {error}.") from error
