"""Runs one contest on the CPU: checks every route once, then races ours against those that could beat it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .baselines import familiar
from .bounds import Standard
from .contests import OURS, PAPER_GROUP, Contest
from .problems.base import BackendName, Call, Route
from .timing import LEAST_ROUNDS, RACE_SECONDS, Race, first_calls, wait_until_idle

# One backend in one contest: its name and group, under "runs" the times of each race, and under "routes" the
# errors and verdict of each route, with its time in the race that gave the median speed-up.
Result = dict[str, Any]
PAPER, SVDVALS = "paper", "svdvals f32"
# On the paper's shapes these are raced whatever their speed and accuracy.
YARDSTICKS = (PAPER, SVDVALS)
# Only this many accurate rivals race, and none whose first calls took so many times as long as another's.
CONTENDERS, HOPELESS = 3, 2
# A race times them better, so the later runs leave out any that it found this many times slower.
BEATEN = 1.4


def check(call: Call, standard: Standard) -> dict[str, Any]:
    try:
        answer, estimate = first_calls(call)
    except torch.linalg.LinAlgError as error:  # any other exception is a fault of the benchmark
        return {"accurate": False, "failure": str(error).splitlines()[0]}
    return {"seconds": estimate, "rounds": 0, **standard.judge(*answer)._asdict()}


class Match:
    """Some of our backends against the same rivals. It keeps its calls, so that races share their set-up."""

    def __init__(self, contest: Contest, backends: Sequence[BackendName]) -> None:
        self.contest, self.backends, self.inputs = contest, backends, contest.problem.inputs()
        self.entrants: dict[str, Route] = {backend: contest.problem.ours(backend) for backend in backends}
        self.entrants |= contest.problem.rivals()
        if contest.group == PAPER_GROUP:
            self.entrants[PAPER] = familiar.paper
        self.calls: dict[str, Call] = {}

    def judge(self, with_familiar: bool, earlier: Result | None = None) -> list[Result]:
        """One result for each backend, with no race yet. Rivals keep their verdicts from `earlier`."""
        problem = self.contest.problem
        standard = problem.standard(self.inputs)
        known = {name: route | {"rounds": 0} for name, route in earlier["routes"].items()} if earlier else {}
        known.pop(OURS, None)
        unknown = {name: route for name, route in self.entrants.items() if name not in known}
        self.calls = {name: problem.call(route, self.inputs) for name, route in unknown.items()}
        routes = {name: check(call, standard) for name, call in self.calls.items()} | known
        # These take no turns, because SciPy's idle threads would take a core from the next route.
        for name, route in problem.familiar().items() if with_familiar else ():
            routes[name] = check(problem.call(route, self.inputs), standard) | {"familiar": True}
            wait_until_idle()
        ours = [routes.pop(backend) for backend in self.backends]
        labels = {"name": self.contest.name, "group": self.contest.group}
        return [copy.deepcopy(labels | {"routes": {OURS: own, **routes}, "runs": []}) for own in ours]

    def race(self, results: Sequence[Result], budget: float, least: int = LEAST_ROUNDS) -> None:
        """Adds one run to each of `judge`'s results."""
        ours = {name: result["routes"][OURS] for name, result in zip(self.backends, results, strict=True)}
        rivals = {name: results[0]["routes"][name] for name in _contenders(results[0])}
        estimates = {name: route["seconds"] for name, route in (ours | rivals).items() if "seconds" in route}
        self.calls = {name: self.calls.get(name) or self._warm_call(name) for name in estimates}
        race = Race(self.calls, estimates=estimates)
        race.run(budget, least=least)
        times, rounds = race.medians(), max(map(len, race.samples.values()), default=0)
        for backend, result in zip(self.backends, results, strict=True):
            names = {OURS: backend} | {name: name for name in rivals}
            add_run(result, {name: times[key] for name, key in names.items() if key in times}, rounds)

    def _warm_call(self, name: str) -> Call:
        call = self.contest.problem.call(self.entrants[name], self.inputs)
        call()
        return call


def run(contest: Contest, budget: float = RACE_SECONDS, with_familiar: bool = False) -> Result:
    """The default backend's result after one race."""
    match = Match(contest, ["auto"])
    results = match.judge(with_familiar)
    match.race(results, budget)
    return results[0]


def add_run(result: Result, times: Mapping[str, float], rounds: int) -> None:
    """Of an even number of runs, the worse of the middle two counts."""

    def lead(run: Mapping[str, float]) -> float:
        rivals = [run[name] for name in run if name != OURS and result["routes"][name]["accurate"]]
        return min(rivals, default=0) / run.get(OURS, 1)

    result["runs"].append(times)
    for name, seconds in sorted(result["runs"], key=lead)[(len(result["runs"]) - 1) // 2].items():
        result["routes"][name] |= {"seconds": seconds, "rounds": result["routes"][name]["rounds"] + rounds}


def _contenders(result: Result) -> list[str]:
    routes, runs = result["routes"], result["runs"]
    times = runs[0] if runs else {name: route.get("seconds") for name, route in routes.items()}
    rivals = [n for n in times if n != OURS and routes[n]["accurate"] and not routes[n].get("familiar")]
    quickest = sorted(rivals, key=times.__getitem__)[:CONTENDERS]
    limit = BEATEN if runs else HOPELESS
    always = YARDSTICKS if result["group"] == PAPER_GROUP else ()
    return [*always, *(name for name in quickest if times[name] <= limit * times[quickest[0]])]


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
