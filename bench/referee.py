"""Runs one contest on the CPU: checks every route, then races ours against those that could beat it."""

import statistics
from collections.abc import Mapping
from typing import Any

import torch

from .baselines import familiar
from .bounds import Standard
from .contests import OURS, PAPER_GROUP, Contest
from .problems.base import Call, Route
from .timing import RACE_SECONDS, Race, first_calls, wait_until_idle

# One contest: its name and group, and under "routes" the time, errors and verdict of each.
Result = dict[str, Any]
PAPER, SVDVALS = "paper", "svdvals f32"
# On the paper's shapes these are raced whatever their speed and accuracy.
YARDSTICKS = (PAPER, SVDVALS)
# A rival that took this many times as long as another accurate one at its first calls stays out of the race.
HOPELESS = 2


def check(call: Call, standard: Standard) -> dict[str, Any]:
    try:
        answer, estimate = first_calls(call)
    except torch.linalg.LinAlgError as error:  # any other exception is a fault of the benchmark
        return {"accurate": False, "failure": str(error).splitlines()[0]}
    return {"seconds": estimate, "rounds": 0, **standard.judge(*answer)._asdict()}


def run(contest: Contest, budget: float = RACE_SECONDS, with_familiar: bool = False) -> Result:
    problem = contest.problem
    inputs = problem.inputs()
    standard = problem.standard(inputs)
    entrants: dict[str, Route] = {OURS: problem.ours("auto"), **problem.rivals()}
    always: tuple[str, ...] = (OURS,)
    if contest.group == PAPER_GROUP:
        entrants[PAPER], always = familiar.paper, (OURS, *YARDSTICKS)
    calls = {name: problem.call(route, inputs) for name, route in entrants.items()}
    routes = {name: check(call, standard) for name, call in calls.items()}

    raced = [name for name in dict.fromkeys([*always, *_contenders(routes)]) if "seconds" in routes[name]]
    race = Race({name: calls[name] for name in raced}, estimates={n: routes[n]["seconds"] for n in raced})
    race.run(budget)
    for name, samples in race.samples.items():
        routes[name] |= {"seconds": statistics.median(samples), "rounds": len(samples)}

    # These come last and take no turns, because SciPy's idle threads would take a core from the next route.
    for name, route in problem.familiar().items() if with_familiar else ():
        routes[name] = check(problem.call(route, inputs), standard) | {"familiar": True}
        wait_until_idle()
    return {"name": contest.name, "group": contest.group, "routes": routes}


def _contenders(routes: Mapping[str, dict[str, Any]]) -> list[str]:
    times = {name: route["seconds"] for name, route in routes.items() if name != OURS and route["accurate"]}
    return [name for name, seconds in times.items() if seconds <= HOPELESS * min(times.values())]


def best_rival(result: Result) -> str | None:
    """The quickest rival that met our bounds."""
    routes = result["routes"]
    accurate = [name for name, route in routes.items() if name != OURS and route["accurate"]]
    raced = [name for name in accurate if routes[name]["rounds"] or routes[name].get("familiar")]
    return min(raced, key=lambda name: routes[name]["seconds"], default=None)


def fault(result: Result) -> str | None:
    """Why a contest gives no speed-up."""
    if not result["routes"][OURS]["accurate"]:
        return f"our result is outside the bounds: {result['routes'][OURS]}"
    return "no rival meets the bounds" if best_rival(result) is None else None
