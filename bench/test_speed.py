"""`pytest --benchmark-only`: the contests on the CPU. `python -m bench.gpu` runs them on a card."""

import re

import pytest

from . import referee
from .contests import CONTESTS, OURS
from .timing import RACE_SECONDS


@pytest.mark.parametrize("contest", CONTESTS, ids=lambda contest: re.sub(r",? ", "-", contest.name))
def test_speed(benchmark, worker, announce, pytestconfig, contest):
    task = referee.run, contest, RACE_SECONDS, pytestconfig.getoption("all_contests", False)
    result = benchmark.pedantic(lambda: worker.submit(*task).result())
    # What --benchmark-json and --benchmark-compare keep is our call's time, not the whole contest's.
    benchmark.stats.stats.data[:] = [result["routes"][OURS]["seconds"]]
    benchmark.extra_info.update(result)
    announce(result)
    assert referee.fault(result) is None
