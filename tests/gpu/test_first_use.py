"""A GPU backend that is missing or broken is skipped, with one warning that says why."""

import subprocess
import sys
import warnings

import pytest
import torch

from bures_ops import __main__ as overview
from bures_ops.backends import cuda_launch
from bures_ops.backends.cupy import CupyBackend
from bures_ops.backends.reference import Backend
from bures_ops.backends.triton import TritonBackend
from bures_ops.kernels.common import tuning
from bures_ops.selection import first_use, table
from bures_ops.selection.solvers import quicker_expression

from .ahead_of_time import recording, run_distance, run_the_papers_shapes, variants

CARD = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """Fresh GPU backends beside a pretended card."""
    fresh = {"triton": TritonBackend(), "cupy": CupyBackend(), "torch": Backend(), "cpp": table.load("cpp")}
    fresh["cupy"].installed = True
    for module in ("bures_ops.selection.table", "bures_ops.__main__"):
        monkeypatch.setattr(f"{module}.load", fresh.get)
    monkeypatch.setattr(first_use, "is_capturing", lambda _: False)
    monkeypatch.setattr(cuda_launch, "cupy", lambda: torch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))


def auto_three_times():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (name,) = {table.select("auto", CARD).name for _ in range(3)}
    return name, [str(warning.message) for warning in caught]


def test_auto_may_fall_back_and_a_named_backend_may_not(card):
    assert auto_three_times() == ("cupy", [])
    auto, named = table.select("auto", CARD), table.select("cupy", CARD)
    assert [each.backend.name for each in auto.candidates] + [auto.fallback.name] == [
        "cupy",
        "triton",
        "torch",
    ]
    assert (named.candidates, named.fallback) == (auto.candidates[:1], None)
    assert table.select("cupy", torch.device("cuda", 1)).candidates != named.candidates


def test_the_overview_names_a_family_that_fails(card, monkeypatch):
    def fail(*_):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(first_use.trial, "run", fail)
    monkeypatch.setattr(tuning, "card", lambda _: tuning.H100)
    m = torch.eye(3)
    monkeypatch.setattr(overview, "warm_up", lambda d: table.select("auto", d).matmul(m, m, m.dtype))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    report = overview.report()
    assert "cuda:0 (a card): auto takes cupy" in report
    assert (
        "matmul of torch.float32 3 x 3 failed their first-use check (RuntimeError: no kernel image)" in report
    )


def test_the_warm_up_builds_what_the_papers_shapes_use():
    with recording(tuning.H100) as built:
        for n, d in overview.BATCHES:
            run_distance(TritonBackend(), n, d, quicker_expression(n, n, d, 1), torch.float32)
    assert variants(tuning.H100, run_the_papers_shapes).keys() <= built.keys()


def test_a_missing_cupy_is_no_cause_for_a_warning(card):
    table.load("cupy").installed = False
    assert auto_three_times() == ("triton", [])


def test_a_broken_cupy_is(card, monkeypatch):
    monkeypatch.setattr(cuda_launch, "cupy", lambda: len(None))
    name, (message,) = auto_three_times()
    assert name == "triton"
    assert "CuPy cannot be imported (TypeError" in message


def test_an_old_card_gets_torch(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    name, (message,) = auto_three_times()
    assert name == "torch"
    assert "compute capability 8.0" in message


@pytest.mark.slow
def test_the_package_works_beside_a_broken_triton_and_cupy(tmp_path):
    for name in ("triton", "cupy"):
        (tmp_path / f"{name}.py").write_text("raise TypeError('built for another CUDA')")
    script = """
import sys, torch._dynamo  # torch's compiler does not survive a broken Triton, so it gets the real one first
sys.modules.pop("triton")
sys.path.insert(0, sys.argv[1])
from bures_ops.__main__ import report
print(report())
"""
    output = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    )
    assert "triton not usable: Triton cannot be imported (TypeError: built for another CUDA)" in output.stdout
    assert "torch  usable" in output.stdout
