"""What stands in for a card can itself fail: each planted fault is caught."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from bench.oracle import relative_error
from bures_ops.backends import cuda_kernels
from bures_ops.kernels.common import launch, matmul
from bures_ops.kernels.common.tuning import Config

from . import edges, emulation
from .memory_checker import checking_memory

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")


@triton.jit
def bare_product(a, out):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(a + at)))


@triton.jit
def rotate(data, shift, BARRIER: tl.constexpr):
    at = tl.arange(0, 32)
    values = tl.load(data + at + shift)
    if BARRIER:
        tl.debug_barrier()
    tl.store(data + at, values)


def test_a_bare_dot_is_rounded_to_tf32():
    a, out = edges.gaussian(32, 32, dtype=edges.F32), torch.empty(32, 32)
    launch.launch(bare_product, Config(4), 1, a, out)
    assert 1e-4 < relative_error(out, a.double() @ a.double()) < 2e-3


def test_an_output_that_no_kernel_writes_is_nan(monkeypatch):
    monkeypatch.setattr(matmul, "launch", lambda *_, **__: None)
    assert matmul.matmul(torch.ones(3, 3), torch.ones(3, 3), (False, False)).isnan().all()


@pytest.mark.parametrize(
    ("programs", "shift", "barrier", "fault"),
    [(1, 1, False, "no barrier between"), (2, 1, True, "another program"), (1, 2, True, "outside")],
)
def test_the_memory_checker_finds(programs, shift, barrier, fault):
    with checking_memory():
        launch.launch(rotate, Config(4), 1, torch.zeros(33), 1, BARRIER=True)
        with pytest.raises(InterpreterError, match=fault):
            launch.launch(rotate, Config(4), programs, torch.zeros(33), shift, BARRIER=barrier)


@pytest.mark.slow
@pytest.mark.parametrize("falling", [False, True])
@pytest.mark.parametrize(
    ("barrier", "edge"),
    [
        ("__syncthreads();", edges.factor_and_solve(33, 33, edges.F64)),
        ("__syncwarp();", edges.polar(9, 9, edges.F64)),
    ],
    ids=["block", "warp"],
)
def test_the_emulation_notices_a_missing_barrier(cupy_backend, monkeypatch, barrier, edge, falling):
    source = cuda_kernels.CudaKernel.source
    monkeypatch.setattr(cuda_kernels.CudaKernel, "source", lambda self: source(self).replace(barrier, ""))
    monkeypatch.setattr(emulation, "falling", falling)
    inputs = edge.inputs()
    try:
        error = relative_error(edge.compute(cupy_backend.backend, *inputs)[0], edge.answer(*inputs)[0])
    except RuntimeError as fault:
        error = str(fault)
    assert "not all threads reach" in error if isinstance(error, str) else not error < 1e-3
