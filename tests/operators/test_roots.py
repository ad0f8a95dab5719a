import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import strategies as st

import bures_ops
from bench import oracle
from bench.oracle import relative_error

from ..subject import gradients
from . import cases
from .cases import F32, F64, eigenbasis_gradient, gaussian

# dtype: (decades of condition, bound for sqrtm, bound for inv_sqrtm)
BOUNDS = {F32: (4, 1e-4, 3e-4), F64: (6, 1e-9, 1e-9)}


@pytest.fixture
def backend(matrix_backend):
    return matrix_backend


def covariance(rows):
    return torch.cov(rows.mT).float()


@pytest.mark.parametrize("dtype", [F32, F64])
def test_sqrtm_matches_scipy(backend, dtype):
    decades, bound, _ = BOUNDS[dtype]

    @backend.for_all(cases.matrices(decades))
    def _(recipe):
        a = recipe.exact().to(dtype)
        root = backend.sqrtm(a)
        assert root.dtype == dtype
        assert torch.equal(root, root.mT)
        assert (
            relative_error(root, torch.from_numpy(np.real(scipy.linalg.sqrtm(a.double().numpy())))) <= bound
        )


@pytest.mark.each_build
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("singular", [False, True])
def test_inv_sqrtm_is_the_pseudo_inverse_root(backend, dtype, singular):
    decades, _, bound = BOUNDS[dtype]

    @backend.for_all(cases.matrices(decades, singular))
    def _(recipe):
        a = recipe.exact().to(dtype)
        # At condition 1e6 a float64 eigensolver is itself only good to about the bound.
        expected = recipe.exact(-0.5) if dtype == F64 else oracle.root(a, -0.5, recipe.rank)
        assert relative_error(backend.inv_sqrtm(a), expected) <= bound


@pytest.mark.each_build
@pytest.mark.parametrize("dtype", [F32, F64])
def test_sqrtm_squares_back_at_any_condition(backend, dtype):
    @backend.for_all(st.one_of(cases.matrices(20), cases.matrices(20, singular=True)))
    def _(recipe):
        a = recipe.exact().to(dtype)
        root = backend.sqrtm(a).double()
        assert relative_error(root @ root, a.double()) <= {F32: 3e-5, F64: 1e-12}[dtype]
        assert relative_error(root, oracle.root(a)) <= {F32: 2e-3, F64: 2e-7}[dtype]


@pytest.mark.parametrize(("name", "power"), [("sqrtm", 0.5), ("inv_sqrtm", -0.5)])
@pytest.mark.parametrize("singular", [False, True])
def test_gradients_at_repeated_and_zero_eigenvalues(backend, name, power, singular):
    @backend.for_all(cases.matrices(2, singular), cases.dtypes)
    def _(recipe, dtype):
        upstream = gaussian(recipe.seed, recipe.d, recipe.d)
        found = gradients(getattr(backend, name), recipe.exact().to(dtype), upstream=upstream)[1]
        assert (
            relative_error(found, eigenbasis_gradient(recipe, upstream, power)) <= cases.GRADIENT_BOUND[dtype]
        )


@pytest.mark.parametrize("name", ["sqrtm", "inv_sqrtm"])
@pytest.mark.parametrize("rank", [2, 6])
def test_gradcheck_along_matrices_of_one_rank(backend, name, rank):
    rows = gaussian(0, 2, rank, 4).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda r: getattr(backend, name)(r.mT @ r), rows, fast_mode=True, check_undefined_grad=False
    )


def test_gradient_at_the_identity(backend):
    upstream = torch.zeros(3, 3)
    upstream[0, 1] = 1
    gradient = gradients(backend.sqrtm, torch.eye(3), upstream=upstream)[1]
    torch.testing.assert_close(gradient, (upstream + upstream.mT) / 4)


@pytest.mark.parametrize(
    ("rows", "trace"),
    [(gaussian(0, 64, 128), 83.6831), (gaussian(0, 64, 512).relu(), 102.9941)],
    ids=["128", "512"],
)
def test_singular_float32_covariances(backend, rows, trace):
    if rows.shape[1] > 128:
        backend.skip_if_interpreted()
    assert backend.sqrtm(covariance(rows)).trace().item() == pytest.approx(trace, rel=1e-3)


def test_autocast_and_reduced_precision_products_change_no_bit(backend):
    a = covariance(gaussian(0, 32, 128).relu())
    expected = backend.sqrtm(a)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(backend.device.type, torch.bfloat16):
            found = backend.sqrtm(a)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(found, expected)
    assert found.trace().item() == pytest.approx(35.2513, rel=1e-3)


@pytest.mark.parametrize("name", ["sqrtm", "inv_sqrtm"])
def test_the_zero_matrix(backend, name):
    assert not any(t.any() for t in gradients(getattr(backend, name), torch.zeros(5, 5)))


@pytest.mark.parametrize("name", ["sqrtm", "inv_sqrtm"])
def test_only_the_entries_that_are_not_semi_definite_are_nan(backend, name):
    good = torch.tensor([[2.0, 1], [1, 2]])
    bad = [
        [[1, 2], [2, 1]],
        [[0, 1], [1, 0]],
        [[-1, 0], [0, -1]],
        [[1, 0], [0, -2e-2]],
        [[2, 1], [0.99, 2]],
        [[1, torch.nan], [0, 1]],
        [[torch.inf, 0], [0, 1]],
    ]
    with backend.warns_on_a_cpu("not symmetric .* or is not positive semi-definite"):
        root, gradient = gradients(getattr(backend, name), torch.cat([good[None], torch.tensor(bad)]))
    assert root[1:].isnan().all()
    assert gradient[1:].isnan().all()
    assert gradient[0].isfinite().all()
    assert relative_error(root[0], oracle.root(good, 0.5 if name == "sqrtm" else -0.5)) < 1e-5


def test_negative_eigenvalues_at_rounding_level_count_as_zero(backend):
    a = torch.tensor([[4, 1e-8, 0, 0], [1e-8, 1e-20, 1e-9, 0], [0, 1e-9, 1e-21, 0], [0, 0, 0, -1e-7]])
    torch.testing.assert_close(backend.sqrtm(a), torch.diag(torch.tensor([2.0, 0, 0, 0])))


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("rtol", "rank"), [(0.3, 2), (2e-2, 3), (None, 4), (0.0, 4)])
def test_rtol_cuts_eigenvalues_relative_to_the_largest(backend, dtype, rtol, rank):
    axes = torch.linalg.qr(gaussian(0, 4, 4)).Q
    a = (axes * torch.tensor([50, 20, 2, 0.5]) @ axes.mT).to(dtype)
    assert relative_error(backend.inv_sqrtm(a, rtol=rtol), oracle.root(a, -0.5, rank)) <= BOUNDS[dtype][2]


def test_only_an_rtol_cuts_a_small_variable_from_a_singular_matrix(backend):
    a = torch.block_diag(torch.full((2, 2), 0.5), torch.tensor(1e-12))
    kept = torch.block_diag(torch.full((2, 2), 0.5), torch.tensor(1e6))
    torch.testing.assert_close(backend.inv_sqrtm(a), kept, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(backend.inv_sqrtm(a, rtol=4e-6), kept * (kept < 1))
    torch.testing.assert_close(backend.inv_sqrtm(a, rtol=1e-13), kept, rtol=1e-3, atol=1e-5)


def test_rtol_cuts_a_definite_matrix_too(backend):
    a = torch.diag(torch.tensor([1, 1e-14]))
    torch.testing.assert_close(backend.inv_sqrtm(a, rtol=4e-6), torch.diag(torch.tensor([1.0, 0])))
    torch.testing.assert_close(backend.inv_sqrtm(a, rtol=1e-16), torch.diag(torch.tensor([1, 1e7])))


@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_rank_shows_through_features_of_unequal_scale(backend, dtype):
    count = 2 if backend.interpreted else 300
    rows = (gaussian(0, count, 9, 10) * gaussian(1, count, 1, 10).exp()).to(dtype)
    null = torch.linalg.svd(rows.double()).Vh[:, 9:]
    gradient = gradients(backend.sqrtm, rows.mT @ rows, upstream=null.mT @ null)[1]
    assert gradient.abs().max() < 1  # a pivot of rounding noise would make it 1e3 or more


def test_a_cpu_takes_every_matrix_that_is_nearly_semi_definite():
    axes = torch.linalg.qr(gaussian(0, 20, 80, 80)).Q
    a = (axes * torch.tensor([1] + [3e-6] * 78 + [-2e-6]) @ axes.mT).float()
    root = bures_ops.sqrtm(a)
    assert (torch.linalg.matrix_norm(root @ root - a) <= 1e-4).all()
    assert bures_ops.covariance_distance(a, a).isfinite().all()


def test_one_negative_eigenvalue_does_not_erase_small_positive_ones():
    a = torch.diag(torch.tensor([1] + [3e-6] * 254 + [-2e-6]))
    assert relative_error(bures_ops.sqrtm(a), oracle.root(a)) <= 2e-3


@pytest.mark.parametrize("small", [1e-2, 1e-4, 1e-6, 1e-7, 1e-8, 1e-10])
def test_the_gradient_at_a_tiny_eigenvalue(cpp, small):
    a = torch.diag(torch.tensor([1, 0.5, small]))
    s = a.double().diagonal().sqrt()
    torch.testing.assert_close(gradients(cpp.sqrtm, a)[1], (1 / (s + s[:, None])).float(), rtol=3e-5, atol=0)
