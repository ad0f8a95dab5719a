import pytest
import torch
from hypothesis import strategies as st

from bench import oracle
from bures_ops.selection import solvers
from bures_ops.selection.table import load

from ..subject import gradients, steer
from . import cases
from .cases import F32, F64, gaussian


@pytest.fixture
def backend(matrix_backend):
    return matrix_backend


def pairs(decades, singular):
    def of_size(d):
        one = st.one_of(*(cases.matrices(decades, flag, d) for flag in {False, singular}))
        return st.tuples(one, one)

    return st.integers(2, 40).flatmap(of_size)


def gram(rows):
    return rows.mT @ rows


def test_matches_pot(backend):
    ot = pytest.importorskip("ot")

    @backend.for_all(pairs(4, singular=False), cases.dtypes)
    def _(recipes, dtype):
        a, b = (recipe.exact().div(recipe.scale).to(dtype) for recipe in recipes)
        mean = torch.zeros(len(a), dtype=F64)
        expected = ot.gaussian.bures_wasserstein_distance(mean, mean, a.double(), b.double()) ** 2
        found = backend.covariance_distance(a, b)
        assert found.dtype == dtype
        assert abs(found - expected) <= cases.VALUE_BOUND[dtype] * (a + b).trace()


@pytest.mark.parametrize(("dtype", "bound"), [(F32, 2e-3), (F64, 1e-7)])
def test_holds_at_any_rank_and_condition(backend, dtype, bound):
    @backend.for_all(pairs(12, singular=True))
    def _(recipes):
        a, b = (recipe.exact().to(dtype) for recipe in recipes)
        value, *slopes = gradients(backend.covariance_distance, a, b)
        nuclear = torch.linalg.matrix_norm(recipes[0].exact(0.5) @ recipes[1].exact(0.5), "nuc")
        traces = (a.double() + b).trace()
        assert value >= 0
        assert abs(value - (traces - 2 * nuclear)) <= bound * traces
        assert all(slope.isfinite().all() for slope in slopes)


@pytest.mark.parametrize("ranks", [(6, 7), (2, 7), (2, 2)])
def test_gradcheck_over_all_pairs(backend, ranks):
    x, y = gaussian(0, 2, 1, ranks[0], 4).requires_grad_(), gaussian(1, 2, ranks[1], 4).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, y: backend.covariance_distance(gram(x), gram(y)),
        (x, y),
        fast_mode=True,
        check_undefined_grad=False,
    )


def test_float32_gradient_is_identity_minus_the_transport_map(backend):
    a, b = gram(gaussian(0, 30, 9)), gram(gaussian(1, 30, 9))
    root, inverse = oracle.root(a), oracle.root(a, -0.5)
    expected = torch.eye(9) - inverse @ oracle.root(root @ b @ root) @ inverse
    assert (
        oracle.relative_error(gradients(backend.covariance_distance, a.float(), b.float())[1], expected)
        < 3e-4
    )


def test_the_null_null_block_of_the_gradient_is_zero(backend):
    rows = gaussian(0, 2, 5)
    null = torch.linalg.svd(rows).Vh[2:]
    gradient = gradients(backend.covariance_distance, gram(rows), gram(gaussian(1, 9, 5)))[1]
    assert (null @ gradient @ null.mT).norm() <= 1e-10 * gradient.norm()


def test_all_pairs_factor_each_matrix_once(backend, monkeypatch):
    monkeypatch.setattr(solvers, "COPIED_ELEMENTS", 0)
    steer(monkeypatch, without=["programs"])  # those factor a pair on the chip
    adapter, factored = load(backend.name), []
    original = adapter.checked_cholesky

    def counting(a, *rest):
        factored.append(a.shape[:-2].numel())
        return original(a, *rest)

    monkeypatch.setattr(adapter, "checked_cholesky", counting)
    a, b = gram(gaussian(0, 3, 1, 20, 9)), gram(gaussian(1, 2, 20, 9))
    torch.testing.assert_close(backend.covariance_distance(a, b), oracle.covariance_distance(a, b))
    assert factored == [3, 2]


def test_a_matrix_that_is_not_semi_definite_spoils_its_own_pairs_alone(backend):
    a = torch.stack([torch.eye(3), -torch.eye(3), torch.full((3, 3), torch.nan), torch.zeros(3, 3)])
    with backend.warns_on_a_cpu("not positive semi-definite"):
        value, slope, _ = gradients(backend.covariance_distance, a, 4 * torch.eye(3))
    torch.testing.assert_close(value, torch.tensor([3, torch.nan, torch.nan, 12]), equal_nan=True)
    assert slope.isfinite().all((1, 2)).tolist() == [True, False, False, True]


def test_ranges_that_barely_overlap(backend):
    """Most singular values of M are zero, where the eigenvalues of M M^T would each leave 1e-8."""
    axes = torch.linalg.qr(gaussian(0, 100, 100)).Q
    x, y = gaussian(1, 50, 50) @ axes[:50], gaussian(2, 51, 51) @ axes[49:]
    x[0] += 300 * axes[49]
    y[0] += 300 * axes[49]
    options = {"center": False, "normalize": False}
    traces = x.square().sum() + y.square().sum()
    expected = traces - oracle.terms(x, y, **options)[1]
    assert abs(backend.covariance_distance(gram(x), gram(y)) - expected) <= 1e-7 * traces
