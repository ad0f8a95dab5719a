"""Tables of results, for the page and for a terminal."""

import statistics
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from .cases import PAPER_SHAPES
from .contests import KINDS, OURS, PAPER_GROUP
from .referee import PAPER, YARDSTICKS, Result, best_rival, fault

Row = dict[str, Any]
Table = tuple[Sequence[str], Sequence[Sequence[str]]]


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
        lines.append([result["name"], _milliseconds(ours), *theirs, outcome(result), *errors(ours)])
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


def kinds(results: Sequence[Result]) -> Table:
    """A contest that failed is its kind's worst, and is left out of the mean."""
    lines = []
    for kind, title in KINDS.items():
        if members := [result for result in results if result["group"] == kind]:
            lines.append([title, *_overall(members)])
    return ["Job", "Contests", "Mean", "Worst", "The worst contest"], lines


def fallback(results: Sequence[Result]) -> Table:
    header, lines = kinds(results)
    return header, [["All", *_overall(results)], *lines] if results else []


def _overall(results: Sequence[Result]) -> list[str]:
    ratios = [speed_up(result) for result in results if not fault(result)]
    worst = min(results, key=lambda result: 0 if fault(result) else speed_up(result))
    mean = _mean_and_worst(ratios)[0] if ratios else ""
    return [str(len(results)), mean, outcome(worst), worst["name"]]


def outcome(result: Result) -> str:
    return "failed" if fault(result) else f"{figure(speed_up(result))}x"


def runs(results: Sequence[Result]) -> str:
    counts = sorted({len(result["runs"]) for result in results})
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    source = "from one run" if counts == [1] else f"the median of {span} runs"
    return f"A contest's speed-up is {source}, and a job's mean is geometric."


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
    return "\n".join([opening, *(f"- {result['name']}: {outcome(result)}" for result in lost)])


def terminal(results: Sequence[Result]) -> str:
    """At most 100 columns."""
    parts = contests(results, with_gradient_error=False), yardsticks(results), kinds(results)
    return "\n\n".join(plain(header, lines) for header, lines in parts if lines)


def memory(peaks: dict[str, float]) -> str:
    lines = [[name, figure(peak / 2**20), f"{peak / peaks['paper']:.2f}"] for name, peak in peaks.items()]
    return markdown(["Route", "Peak extra MiB", "Share of the paper's"], lines)


def growth(rows: Sequence[Row]) -> str:
    keys = ("time", "time_bound", "memory", "memory_bound")
    lines = [[row["small"], row["large"], *(f"{figure(row[key])}x" for key in keys)] for row in rows]
    return markdown(["From", "To", "Time", "(n + m) d k", "Memory", "(n + m) d"], lines)
