import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import strategies as st

import bures_ops
from bench import oracle

from ..subject import Recording
from . import cases
from .cases import EXPRESSIONS, F32, F64, UNBIASED, VALUE_BOUND, assert_value, gaussian


@pytest.mark.each_build
@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_matches_the_oracle(backend, dtype, expression):
    @backend.for_all(cases.batches(), cases.options)
    def _(recipes, options):
        x, y = (recipe.make(dtype) for recipe in recipes)
        found = backend.distance(x, y, expression=expression, **options)
        assert found.dtype == dtype
        assert_value(found, x, y, **options)


def test_matches_scipy_sqrtm_on_full_rank_covariances(backend):
    @backend.for_all(cases.seeds, st.integers(1, 20), cases.dtypes, st.sampled_from(EXPRESSIONS))
    def _(seed, d, dtype, expression):
        x, y = gaussian(seed, 3 * d + 2, d, dtype=dtype), 2 * gaussian(seed + 1, 2 * d + 9, d, dtype=dtype)
        a, b = (np.atleast_2d(np.cov(t.double().numpy(), rowvar=False)) for t in (x, y))
        expected = np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
        found = backend.distance(x, y, expression=expression, **UNBIASED).item()
        assert abs(found - expected) <= VALUE_BOUND[dtype] * np.trace(a + b)


def test_is_symmetric_and_the_expressions_agree(backend):
    @backend.for_all(cases.batches(), cases.dtypes, cases.options)
    def _(recipes, dtype, options):
        x, y = (recipe.make(dtype) for recipe in recipes)
        gap = backend.distance(x, y, expression="feature", **options) - backend.distance(
            y, x, expression="kernel", **options
        )
        assert gap.abs() <= 2 * VALUE_BOUND[dtype] * oracle.terms(x, y, **options)[0]


def test_ignores_rotation_row_order_shift_and_scale(backend):
    @backend.for_all(cases.seeds, cases.sizes, cases.sizes, cases.sizes)
    def _(seed, n, m, d):
        x, y = gaussian(seed, n, d), gaussian(seed + 1, m, d)
        rotation = torch.linalg.qr(gaussian(seed + 2, d, d)).Q
        moved = backend.distance(7 * x.flip(0) @ rotation + 3, 0.1 * y.roll(1, 0) @ rotation - 5)
        assert_value(moved, x, y)


def test_root_obeys_the_triangle_inequality(backend):
    @backend.for_all(cases.batches(count=3), cases.dtypes)
    def _(recipes, dtype):
        x, y, z = (recipe.make(dtype) for recipe in recipes)

        def length(a, b, doubt):
            traces = oracle.terms(a, b, **UNBIASED)[0]
            return (
                (backend.distance(a, b, **UNBIASED) + doubt * VALUE_BOUND[dtype] * traces).clamp_min(0).sqrt()
            )

        assert length(x, z, -1) <= length(x, y, 1) + length(y, z, 1)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_leading_dimensions_broadcast_to_all_pairs(backend, expression):
    x, y = gaussian(0, 3, 9, 5, dtype=F32), gaussian(1, 2, 7, 5, dtype=F32)
    assert_value(backend.distance(x[:, None], y[None], expression=expression), x[:, None], y[None])
    assert_value(backend.distance(x, y[0], expression=expression), x, y[0])


def test_no_problems_give_no_distances(backend):
    x = torch.zeros(0, 4, 3, requires_grad=True)
    found = backend.distance(x, torch.zeros(5, 3))
    assert found.shape == (0,)
    found.sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_single_rows(backend, expression):
    x, y = gaussian(0, 1, 6, dtype=F32), gaussian(1, 1, 6, dtype=F32)
    assert backend.distance(x, y, expression=expression) == 0
    assert_value(backend.distance(x, y, center=False, expression=expression), x, y, center=False)


@pytest.mark.each_build
@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize(
    ("dtype", "scale", "options"),
    [
        (F32, 1e-15, UNBIASED),
        (F32, 3e14, UNBIASED),
        (F32, 5e37, {}),
        (F32, 1e-20, {}),
        (F32, 1, {"eps": 2.5}),
    ],
)
def test_holds_at_the_ends_of_the_range(backend, expression, dtype, scale, options):
    x, y = (scale * gaussian(0, 12, 5)).to(dtype), (scale * gaussian(1, 9, 5)).to(dtype)
    assert_value(backend.distance(x, y, expression=expression, **options), x, y, **options)


def test_normalises_rows_whose_squares_overflow_float64(backend):
    x, y = gaussian(0, 12, 5), gaussian(1, 9, 5)
    assert_value(backend.distance(1e200 * x, 1e200 * y), x, y)


@pytest.mark.parametrize("small", [1e-2, 3e-3, 1e-3, 3e-4, 1e-4])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_many_singular_values_at_the_end_of_the_schedule(backend, small, expression):
    left, right = (torch.linalg.qr(gaussian(seed, 120, 120)).Q for seed in (0, 1))
    x = (left * torch.tensor([1.0] + [small] * 119) @ right).float()
    options = {"center": False, "normalize": False}
    y = 1.5 * x.flip(0)  # equal batches would be answered unseen
    assert_value(backend.distance(x, y, expression=expression, **options), x, y, **options)


def test_long_sums_of_equal_terms_do_not_drift(backend):
    backend.skip_if_interpreted()
    signs = gaussian(0, 1, 300_000).sign()
    x = (torch.tensor([[1.0], [-1.0]]) * signs * 0.7).float()
    assert_value(backend.distance(x, x), x, x)
    tall, short = x.mT.contiguous(), x.mT[:2].contiguous()
    with Recording() as recording:
        found = backend.distance(tall, short, expression="kernel", center=False)
    assert [operator.name().startswith("bures::_kernel") for operator in recording.calls] == [True]
    assert_value(found, tall, short, center=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_are_computed_in_float32(backend, dtype):
    x, y = gaussian(0, 20, 30, dtype=dtype), gaussian(1, 20, 30, dtype=dtype).requires_grad_()
    found = backend.distance(x, y)
    found.backward()
    assert (found.dtype, y.grad.dtype) == (F32, dtype)
    assert found == backend.distance(x.float(), y)
    assert_value(found.detach(), x, y.detach())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_reduces_leading_dimensions_and_passes_its_options(reduction):
    x, y = gaussian(0, 3, 9, 5), gaussian(1, 7, 5)
    options = {"center": False, "covariance": "mean", "eps": 2.0}
    each = cases.oracle_distance(x, y, **options)
    expected = {"mean": each.mean(), "sum": each.sum(), "none": each}[reduction]
    torch.testing.assert_close(bures_ops.BuresLoss(reduction=reduction, **options)(x, y), expected)


def test_the_operator_has_the_functions_defaults():
    x, y = gaussian(0, 9, 5), gaussian(1, 7, 5)
    assert torch.ops.bures.distance(phi_real=x, phi_fake=y) == bures_ops.distance(x, y)
