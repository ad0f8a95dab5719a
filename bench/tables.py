"""Markdown tables of results. A row is one route on one problem."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from .cases import PAPER_SHAPES

Row = dict[str, Any]


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = [list(header), *map(list, lines)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def speeds(rows: Sequence[Row]) -> str:
    def error(number: float | None) -> str:
        return "" if number is None else f"{number:.0e}"

    lines = []
    for row in rows:
        ours = bool(row["route"])
        ratio = f"{figure(row['speed_up'])}x" + (" (we lose)" if row["speed_up"] < 1 else "")
        lines.append(
            [
                f"{row['topic']}: {row['problem']}" if ours else "",
                f"**{row['name']}** ({row['route']})" if ours else row["name"],
                figure(row["seconds"] * 1e3),
                "" if ours else ratio,
                error(row["value_error"]),
                error(row["gradient_error"]),
            ]
        )
    return markdown(["Problem", "Route", "ms", "Our speed-up", "Value error", "Gradient error"], lines)


def headline(rows: Sequence[Row]) -> str:
    """Speed-ups of `distance` over the rivals that ran on all of the paper's shapes."""
    shapes = set(map(str, PAPER_SHAPES))
    ratios: dict[str, list[float]] = {}
    for row in rows:
        if row["topic"] == "distance" and row["problem"] in shapes and not row["route"]:
            ratios.setdefault(row["name"], []).append(row["speed_up"])
    lines = [
        [name, *(f"{summary(each):.1f}x" for summary in (statistics.geometric_mean, min, max))]
        for name, each in ratios.items()
        if len(each) == len(shapes)
    ]
    return markdown(
        ["`distance` on the paper's five shapes, against", "Geometric mean", "Worst", "Best"], lines
    )


def floors(rows: Sequence[Row]) -> str:
    lines = [
        [
            row["problem"],
            figure(row["operations"] / 1e6),
            figure(row["rate"] / 1e9),
            figure(row["operations"] / row["rate"] * 1e3),
            figure(row["seconds"] * 1e3),
            f"{row['seconds'] * row['rate'] / row['operations']:.2f}x",
        ]
        for row in rows
    ]
    return markdown(["Shape", "MFLOP", "GFLOP/s", "Floor, ms", "Ours, ms", "Over the floor"], lines)


def memory(peaks: dict[str, float]) -> str:
    lines = [[name, figure(peak / 2**20), f"{peak / peaks['paper']:.2f}"] for name, peak in peaks.items()]
    return markdown(["Route", "Peak extra MiB", "Share of the paper's"], lines)


def growth(rows: Sequence[Row]) -> str:
    keys = ("time", "time_bound", "memory", "memory_bound")
    lines = [[row["small"], row["large"], *(f"{figure(row[key])}x" for key in keys)] for row in rows]
    return markdown(["From", "To", "Time", "(n + m) d k", "Memory", "(n + m) d"], lines)
