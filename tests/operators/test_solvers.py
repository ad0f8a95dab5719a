"""Which solvers a call meets, and what every function takes."""

import numpy as np
import pytest
import torch

import bures_ops
from bures_ops import FrechetLoss, Moments

from .cases import F32, gaussian


def definite(d, *leading):
    rows = gaussian(d, *leading, 2 * d, d, dtype=F32)
    return rows.mT @ rows


def graded(d):
    units = torch.logspace(0, -7, d)
    return definite(d) * units * units[:, None]


ROWS = gaussian(0, 2, 300, 520, dtype=F32)


@pytest.mark.parametrize(
    ("name", "inputs", "on_cpp", "on_torch"),
    [
        ("distance", (ROWS[0, :20, :3], ROWS[1, :20, :3]), ["lanes"], ["library"]),
        ("distance", (ROWS[0, :20], ROWS[1, :20]), ["native"], ["library"]),
        ("distance", (ROWS[:, None, :99], ROWS[:, :99]), ["polar factor"], ["eigenvalues"]),
        ("frechet_distance", (ROWS[0, :20], ROWS[1, :20]), ["native"], ["library"]),
        ("frechet_distance", (Moments().update(ROWS[0]), ROWS[1, :20]), ["triangle"], ["triangle"]),
        ("covariance_distance", definite(3, 2), ["lanes"], ["library"]),
        ("covariance_distance", definite(40, 2), ["native"], ["library"]),
        ("pairwise", [definite(3, 4)], ["lanes"], ["polar factor"]),
        ("pairwise", [definite(40, 4)], ["polar factor"], ["polar factor"]),
        ("sqrtm", [definite(3)], ["lanes"], ["library"]),
        ("sqrtm", [graded(3)], ["lanes", "iteration"], ["library", "iteration"]),
        ("sqrtm", [definite(70)], ["native"], ["library"]),
        ("inv_sqrtm", [graded(70)], ["native"], ["library", "eigenvectors"]),
        ("inv_sqrtm", [graded(70).requires_grad_()], ["native", "eigenvectors"], ["library", "eigenvectors"]),
        ("transport_map", definite(3, 2), ["lanes"], ["library"]),
        ("transport_map", definite(12, 2), ["native"], ["library"]),
        (
            "transport_map",
            (definite(12), torch.ones(12, 12)),
            ["native", "any rank", "native"],
            ["library", "polar factor"],
        ),
        ("barycenter", [definite(12, 2)], ["native"], ["library"]),
        ("barycenter", [definite(12, 3)], ["newton", "rational steps"], ["newton", "rational steps"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_goes_down_its_list(shipped, solvers_run, name, inputs, on_cpp, on_torch):
    assert getattr(shipped, name)(*inputs).isfinite().all()
    assert solvers_run == (on_cpp if shipped.name == "cpp" else on_torch)


def test_the_frechet_loss_goes_down_its_list(shipped, solvers_run):
    FrechetLoss(Moments().update(ROWS[0, :, :12]), backend=shipped.name)(ROWS[1, :, :12])
    assert solvers_run == ["inverse root" if shipped.name == "cpp" else "eigenvectors"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize(
    "call",
    [
        lambda s: bures_ops.sqrtm(s),
        lambda s: bures_ops.inv_sqrtm(s, rtol=1e-9),
        lambda s: bures_ops.covariance_distance(s[0], s[1]),
        lambda s: bures_ops.transport_map(s[0], s),
        lambda s: bures_ops.geodesic(s[0], s[1], np.linspace(0, 1, 3)[::-1]),
        lambda s: bures_ops.barycenter(s, np.arange(1, 4)),
        lambda s: bures_ops.pairwise(s),
        lambda s: bures_ops.pairwise(s, s[:2]),
    ],
)
def test_arrays_of_matrices_give_arrays(call, dtype):
    stack = definite(4, 3).numpy().astype(dtype)[::-1]
    stack.flags.writeable = False
    found, expected = call(stack), call(torch.tensor(stack.copy()))
    assert isinstance(found, np.ndarray)
    np.testing.assert_array_equal(found, expected.numpy(), strict=True)


def test_an_array_beside_a_tensor_gives_a_tensor_with_a_gradient():
    a, b = definite(4, 2)
    found = bures_ops.covariance_distance(a.double().numpy(), b.requires_grad_())
    torch.testing.assert_close(found, bures_ops.covariance_distance(a.double(), b.double()))
    assert found.requires_grad
    assert bures_ops.distance(*ROWS.numpy()) == bures_ops.distance(*ROWS)
