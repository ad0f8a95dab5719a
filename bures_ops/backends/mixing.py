"""The numbers from which every solver makes the K of `geometry/leftover.py`, so that they pair alike."""

from typing import Any

# A deviation is stretched before it is rounded to a power of 2, so that no round variance is a tie.
UNIT_STRETCH = 1.05


def angle(row: Any, column: Any) -> Any:
    """Its sine is that entry of K at unit deviations. Both count from 1, and are numbers or tensors."""
    return row * (column * column + 0.5) * 2**0.5
