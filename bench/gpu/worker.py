"""The process in which `bench.gpu` times things. It appends one JSON line per task as that task ends.

A CUDA error can spoil a process for good, so this one then exits, and the caller starts another for the rest.
"""

import faulthandler
import functools
import json
import statistics
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..contests import OURS, Call, Contest, Entries
from ..timing import Race
from . import problems, training
from .problems import GRAPHED

# Topic, problem and route.
Key = tuple[str, str, str]
Measurement = Callable[[torch.device], dict[str, Any]]
ROUNDS = 9
# A task that takes longer is taken to hang.
TASK_SECONDS = 120


def measurements(rehearsal: bool) -> dict[Key, Measurement]:
    """Every task, most wanted first, since time may run out. Compiling is slow, so those routes come last."""
    table: dict[Key, Measurement] = {
        (contest.topic, contest.problem, route): functools.partial(_time, contest, route)
        for contest in problems.contests(rehearsal)
        for route in (OURS, OURS + GRAPHED, *contest.rivals)
    }
    for problem in training.PROBLEMS:
        for route in training.ROUTES:
            table["training step", problem, route] = functools.partial(_train, problem, route, rehearsal)
    return dict(sorted(table.items(), key=lambda item: item[0][2].startswith(problems.COMPILED)))


@functools.lru_cache(maxsize=1)
def _built(contest: Contest, device: torch.device) -> Entries:
    return contest.build(device)


def _time(contest: Contest, route: str, device: torch.device) -> dict[str, Any]:
    entries = _built(contest, device)
    name = route.removesuffix(GRAPHED)
    call = entries.calls[name] if name == route else graphed(entries.calls[name], device)
    value_error, gradient_error = entries._replace(calls={route: call}).errors(route)
    race = Race({route: call}, device)
    for _ in range(ROUNDS if race.round_seconds < 0.1 else 3):
        race.turn(route)
    return {
        "seconds": statistics.median(race.samples[route]),
        "value_error": value_error,
        "gradient_error": gradient_error,
        "backend": entries.route.partition(",")[0] if name == OURS else None,
    }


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
        print(json.dumps(dict(zip(("topic", "problem", "route"), key, strict=True)) | outcome), file=file)


def _is_spoilt(key: Key) -> bool:
    """A failed capture may leave a stream capturing, and a failed kernel makes every later call fail."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return key[2].endswith(GRAPHED)


def main() -> None:
    request = json.loads(sys.argv[1])
    work([tuple(key) for key in request["keys"]], Path(request["results"]), request["rehearsal"])


if __name__ == "__main__":
    main()
