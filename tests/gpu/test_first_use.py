"""A GPU backend that is missing, broken or wrong is skipped, with one warning that says why."""

import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

from bures_ops import __main__ as overview
from bures_ops.backends import cuda_launch
from bures_ops.backends.cupy import CupyBackend
from bures_ops.backends.reference import Backend
from bures_ops.backends.triton import TritonBackend
from bures_ops.kernels.common.tuning import H100
from bures_ops.selection import first_use, table, trial

from .ahead_of_time import recording, run_the_papers_shapes, variants
from .interpreter import tf32

CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)


class Unsplit(Backend):
    """As if a product had been left to TF32."""

    def matmul(self, a, b, dtype):
        a, b = (torch.from_numpy(tf32(t.float().contiguous().numpy())) for t in (a, b))
        return super().matmul(a, b, dtype)


class Unwritten(Backend):
    def polar(self, m, schedule):
        return torch.full_like(m, torch.nan)


class Uncompilable(Backend):
    def cholesky(self, a, cutoff):
        raise RuntimeError("ptxas fatal\n" + "a long log " * 500)


def verdict(backend, device=CPU):
    with mock.patch.object(backend, "obstacle", return_value=None):
        return first_use.FirstUse(backend).verdict(device)


@pytest.mark.parametrize(
    ("backend", "cause"),
    [(Unsplit, "is off by"), (Unwritten, "is off by nan"), (Uncompilable, "ptxas fatal a long")],
)
def test_the_trial_finds_a_fault(backend, cause):
    with pytest.warns(RuntimeWarning, match=cause):
        reason = verdict(backend())
    assert cause in reason
    assert len(reason) < 500


def test_the_trial_runs_every_kernel_and_every_build_that_the_papers_shapes_use(monkeypatch):
    monkeypatch.setattr(trial, "_compare", lambda *_: None)
    with recording(H100) as tried:
        assert verdict(TritonBackend(), torch.device("meta")) is None
    assert {variant.kernel for variant in tried} == {variant.kernel for variant in variants(H100)}
    assert variants(H100, run_the_papers_shapes).keys() <= tried.keys()


def test_the_trial_leaves_the_random_stream_alone():
    before = torch.get_rng_state()
    assert verdict(Backend()) is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_the_kernels_pass_the_trial_with_room_to_spare(gpu_backend, monkeypatch):
    monkeypatch.setattr(trial, "TOLERANCE", {dtype: bound / 4 for dtype, bound in trial.TOLERANCE.items()})
    # A card takes none of the short cuts that looking at a rank allows a CPU.
    monkeypatch.setattr(gpu_backend.backend, "can_look", lambda _: False)
    assert verdict(*gpu_backend) is None


@pytest.fixture
def card(monkeypatch):
    """Fresh GPU backends beside a pretended card. Returns the names tried so far, and those set to fail."""
    tried, failing = [], {}

    def attempt(backend, device):
        tried.append(backend.name)
        if backend.name in failing:
            raise failing[backend.name]

    fresh = {
        "triton": TritonBackend(),
        "cupy": CupyBackend(),
        "torch": Backend(),
        "cpp": table.load("cpp"),
    }
    fresh["cupy"].installed = True
    for module in ("bures_ops.selection.table", "bures_ops.__main__"):
        monkeypatch.setattr(f"{module}.load", fresh.get)
    monkeypatch.setattr(first_use, "TRIALS", [attempt])
    monkeypatch.setattr(first_use, "is_capturing", lambda _: False)
    monkeypatch.setattr(cuda_launch, "cupy", lambda: torch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    return tried, failing


def auto_three_times():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (name,) = {table.select("auto", CARD).name for _ in range(3)}
    return name, [str(warning.message) for warning in caught]


def test_each_device_gets_one_trial(card):
    assert auto_three_times() == ("cupy", [])
    assert card[0] == ["triton", "cupy"]
    table.select("triton", torch.device("cuda", 1))
    assert card[0] == ["triton", "cupy", "triton"]


@pytest.mark.parametrize(("broken", "taken"), [("cupy", "triton"), ("triton", "torch")])
def test_auto_says_so_once_and_takes_the_next(card, monkeypatch, broken, taken):
    card[1][broken] = RuntimeError("no kernel image")
    name, (message,) = auto_three_times()
    assert name == taken
    assert f"skips backend {broken!r} on cuda:0" in message
    with pytest.raises(RuntimeError, match=r"first-use check.*no kernel image"):
        table.select(broken, CARD)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    assert f"cuda:0 (a card): auto takes {taken}" in overview.report()
    assert "no kernel image" in overview.report()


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
    assert (name, card[0]) == ("torch", [])
    assert "compute capability 8.0" in message


def test_a_capture_puts_the_trial_off(card, monkeypatch):
    monkeypatch.setattr(first_use, "is_capturing", lambda _: True)
    assert (auto_three_times(), card[0]) == (("torch", []), [])
    with pytest.raises(RuntimeError, match="before capturing a graph"):
        table.select("triton", CARD)
    monkeypatch.setattr(first_use, "is_capturing", lambda _: False)
    assert auto_three_times() == ("cupy", [])


def test_a_full_card_condemns_no_backend(card):
    card[1]["triton"] = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        table.select("auto", CARD)
    card[1].clear()
    assert auto_three_times() == ("cupy", [])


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
