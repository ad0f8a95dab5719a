"""Tables of results, for the page and for a terminal."""

import statistics
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from .cases import PAPER_SHAPES
from .contests import OTHER_GROUP, OURS, PAPER_GROUP, STACKS_2, STACKS_3
from .referee import PAPER, YARDSTICKS, Result, best_rival, fault

Row = dict[str, Any]
Table = tuple[Sequence[str], Sequence[Sequence[str]]]
SUMMARIES = {
    "The paper's five shapes": (PAPER_GROUP,),
    "All other contests": (OTHER_GROUP, STACKS_2, STACKS_3),
    "Of those, stacks of 2x2": (STACKS_2,),
    "Of those, stacks of 3x3": (STACKS_3,),
}


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in _padded(header, lines))


def plain(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(" ".join(line).rstrip() for line in _padded(header, lines))


def _padded(header: Sequence[str], lines: Iterable[Sequence[str]]) -> list[list[str]]:
    cells = [list(header), *map(list, lines)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return [list(map(str.ljust, line, widths)) for line in cells]


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"


def _milliseconds(route: Row) -> str:
    return figure(route["seconds"] * 1e3) if "seconds" in route else ""


def errors(route: Row) -> list[str]:
    return [
        "" if route.get(key) is None else f"{route[key]:.0e}" for key in ("value_error", "gradient_error")
    ]


def speed_up(result: Result, rival: str | None = None) -> float:
    """The quotient of the two times as they are printed. By default the rival is the best one."""
    routes = (result["routes"][name] for name in (rival or best_rival(result), OURS))
    theirs, ours = (float(_milliseconds(route).replace(",", "")) for route in routes)
    return theirs / ours


def machine(facts: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return (
        f"{facts['processor']}, threads: {facts['threads']} ({facts['backend']}), "
        f"on {facts['inputs']}, {facts['date']}.\n"
        f"{facts['library']}: torch multiplies float32 at {figure(facts['product_rate'] / 1e9)} GFLOP/s.\n"
        f"{textwrap.fill(versions, 99)}."
    )


def contests(results: Sequence[Result], with_gradient_error: bool = True) -> Table:
    lines = []
    for result in results:
        ours, rival = result["routes"][OURS], best_rival(result)
        theirs = [rival, _milliseconds(result["routes"][rival])] if rival else ["none", ""]
        ratio = "failed" if fault(result) else f"{figure(speed_up(result))}x"
        lines.append([result["name"], _milliseconds(ours), *theirs, ratio, *errors(ours)])
    header = ["Problem", "Our ms", "Best rival", "Its ms", "Speed-up", "Error", "Gradient error"]
    return (header, lines) if with_gradient_error else (header[:-1], [line[:-1] for line in lines])


def routes(result: Result) -> Table:
    lines = [
        [
            name,
            _milliseconds(route),
            str(route.get("rounds") or ""),
            *errors(route),
            "raises" if "failure" in route else "" if route["accurate"] else "outside the bounds",
        ]
        for name, route in result["routes"].items()
    ]
    return ["Route", "ms", "Rounds", "Error", "Gradient error", ""], lines


def summary(results: Sequence[Result]) -> Table:
    ratios = {result["name"]: speed_up(result) for result in results if not fault(result)}
    lines = []
    for title, groups in SUMMARIES.items():
        each = [ratios[r["name"]] for r in results if r["group"] in groups and r["name"] in ratios]
        if each:
            lines.append([title, str(len(each)), *_mean_and_worst(each)])
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        lines.append([f"The worst: {worst}", "", "", f"{figure(ratios[worst])}x"])
    return ["Against the best rival", "Contests", "Geometric mean", "Worst"], lines


def yardsticks(results: Sequence[Result]) -> Table:
    """Empty unless all five shapes were measured."""
    shapes = [result for result in results if result["group"] == PAPER_GROUP and not fault(result)]
    lines = [
        [name, *_mean_and_worst([speed_up(result, name) for result in shapes])]
        for name in YARDSTICKS
        if len(shapes) == len(PAPER_SHAPES)
    ]
    return ["On the paper's five shapes, against", "Geometric mean", "Worst"], lines


def _mean_and_worst(ratios: Sequence[float]) -> list[str]:
    return [f"{figure(statistics.geometric_mean(ratios))}x", f"{figure(min(ratios))}x"]


def familiar(results: Sequence[Result]) -> Table:
    lines = [
        [result["name"], name, _milliseconds(route), *errors(route)]
        for result in results
        for name, route in result["routes"].items()
        if (route.get("familiar") or name == PAPER) and name != best_rival(result)
    ]
    return ["Problem", "Route", "ms", "Error", "Gradient error"], lines


def losses(results: Sequence[Result]) -> str:
    lost = sorted((r for r in results if not fault(r) and speed_up(r) < 1), key=speed_up)
    if not lost:
        return f"We lose none of the {len(results)} contests."
    opening = f"We lose {len(lost)} of the {len(results)} contests, the worst first:\n"
    return "\n".join([opening, *(f"- {result['name']}" for result in lost)])


def terminal(results: Sequence[Result]) -> str:
    """At most 100 columns."""
    parts = contests(results, with_gradient_error=False), yardsticks(results), summary(results)
    return "\n\n".join(plain(header, lines) for header, lines in parts if lines)


def memory(peaks: dict[str, float]) -> str:
    lines = [[name, figure(peak / 2**20), f"{peak / peaks['paper']:.2f}"] for name, peak in peaks.items()]
    return markdown(["Route", "Peak extra MiB", "Share of the paper's"], lines)


def growth(rows: Sequence[Row]) -> str:
    keys = ("time", "time_bound", "memory", "memory_bound")
    lines = [[row["small"], row["large"], *(f"{figure(row[key])}x" for key in keys)] for row in rows]
    return markdown(["From", "To", "Time", "(n + m) d k", "Memory", "(n + m) d"], lines)
