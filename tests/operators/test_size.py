"""Tall and wide inputs build no square matrix of their long side."""

import mmap
import sys

import pytest
import torch

from bench import oracle
from bures_ops.selection.solvers import cheaper_expression

from ..subject import gradients
from .cases import F32, F64, assert_gradient, assert_value, gaussian


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("n", "m", "d"), [(50_000, 50_000, 16), (16, 16, 100_000), (50_000, 4, 32)])
def test_saved_tensors_stay_within_the_size_of_the_inputs(backend, dtype, n, m, d):
    backend.skip_if_interpreted()
    x, y = gaussian(0, n, d, dtype=dtype), gaussian(1, m, d, dtype=dtype).requires_grad_()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        found = backend.distance(x, y)
    found.backward()
    assert 0 < sum(sizes) <= 3 * (n + m) * d
    assert y.grad.isfinite().all()
    assert_value(found.detach(), x, y.detach())


@pytest.mark.parametrize(
    ("n", "m", "d", "expression"),
    [
        (256, 256, 128, "feature"),
        (64, 64, 200, "kernel"),
        (128, 128, 128, "kernel"),
        (50_000, 2, 2048, "kernel"),
        (2048, 256, 2048, "kernel"),
        (2048, 50_000, 2048, "feature"),
    ],
)
def test_auto_takes_the_cheaper_expression(n, m, d, expression):
    assert cheaper_expression(n, m, d) == expression


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="relies on pages of zeros that cost no memory")
def test_offsets_past_32_bits(cpp):
    """The batch is contiguous float32, so the kernels read it in place. Only its last rows are written."""
    n, d = 2**15 + 2, 2**16
    x = torch.frombuffer(mmap.mmap(-1, 4 * n * d, flags=mmap.MAP_PRIVATE), dtype=F32).view(n, d)
    last, y = gaussian(0, 2, d, dtype=F32), gaussian(1, 2, d, dtype=F32)
    x[-2:] = last
    y += last
    value, slope = gradients(lambda y: cpp.distance(x, y, center=False, covariance="mean"), y)

    def expected(y):
        first, second = (
            oracle.prepared(last.double(), center=False) / n**0.5,
            oracle.prepared(y, center=False) / 2**0.5,
        )
        return 2 / n + 1 - 2 * torch.linalg.matrix_norm(first @ second.mT, "nuc")

    torch.testing.assert_close(value, expected(y.double()).float())
    assert_gradient(slope, gradients(expected, y.double())[1], 0)
