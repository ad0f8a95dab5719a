"""The process in which `bench.gpu` times things. It appends one JSON line per task as that task ends.

A CUDA error can spoil a process for good, so this one then exits, and the caller starts another for the rest.
"""

import faulthandler
import functools
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..bounds import Standard
from ..problems.base import Call, Problem, Route
from ..timing import Race, first_calls
from . import problems, training
from .problems import GRAPHED

# Problem and route.
Key = tuple[str, str]
Measurement = Callable[[torch.device], dict[str, Any]]
ROUNDS, ROUTE_SECONDS = 9, 0.3
# A task that takes longer is taken to hang.
TASK_SECONDS = 120


def measurements(rehearsal: bool) -> dict[Key, Measurement]:
    """Every task, most wanted first, since time may run out."""
    headline: dict[Key, Measurement] = {}
    compiled: dict[Key, Measurement] = {}
    rest: dict[Key, Measurement] = {}
    for contest in problems.contests(rehearsal):
        for name, route in problems.routes(contest).items():
            part = compiled if name.startswith(problems.COMPILED) else headline if contest.headline else rest
            part[contest.name, name] = functools.partial(
                _time, contest.problem, route, name.endswith(GRAPHED)
            )
    steps: dict[Key, Measurement] = {
        (f"training step, {problem}", route): functools.partial(_train, problem, route, rehearsal)
        for problem in training.PROBLEMS
        for route in training.ROUTES
    }
    return headline | steps | compiled | rest


@functools.lru_cache(maxsize=1)
def _built(problem: Problem, device: torch.device) -> tuple[tuple[Tensor, ...], Standard]:
    inputs = problem.inputs()
    return tuple(tensor.to(device) for tensor in inputs), problem.standard(inputs)  # the oracle is on the CPU


def _time(problem: Problem, route: Route, replayed: bool, device: torch.device) -> dict[str, Any]:
    inputs, standard = _built(problem, device)
    call = problem.call(route, inputs)
    call()  # it may compile
    call = graphed(call, device) if replayed else call
    answer, estimate = first_calls(call, device)
    outcome = {"seconds": estimate, **standard.judge(*answer)._asdict()}
    if estimate < ROUTE_SECONDS:
        race = Race({"seconds": call}, device, {"seconds": estimate})
        race.run(ROUTE_SECONDS, ROUNDS)
        outcome |= race.medians()
    return outcome


def _train(problem: str, route: str, rehearsal: bool, device: torch.device) -> dict[str, Any]:
    return {"seconds": training.seconds_per_step(problem, route, device, rehearsal)}


def graphed(call: Call, device: torch.device) -> Call:
    """`call` as the replay of a CUDA graph. A rehearsal has none, and gets `call` itself."""
    if device.type != "cuda":
        return call
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            call()
    with torch.cuda.graph(graph, stream=stream):
        answer = call()

    def replay() -> Any:
        graph.replay()
        return answer

    return replay


def work(keys: list[Key], results: Path, rehearsal: bool) -> None:
    device = torch.device("cpu") if rehearsal else torch.device("cuda", 0)
    table = measurements(rehearsal)
    for key in keys:
        faulthandler.dump_traceback_later(TASK_SECONDS, exit=True, file=2)
        try:
            outcome = table[key](device)
        except torch.linalg.LinAlgError as error:
            outcome = {"accurate": False, "refusal": str(error).splitlines()[0][:200]}
        except Exception as error:
            traceback.print_exc()
            outcome = {"failure": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
        finally:
            faulthandler.cancel_dump_traceback_later()
        record(results, key, outcome)
        if "failure" in outcome and not rehearsal and _is_spoilt(key):
            return


def record(results: Path, key: Key, outcome: dict[str, Any]) -> None:
    with results.open("a") as file:
        print(json.dumps(dict(zip(("problem", "route"), key, strict=True)) | outcome), file=file)


def _is_spoilt(key: Key) -> bool:
    """A failed capture may leave a stream capturing, and a failed kernel makes every later call fail."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return key[1].endswith(GRAPHED)


def main() -> None:
    request = json.loads(sys.argv[1])
    work([tuple(key) for key in request["keys"]], Path(request["results"]), request["rehearsal"])


if __name__ == "__main__":
    main()
