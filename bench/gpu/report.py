"""The tables of `bench.gpu`, from its rows: one per route and problem, with a time or a failure."""

from collections.abc import Iterator, Sequence

from ..contests import OURS
from ..referee import PAPER, SVDVALS
from ..tables import Row, errors, figure, markdown
from . import problems
from .problems import COMPILED, GRAPHED, ITERATION, OUR_ROUTES, TORCH

OUT_OF_TIME = "out of time"
# A run is sound without these.
OPTIONAL = {contest.name for contest in problems.contests(rehearsal=False) if not contest.headline}
# Our route, the rivals of which the fastest counts, and the speed-up aimed for on an H100.
TARGETS = (
    (OURS, (PAPER,), 10),
    (OURS, (SVDVALS,), 10),
    (OURS + GRAPHED, (ITERATION + GRAPHED, TORCH + GRAPHED), 3),
)
GRAPHED_SECONDS = 100e-6


def fault(row: Row) -> str | None:
    """Why a row cannot be relied on. Rivals may be as inexact as they like."""
    if "failure" in row:
        return None if row["failure"] == OUT_OF_TIME and row["problem"] in OPTIONAL else str(row["failure"])
    if row["route"].startswith(OUR_ROUTES) and not row.get("accurate", True):
        return f"outside the contract: {row.get('refusal') or _errors(row)}"
    return None


def everything(rows: Sequence[Row]) -> str:
    def remark(row: Row) -> str:
        outside = "" if row.get("accurate", True) else "outside the bounds"
        return fault(row) or row.get("failure") or row.get("refusal") or outside

    lines = [
        [problem, row["route"], _time(row), _errors(row), remark(row)]
        for problem, routes in _by_problem(rows).items()
        for row in routes.values()
    ]
    return markdown(["Problem", "Route", "µs", "Value / gradient error", "Remark"], lines)


def summary(rows: Sequence[Row]) -> str:
    """Speed-ups are like for like: eager against eager, and replay against replay."""
    lines = []
    for problem, routes in _by_problem(rows).items():
        ours = routes.get(OURS, {})
        if ours.get("failure") == OUT_OF_TIME:
            continue
        eager = [
            name
            for name, row in routes.items()
            if row.get("accurate", True) and not name.endswith(GRAPHED) and not name.startswith(OUR_ROUTES)
        ]
        # The quickest rival may be among those that were not reached.
        complete = all(routes[name].get("failure") != OUT_OF_TIME for name in eager)
        replayed = [name + GRAPHED for name in (ITERATION, TORCH, COMPILED)]
        lines.append(
            [
                problem,
                *(_time(routes.get(name, {})) for name in (OURS, OURS + GRAPHED, TORCH)),
                _errors(ours),
                _against(routes, OURS, [PAPER]),
                _against(routes, OURS, eager, named=True) if complete else "",
                _against(routes, OURS + GRAPHED, replayed, named=True),
            ]
        )
    times = ["µs", "Graphed µs", "`torch` backend µs", "Value / gradient error"]
    return markdown(["Problem", *times, "Over the paper's", "Over the best rival", "Graphed"], lines)


def targets(rows: Sequence[Row]) -> Iterator[str]:
    timed = _by_problem(rows)
    for problem in problems.TARGETS:
        for ours, rivals, aim in TARGETS:
            if best := _speed_up(timed.get(problem.name, {}), ours, rivals):
                verdict = "met" if best[0] >= aim else "missed"
                yield f"{problem.case} over {best[1]}: {best[0]:.1f}x; the H100 target of {aim}x is {verdict}"
        replayed = timed.get(problem.name, {}).get(OURS + GRAPHED, {})
        if "seconds" in replayed and not fault(replayed):
            verdict = "met" if replayed["seconds"] <= GRAPHED_SECONDS else "missed"
            goal = f"the H100 target of {GRAPHED_SECONDS * 1e6:.0f} µs is {verdict}"
            yield f"{problem.case} under graph replay: {_time(replayed)} µs; {goal}"


def _by_problem(rows: Sequence[Row]) -> dict[str, dict[str, Row]]:
    grouped: dict[str, dict[str, Row]] = {}
    for row in rows:
        grouped.setdefault(row["problem"], {})[row["route"]] = row
    return grouped


def _speed_up(routes: dict[str, Row], ours: str, rivals: Sequence[str]) -> tuple[float, str] | None:
    """Over the fastest rival that was timed. A wrong answer earns none."""
    timed = [(routes[name]["seconds"], name) for name in rivals if "seconds" in routes.get(name, {})]
    if not timed or "seconds" not in routes.get(ours, {}) or fault(routes[ours]):
        return None
    seconds, name = min(timed)
    return seconds / routes[ours]["seconds"], name


def _against(routes: dict[str, Row], ours: str, rivals: Sequence[str], named: bool = False) -> str:
    best = _speed_up(routes, ours, rivals)
    if best is None:
        return ""
    return f"{figure(best[0])}x" + (f" {best[1].removesuffix(GRAPHED)}" if named else "")


def _time(row: Row) -> str:
    return figure(row["seconds"] * 1e6) if "seconds" in row else "none" if row else ""


def _errors(row: Row) -> str:
    return " / ".join(filter(None, errors(row)))
