import pytest

from . import cases, tables

ROWS = []


def pytest_collection_modifyitems(config, items):
    """Benchmarks run with --benchmark-only, and everything else without it."""
    wanted = bool(config.getoption("benchmark_only", False))
    others = [item for item in items if ("benchmark" in getattr(item, "fixturenames", ())) != wanted]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if ("benchmark" in getattr(item, "fixturenames", ())) == wanted]


@pytest.fixture(autouse=True)
def _collect_the_row(benchmark):
    yield
    if benchmark.extra_info:
        ROWS.append(benchmark.extra_info)


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter):
    result = yield
    for device in dict.fromkeys(row["device"] for row in ROWS):
        rows = [row for row in ROWS if row["device"] == device]
        terminalreporter.section(f"speed-ups on {device}, {cases.source()}")
        terminalreporter.write_line(tables.speeds(rows) + "\n\n" + tables.headline(rows))
    return result
