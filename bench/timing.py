"""Timing on a noisy machine: routes take turns, so that each sees the same noise."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

# A turn repeats a quick call for about this long, so that it runs warm, as in a training loop.
TURN_SECONDS = 0.02
# Slow calls get fewer rounds, down to three, to keep a race near this long.
RACE_SECONDS = 15
# SciPy's threads spin for a while after a call, and would take a core from the next round's first turn.
SETTLE_SECONDS = 0.15


def forward_backward(function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    """A call that returns `function(*inputs)` and the gradient of its sum for the last input."""
    *fixed, last = inputs
    last = last.detach().requires_grad_()

    def call() -> tuple[Tensor, Tensor]:
        value = function(*fixed, last)
        return value.detach(), torch.autograd.grad(value.sum() if value.dim() else value, last)[0]

    return call


def seconds(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The mean time of `repeats` calls in a row."""
    _finish(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _finish(device)
    return (time.perf_counter() - start) / repeats


class Race:
    """Calls that are timed in turns."""

    def __init__(self, calls: Mapping[str, Callable[[], object]], device: torch.device | str = "cpu") -> None:
        self.calls, self.device = calls, torch.device(device)
        self.samples: dict[str, list[float]] = {name: [] for name in calls}
        self.repeats, self.round_seconds = {}, 0.0
        for name, call in calls.items():
            warm_up = seconds(call, 1, self.device)
            once = warm_up if warm_up > 1 else seconds(call, 1, self.device)
            self.repeats[name] = max(1, round(TURN_SECONDS / once))
            self.round_seconds += once * self.repeats[name]

    def rounds(self, most: int) -> int:
        return min(most, max(3, int(RACE_SECONDS / self.round_seconds)))

    def turn(self, name: str) -> None:
        self.samples[name].append(seconds(self.calls[name], self.repeats[name], self.device))

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(samples) for name, samples in self.samples.items()}


def interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int, device: torch.device | str = "cpu"
) -> dict[str, float]:
    """Median seconds per call, by name."""
    race = Race(calls, device)
    for _ in range(race.rounds(rounds)):
        for name in calls:
            race.turn(name)
        time.sleep(SETTLE_SECONDS)
    return race.medians()


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
