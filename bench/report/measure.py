"""All the CPU measurements, as one record."""

import datetime
import importlib.metadata
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import bures_ops
from bures_ops.selection.table import select

from .. import cases, routes
from ..cases import Case
from ..contests import CONTESTS, OURS, Contest
from ..tables import Row
from ..timing import forward_backward, interleaved
from . import memory

CPU = torch.device("cpu")
ROUNDS = 21
# Ten times the rows, the features and the number of problems.
GROWTH = (
    (Case(256, 128), Case(2560, 128)),
    (Case(256, 4096), Case(2560, 4096)),
    (Case(256, 128), Case(256, 1280)),
    (Case(256, 4096), Case(256, 40960)),
    (cases.TINY_PROBLEMS, cases.TINY_PROBLEMS._replace(problems=20480)),
)


def everything(progress: Callable[[str], None]) -> dict[str, Any]:
    record: dict[str, Any] = {"machine": _machine(), "speeds": []}
    for contest in CONTESTS:
        progress(f"{contest.topic}: {contest.problem}")
        record["speeds"] += speeds(contest)
    progress("floors, memory and growth")
    record["floors"] = [floor(case) for case in (*cases.PAPER_SHAPES, cases.TINY_PROBLEMS)]
    record["memory"] = {route: memory.peak_extra_bytes(route, Case(256, 4096)) for route in memory.ROUTES}
    record["growth"] = [growth(*pair) for pair in GROWTH]
    return record


def speeds(contest: Contest, rounds: int = ROUNDS) -> list[Row]:
    entries = contest.build(CPU)
    errors = {name: entries.errors(name) for name in entries.calls}
    medians = interleaved(entries.calls, rounds)
    return [
        {
            "topic": contest.topic,
            "problem": contest.problem,
            "name": name,
            "route": entries.route if name == OURS else "",
            "seconds": seconds,
            "speed_up": seconds / medians[OURS],
            "value_error": errors[name][0],
            "gradient_error": errors[name][1],
        }
        for name, seconds in medians.items()
    ]


def floor(case: Case, rounds: int = ROUNDS) -> Row:
    """The rate is that of the quicker 1024^3 product, torch's or ours, in the same turns."""
    a = torch.randn(1024, 1024)
    calls = {
        OURS: _ours(case),
        "torch product": lambda: a @ a,
        "our product": lambda: select("auto", CPU).matmul(a, a, a.dtype),
    }
    medians = interleaved(calls, rounds)
    return {
        "problem": str(case),
        "seconds": medians.pop(OURS),
        "rate": 2 * 1024**3 / min(medians.values()),
        "operations": case.problems * routes.distance_operations(case.rows, case.features),
    }


def growth(small: Case, large: Case, rounds: int = ROUNDS) -> Row:
    medians = interleaved({"small": _ours(small), "large": _ours(large)}, rounds)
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


def _machine() -> dict[str, Any]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("bures-ops", "torch", "numpy", "scipy", "torchmetrics", "pot")
    return {
        "date": datetime.date.today().isoformat(),
        "processor": names[0] if names else platform.machine(),
        "threads": torch.get_num_threads(),
        "backend": select("auto", CPU).describe(),
        "inputs": cases.source(),
        "versions": {"python": platform.python_version()}
        | {p: importlib.metadata.version(p) for p in packages},
    }
