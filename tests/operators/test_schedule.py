import numpy as np
import pytest
import torch

from bures_ops.backends.schedule import polar_schedule, sylvester_schedule

SCHEDULES = [
    (polar_schedule(torch.float32, 64), 1e-7, 1e-7),
    (polar_schedule(torch.float32, 3000), 4e-5 / 3000, 1e-7),
    (polar_schedule(torch.float64, 64), 1e-11, 1e-14),
    (sylvester_schedule(torch.float32), 1e-7, 1e-7),
    (sylvester_schedule(torch.float64), 1e-11, 1e-14),
]


def apply(step, s):
    a, b, c = step
    return a * s + b * s**3 + c * s**5


@pytest.mark.parametrize(("schedule", "lower", "tolerance"), SCHEDULES)
def test_brings_the_whole_interval_to_one(schedule, lower, tolerance):
    s = np.concatenate([np.geomspace(lower, 1, 20_000), np.linspace(0.01, 1, 20_000)])
    for step in schedule:
        s = apply(step, s)
    assert np.abs(s - 1).max() <= tolerance


@pytest.mark.parametrize("schedule", [row[0] for row in SCHEDULES])
def test_rounding_neither_flips_a_large_value_nor_escapes(schedule):
    s = np.linspace(0.1, 1, 20_000)
    for step in schedule:
        s = apply(step, s * (1 + 1e-4))
        assert 0.05 < s.min() <= s.max() < 2
    assert np.abs(s - 1).max() < 1e-6
