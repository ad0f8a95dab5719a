"""Rounding is not indefiniteness: half precision, autocast, and the limits of what is accepted."""

import warnings

import pytest
import torch
from hypothesis import strategies as st

import bures_ops
from bench import oracle

from ..subject import gradients
from . import cases
from .cases import F32, gaussian

HALVES = [torch.float16, torch.bfloat16]


def assert_accepted(backend, a):
    root, slope = gradients(backend.sqrtm, a)
    assert (root @ root - a).norm() <= 5e-2 * a.float().norm()
    others = *gradients(backend.inv_sqrtm, a), *gradients(backend.covariance_distance, a, torch.eye(len(a)))
    assert all(t.isfinite().all() for t in (slope, *others))


def test_one_rounding_of_asymmetry(matrix_backend):
    a = torch.tensor([[300, 100], [100.5, 200]], dtype=torch.bfloat16)
    assert matrix_backend.sqrtm(a).trace().item() == pytest.approx(30.773, abs=1e-3)


@pytest.mark.parametrize("ridge", [0, 1e-5])
def test_a_covariance_made_under_autocast(matrix_backend, ridge):
    with torch.autocast("cpu", torch.bfloat16):
        a = torch.cov(gaussian(0, 6, 12, dtype=F32).mT)
    assert_accepted(matrix_backend, a + ridge * torch.eye(12) if ridge else a)


@pytest.mark.parametrize("dtype", HALVES)
def test_any_covariance_rounded_to_half_precision(matrix_backend, dtype):
    @matrix_backend.for_all(st.one_of(cases.matrices(6), cases.matrices(6, singular=True)), st.booleans())
    def _(recipe, skew):
        a = recipe.exact() / recipe.scale
        noise = skew * torch.finfo(dtype).eps * gaussian(recipe.seed, recipe.d, recipe.d).clamp(-1, 1) / 2
        a = (a * (1 + noise)).to(dtype)
        root = matrix_backend.sqrtm(a)
        assert (root @ root - a).norm() <= 5e-2 * a.float().norm()
        assert matrix_backend.inv_sqrtm(a).isfinite().all()
        assert matrix_backend.covariance_distance(a, torch.eye(recipe.d)).isfinite()


def test_the_negative_part_decides(matrix_backend):
    @matrix_backend.for_all(cases.seeds, st.integers(1, 20), st.integers(1, 20), cases.dtypes)
    def _(seed, positive, negative, dtype):
        axes = torch.linalg.qr(gaussian(seed, positive + negative, positive + negative)).Q
        above, below = gaussian(seed + 1, positive).exp(), gaussian(seed + 2, negative).exp()
        near, far = (
            (axes * torch.cat([above / above.norm(), -share * below / below.norm()]) @ axes.mT).to(dtype)
            for share in (0.99e-2, 1.02e-2)
        )
        assert oracle.relative_error(matrix_backend.sqrtm(near), oracle.root(near)) <= 2e-3
        with matrix_backend.warns_on_a_cpu("not positive semi-definite"):
            assert matrix_backend.sqrtm(far).isnan().all()


def test_a_dropped_negative_direction_is_not_inverted(matrix_backend):
    a = torch.tensor([4, -1e-3]).diag()
    torch.testing.assert_close(matrix_backend.inv_sqrtm(a), torch.tensor([0.5, 0]).diag())


@pytest.mark.parametrize(
    ("a", "causes"),
    [
        (torch.tensor([[2, 1], [0.99, 2]]), ["not symmetric"]),
        (torch.tensor([[2, 1], [0.5, 2]], dtype=torch.bfloat16), ["not symmetric"]),
        (-torch.eye(2), ["not positive semi-definite"]),
        (torch.full((2, 2), torch.nan), []),
    ],
)
def test_one_warning_names_the_cause(a, causes):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            assert bures_ops.covariance_distance(a.expand(3, 2, 2), a).isnan().all()
    assert len(caught) == len(causes)
    assert all(cause in str(warning.message) for cause, warning in zip(causes, caught, strict=True))


@pytest.mark.slow
def test_the_gpu_kernels_decide_on_the_device(blind):
    near = torch.cov(gaussian(0, 6, 12).mT).bfloat16().float()
    a = torch.stack([near, torch.eye(12), -near])
    root = blind.sqrtm(a)
    assert root.isnan().any((1, 2)).tolist() == [False, False, True]
    assert oracle.relative_error(root[:2], oracle.root(a[:2])) <= 2e-3
