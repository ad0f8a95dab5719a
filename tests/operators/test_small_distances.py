"""The metric itself: right near zero, exactly zero for equal inputs, and with a finite gradient there."""

import math

import pytest
import torch
from hypothesis import strategies as st

import bures_ops
from bench import oracle
from bures_ops import Moments
from bures_ops.backends.lapack import PANELS_FROM

from ..subject import gradients
from . import cases, exact
from .cases import F32, F64, UNBIASED, gaussian

# dtype: (decades of condition, the bound on the root over sqrt(T))
ROOT = {F32: (3, 1e-5), F64: (6, 1e-11)}
gaps = st.sampled_from([1, 0.3, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 1e-9, 1e-12])


def assert_root(found, square, traces):
    assert abs(found.item() - math.sqrt(square)) <= ROOT[found.dtype][1] * math.sqrt(traces)


def stretched(rows, gap, seed):
    d = rows.shape[-1]
    return rows @ (torch.eye(d, dtype=F64) + gap / 3 * gaussian(seed, d, d) / math.sqrt(d))


def symmetric_gram(rows, dtype):
    a = (rows.mT @ rows).to(dtype)
    return (a + a.mT) / 2


@pytest.mark.parametrize("dtype", [F32, F64])
def test_near_equal_batches(backend, dtype):
    @backend.for_all(cases.seeds, st.integers(2, 30), st.integers(1, 9), st.integers(0, ROOT[dtype][0]), gaps)
    def _(seed, n, d, decades, gap):
        x = gaussian(seed, n, d) @ cases.Matrix(seed, d, d, 10**decades, "geometric", 1).exact(0.5)
        x, y = x.to(dtype), stretched(x.flip(0), gap, seed + 1).to(dtype)
        found = backend.distance(x, y, squared=False, **UNBIASED)
        assert_root(found, exact.rows_distance(x, y), oracle.terms(x, y, **UNBIASED)[0])


@pytest.mark.parametrize("dtype", [F32, F64])
def test_near_equal_covariances(matrix_backend, dtype):
    recipes = st.integers(1, 8).flatmap(lambda d: cases.matrices(ROOT[dtype][0], d=d))

    @matrix_backend.for_all(recipes, gaps)
    def _(recipe, gap):
        root = recipe.exact(0.5)
        a, b = symmetric_gram(root, dtype), symmetric_gram(stretched(root, gap, recipe.seed + 1), dtype)
        found = matrix_backend.covariance_distance(a, b, squared=False)
        assert_root(found, exact.covariance_distance(a, b), (a + b).trace())


def test_float64_values_up_to_condition_1e8(matrix_backend):
    @matrix_backend.for_all(st.integers(1, 8).flatmap(lambda d: st.tuples(*[cases.matrices(8, d=d)] * 2)))
    def _(recipes):
        a, b = (recipe.exact() / recipe.scale for recipe in recipes)
        assert (
            abs(matrix_backend.covariance_distance(a, b) - exact.covariance_distance(a, b))
            <= 1e-10 * (a + b).trace()
        )


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("side", [-1, 0], ids=["below", "above"])
@pytest.mark.parametrize("gap", [0.5, 1e-2, 1e-4, 0])
def test_on_both_sides_of_the_crossover(shipped, dtype, side, gap):
    """B = T A T for a positive definite T, which is then the transport map."""
    d = PANELS_FROM + side
    root = cases.Matrix(0, d, d, 10 ** ROOT[dtype][0], "geometric", 1).exact(0.5)
    move = gap * cases.Matrix(1, d, d, 10, "geometric", 1).exact()
    a, b = symmetric_gram(root, dtype), symmetric_gram(root + root @ move, dtype)
    square, slope, _ = gradients(shipped.covariance_distance, a, b)
    assert_root(square.sqrt(), (root @ move).square().sum(), (a + b).trace())
    assert_root(
        shipped.covariance_distance(a, b, squared=False), (root @ move).square().sum(), (a + b).trace()
    )
    assert (slope + move).norm() <= cases.GRADIENT_BOUND[dtype] * math.sqrt(d)


def test_an_eigenvalue_of_the_product_that_rounds_to_zero(matrix_backend):
    a = cases.Matrix(29012, 4, 4, 1e8, "one small", 1).exact()
    assert matrix_backend.covariance_distance(a, a * (1 + 1e-15)) <= 1e-20


def test_a_small_distance_and_its_roots_gradient(backend):
    x = gaussian(0, 128, 16)
    x, y = x.float(), (x + 3e-4 * gaussian(1, 128, 16)).float()
    assert backend.distance(x, y, **UNBIASED).item() == pytest.approx(1.120e-7, rel=5e-3)
    value, _, slope = gradients(backend.distance, x, y, squared=False, **UNBIASED)
    expected = exact.rows_gradients(x, y)[1] / (2 * math.sqrt(exact.rows_distance(x, y)))
    assert value.item() == pytest.approx(math.sqrt(1.120e-7), rel=5e-3)
    assert oracle.relative_error(slope, expected) <= 2e-2


def test_a_set_against_itself(backend):
    if not backend.interpreted:
        x = 1500 * gaussian(6, 4000, 48, dtype=F32)
        assert backend.frechet_distance(x, x) == 0
    identity = torch.eye(5, dtype=F64)
    assert backend.covariance_distance(identity, identity) == 0


def test_equal_batches_give_exactly_zero_and_a_zero_gradient(backend):
    @backend.for_all(cases.batches(count=1), cases.dtypes, cases.options)
    def _(recipes, dtype, options):
        x = recipes[0].make(dtype)
        assert not any(
            t.any() for t in gradients(backend.distance, x, x.contiguous(), squared=False, **options)
        )
        assert backend.frechet_distance(x, x.contiguous()) == 0


def test_equal_matrices_give_exactly_zero_and_a_zero_gradient(matrix_backend):
    @matrix_backend.for_all(st.one_of(cases.matrices(20), cases.matrices(20, singular=True)), cases.dtypes)
    def _(recipe, dtype):
        a = recipe.exact().to(dtype)
        assert not any(
            t.any() for t in gradients(matrix_backend.covariance_distance, a, a.clone(), squared=False)
        )


def test_all_pairs_have_a_zero_diagonal(backend):
    x = gaussian(0, 3, 9, 4, dtype=F32)
    for function, stack in ((backend.frechet_distance, x), (backend.covariance_distance, x.mT @ x)):
        assert torch.equal(function(stack[:, None], stack[None]) == 0, torch.eye(3, dtype=torch.bool))


def test_the_metric_between_moments(matrix_backend):
    x = gaussian(0, 40, 6)
    y = stretched(x, 1e-8, 1)
    square = exact.rows_distance(x, y) + (x.mean(0) - y.mean(0)).square().sum()
    first, again, second = (Moments().update(t.to(matrix_backend.device)) for t in (x, x, y))
    assert matrix_backend.frechet_distance(first, again, squared=False) == 0
    for other in (second, y):
        assert_root(matrix_backend.frechet_distance(first, other, squared=False), square, 12)


def test_the_metric_keeps_a_nan_and_reaches_the_loss():
    x, y = gaussian(0, 2, 9, 4), gaussian(1, 9, 4)
    torch.testing.assert_close(
        bures_ops.BuresLoss(squared=False)(x, y), cases.oracle_distance(x, y).sqrt().mean()
    )
    x[0, 0, 0] = torch.inf
    assert bures_ops.distance(x, x, squared=False).isnan().tolist() == [True, False]


@pytest.mark.parametrize("stretch", [1.002, 1.01])
@pytest.mark.parametrize("shape", [(1_000_000, 3), (4, 500_000)], ids=str)
def test_long_sums_of_few_distinct_values(shipped, shape, stretch):
    x = (gaussian(0, *shape) > 0.5).double()
    size = math.sqrt(math.fsum((x - x.mean(0)).square().flatten().tolist()))
    found = shipped.distance(x, stretch * x, normalize=False, squared=False)
    assert abs(found - (stretch - 1) * size) <= 1e-11 * math.hypot(size, stretch * size)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("gap", [0, 2**-8, 1])
@pytest.mark.parametrize(("n", "d"), [(4, 8), (40, 64)])
def test_repeated_rows_leave_exactly_null_directions(backend, dtype, gap, n, d):
    for seed in range(1 if backend.interpreted else 6):
        x = gaussian(seed, n, d).half().to(dtype)[torch.arange(n) % (n - 1 - seed % 2 * (n // 2 - 1))]
        centred = x.double() - x.double().mean(0)
        square, _, slope = gradients(backend.distance, x, (1 + gap) * x.flip(0), normalize=False)
        assert_root(
            square.sqrt(), (gap * centred).square().sum(), (1 + (1 + gap) ** 2) * centred.square().sum()
        )
        cases.assert_gradient(slope, 2 * gap * centred.flip(0), centred.norm())
