"""Timing on a noisy machine: routes take turns, so that each sees the same noise."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
CPU = torch.device("cpu")
# A turn repeats a quick call for about this long, so that it runs warm, as in a training loop.
TURN_SECONDS = 0.02
# A race takes about this long, within these numbers of rounds.
RACE_SECONDS = 3.0
LEAST_ROUNDS, MOST_ROUNDS = 3, 21
# Before a race, a call is made up to this many times, until it has had this long.
FIRST_CALLS, FIRST_SECONDS = 5, 0.25


def forward_backward(
    function: Callable[..., Tensor], *inputs: Tensor, upstream: Tensor | None = None
) -> Callable[[], tuple[Tensor, Tensor]]:
    """A call that returns `function(*inputs)` and its gradient for the last input, by default of its sum."""
    *fixed, last = inputs
    last = last.detach().requires_grad_()

    def call() -> tuple[Tensor, Tensor]:
        value = function(*fixed, last)
        output = value.sum() if upstream is None and value.dim() else value
        return value.detach(), torch.autograd.grad(output, last, upstream)[0]

    return call


def seconds(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The mean time of `repeats` calls in a row."""
    _finish(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _finish(device)
    return (time.perf_counter() - start) / repeats


def first_calls(call: Callable[[], T], device: torch.device = CPU) -> tuple[T, float]:
    """The call's result, and its least time in a few tries."""
    results: list[T] = []
    times = [seconds(lambda: results.append(call()), 1, device)]
    while len(times) < FIRST_CALLS and sum(times) < FIRST_SECONDS:
        times.append(seconds(call, 1, device))
    return results[0], min(times)


class Race:
    """Calls that are timed in turns. `estimates` are their rough times, where those are known."""

    def __init__(
        self,
        calls: Mapping[str, Callable[[], object]],
        device: torch.device | str = "cpu",
        estimates: Mapping[str, float] | None = None,
    ) -> None:
        self.calls, self.device = calls, torch.device(device)
        self.samples: dict[str, list[float]] = {name: [] for name in calls}
        estimates = estimates or {name: first_calls(call, self.device)[1] for name, call in calls.items()}
        self.repeats = {name: max(1, round(TURN_SECONDS / estimates[name])) for name in calls}

    def turn(self, name: str) -> None:
        if self.repeats[name] > 1:  # the caches and the threads are as the last route left them
            self.calls[name]()
        self.samples[name].append(seconds(self.calls[name], self.repeats[name], self.device))

    def run(self, budget: float = RACE_SECONDS, most: int = MOST_ROUNDS, least: int = LEAST_ROUNDS) -> None:
        end = time.perf_counter() + budget
        for done in range(most):
            if done >= least and time.perf_counter() > end:
                return
            for name in self.calls:
                self.turn(name)

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(samples) for name, samples in self.samples.items()}


def interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int = MOST_ROUNDS, device: torch.device | str = "cpu"
) -> dict[str, float]:
    """Median seconds per call, by name."""
    race = Race(calls, device)
    race.run(most=rounds)
    return race.medians()


def wait_until_idle(window: float = 0.02, tries: int = 100) -> None:
    """Returns when no thread of this process is still spinning for more work."""
    for _ in range(tries):
        before = time.process_time()
        time.sleep(window)
        if time.process_time() - before < window / 10:
            return


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
