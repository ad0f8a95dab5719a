import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from . import machine, mkl, tables

RESULTS = pytest.StashKey[list]()
MACHINE = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption(
        "--all-contests",
        action="store_true",
        help="with --benchmark-only: every contest, not just the headline",
    )


def pytest_configure(config):
    config.stash[RESULTS] = []
    config.option.benchmark_quiet = True  # the plugin's own table is twice as wide as a terminal


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Benchmarks run with --benchmark-only, and everything else without it. -k picks from all contests."""
    timing = bool(config.getoption("benchmark_only", False))
    every = config.getoption("all_contests", False) or config.getoption("keyword")

    def wanted(item):
        if "benchmark" not in getattr(item, "fixturenames", ()):
            return not timing
        return timing and (every or item.callspec.params["contest"].headline)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(scope="session")
def worker(pytestconfig):
    """A process of its own, because this one has imported torch and can no longer unhinder MKL."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=mkl.unhinder) as pool:
        pytestconfig.stash[MACHINE] = pool.submit(machine.describe).result()
        yield pool


@pytest.fixture
def announce(pytestconfig, capsys):
    """Shows a result at once, and keeps it for the table."""

    def show(result):
        pytestconfig.stash[RESULTS].append(result)
        with capsys.disabled():
            print(f"\n{result['name']}: {tables.outcome(result)} ", end="", flush=True)

    return show


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter, config):
    outcome = yield
    if results := config.stash.get(RESULTS, None):
        terminalreporter.section("speed-ups on the CPU")
        terminalreporter.write_line(f"{tables.machine(config.stash[MACHINE])}\n\n{tables.terminal(results)}")
    return outcome
