"""`pytest --benchmark-only`. A rival's rounds alternate with ours, so that noise hits both alike."""

import functools
import statistics

import pytest
import torch

from .contests import CONTESTS, OURS
from .timing import Race

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
ENTRIES = [
    pytest.param(device, contest, name, id=f"{device}-{contest.topic}-{contest.problem}-{name}")
    for device in DEVICES
    for contest in CONTESTS
    for name in (OURS, *contest.rivals)
]


@functools.lru_cache(maxsize=1)
def built(contest, device):
    return contest.build(torch.device(device))


@pytest.mark.parametrize(("device", "contest", "name"), ENTRIES)
def test_speed(benchmark, device, contest, name):
    entries = built(contest, device)
    value_error, gradient_error = entries.errors(name)
    if name == OURS:  # a wrong answer is not worth timing
        assert value_error <= 1e-5
        assert gradient_error is None or gradient_error <= 2e-2
    race = Race({key: entries.calls[key] for key in (OURS, name)}, device)
    benchmark.group = f"{contest.topic} {contest.problem} on {device}"

    def call():
        entries.calls[name]()
        if device == "cuda":
            torch.cuda.synchronize()

    def our_turn_then_warm_up():
        race.turn(OURS)
        if race.repeats[name] > 1:
            race.turn(name)

    benchmark.pedantic(call, setup=our_turn_then_warm_up, rounds=race.rounds(15))
    seconds = benchmark.stats.stats.median
    benchmark.extra_info.update(
        topic=contest.topic,
        problem=contest.problem,
        device=device,
        name=name,
        route=entries.route if name == OURS else "",
        seconds=seconds,
        speed_up=1.0 if name == OURS else seconds / statistics.median(race.samples[OURS]),
        value_error=value_error,
        gradient_error=gradient_error,
    )
