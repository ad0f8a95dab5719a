"""The tables of `bench.gpu`, from its rows: one per route and problem, with a time or a failure."""

from collections.abc import Iterator, Sequence

from ..contests import OURS
from ..tables import Row, figure, markdown
from .problems import COMPILED, GRAPHED, ITERATION, PAPER, TARGET_SHAPES, TORCH

# The contract's bounds for float32, on the value and on the gradient for real features.
VALUE_BOUND, ROOT_BOUND, GRADIENT_BOUND = 1e-5, 1e-4, 2e-2
# Our route, the rivals of which the fastest counts, and the speed-up aimed for on an H100.
TARGETS = (
    (OURS, (PAPER,), 10),
    (OURS, ("svdvals",), 10),
    (OURS + GRAPHED, (ITERATION + GRAPHED, TORCH + GRAPHED), 2),
)


def fault(row: Row) -> str | None:
    """Why a row cannot be relied on. Rivals may be as inexact as they like."""
    if "failure" in row:
        return str(row["failure"])
    if not row["route"].startswith((OURS, "triton")) or "value_error" not in row:
        return None
    bound = ROOT_BOUND if row["topic"] == "sqrtm" else VALUE_BOUND
    if not (row["value_error"] <= bound and row["gradient_error"] <= GRADIENT_BOUND):
        return f"outside the contract: errors {_errors(row)}"
    return None


def everything(rows: Sequence[Row]) -> str:
    lines = [
        [problem, row["route"], _time(row), _errors(row), fault(row) or ""]
        for problem, routes in _by_problem(rows).items()
        for row in routes.values()
    ]
    return markdown(["Problem", "Route", "µs", "Value / gradient error", "Fault"], lines)


def summary(rows: Sequence[Row]) -> str:
    """Speed-ups are like for like: eager against eager, and replay against replay."""
    lines = []
    for problem, routes in _by_problem(rows).items():
        ours = routes.get(OURS, {})
        eager = [
            name for name in routes if not name.endswith(GRAPHED) and not name.startswith((OURS, "triton"))
        ]
        replayed = [name + GRAPHED for name in (ITERATION, TORCH, COMPILED)]
        lines.append(
            [
                problem,
                ours.get("backend") or "",
                _time(ours),
                _time(routes.get(OURS + GRAPHED, {})),
                _errors(ours),
                _against(routes, OURS, [PAPER]),
                _against(routes, OURS, eager, named=True),
                _against(routes, OURS + GRAPHED, replayed, named=True),
            ]
        )
    times = ["µs", "Graphed µs", "Value / gradient error"]
    return markdown(["Problem", "Backend", *times, "Over the paper's", "Over the fastest", "Graphed"], lines)


def targets(rows: Sequence[Row]) -> Iterator[str]:
    problems = _by_problem(rows)
    for shape in TARGET_SHAPES:
        routes = problems.get(f"distance {shape}", {})
        for ours, rivals, aim in TARGETS:
            if best := _speed_up(routes, ours, rivals):
                verdict = "met" if best[0] >= aim else "missed"
                yield f"{shape} over {best[1]}: {best[0]:.1f}x; the H100 target of {aim}x is {verdict}"


def _by_problem(rows: Sequence[Row]) -> dict[str, dict[str, Row]]:
    problems: dict[str, dict[str, Row]] = {}
    for row in rows:
        problems.setdefault(f"{row['topic']} {row['problem']}", {})[row["route"]] = row
    return problems


def _speed_up(routes: dict[str, Row], ours: str, rivals: Sequence[str]) -> tuple[float, str] | None:
    """Over the fastest rival that was timed. A wrong answer earns none."""
    timed = [(routes[name]["seconds"], name) for name in rivals if "seconds" in routes.get(name, {})]
    if not timed or ours not in routes or fault(routes[ours]):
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
    return f"{row['value_error']:.0e} / {row['gradient_error']:.0e}" if "value_error" in row else ""
