"""The training loss's memory, and how its time and memory grow."""

from collections.abc import Callable
from typing import Any

import bures_ops

from .. import cases
from ..cases import Case
from ..contests import OURS
from ..tables import Row
from ..timing import forward_backward, interleaved
from . import memory

# Ten times the rows, the features and the number of problems.
GROWTH = (
    (Case(256, 128), Case(2560, 128)),
    (Case(256, 4096), Case(2560, 4096)),
    (Case(256, 128), Case(256, 1280)),
    (Case(256, 4096), Case(256, 40960)),
    (cases.TINY_PROBLEMS, cases.TINY_PROBLEMS._replace(problems=20480)),
)


def measure() -> dict[str, Any]:
    return {
        "memory": {route: memory.peak_extra_bytes(route, Case(256, 4096)) for route in memory.ROUTES},
        "growth": [growth(*pair) for pair in GROWTH],
    }


def growth(small: Case, large: Case) -> Row:
    medians = interleaved({"small": _ours(small), "large": _ours(large)})
    size = large.problems * large.rows * large.features / (small.problems * small.rows * small.features)
    return {
        "small": str(small),
        "large": str(large),
        "time": medians["large"] / medians["small"],
        "time_bound": size * min(large[:2]) / min(small[:2]),
        "memory": memory.peak_extra_bytes(OURS, large) / memory.peak_extra_bytes(OURS, small),
        "memory_bound": size,
    }


def _ours(case: Case) -> Callable[[], object]:
    return forward_backward(bures_ops.distance, *cases.features(case))
