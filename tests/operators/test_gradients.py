import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st

from bench import oracle

from ..subject import gradients
from . import cases
from .cases import EXPRESSIONS, F32, F64, assert_gradient, gaussian, gradient_scale, oracle_distance

RAW = {"center": False, "normalize": False}


def whole_numbers(seed, n, d, rank):
    """A batch whose rank is exact in float32."""
    return (4 * gaussian(seed, n, rank)).round() @ (4 * gaussian(seed + 1, rank, d)).round()


@pytest.mark.each_build
@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_match_the_oracle_where_they_are_unique(backend, dtype, expression):
    ranks = st.one_of(st.just(200), st.integers(1, 12))
    scales = st.sampled_from([1, 2.0**-16, 2.0**30])

    @backend.for_all(cases.seeds, cases.sizes, cases.sizes, cases.sizes, ranks, scales, cases.options)
    def _(seed, n, m, d, rank, scale, options):
        x, y = scale * whole_numbers(seed, n, d, rank), scale * whole_numbers(seed + 2, m, d, 200)
        px, py = (oracle.prepared(t, options["center"], options["normalize"]) for t in (x, y))
        assume(px.norm(dim=1).min() > 1e-3 * px.norm(dim=1).max())
        relative = torch.linalg.svdvals(px @ py.mT) / (torch.linalg.norm(px, 2) * torch.linalg.norm(py, 2))
        rank_m = int((relative > 1e-12).sum())
        assume(relative[rank_m - 1] >= 1e-3)
        found = gradients(backend.distance, x.to(dtype), y.to(dtype), expression=expression, **options)
        expected = gradients(oracle_distance, x, y, **options)
        checked = 0
        for side, (own, other) in enumerate([(x, py), (y, px)], start=1):
            if rank_m == min(torch.linalg.matrix_rank(other, rtol=1e-10), len(own) - options["center"]):
                assert_gradient(found[side], expected[side], gradient_scale(own, x, y, **options))
                checked += 1
        assume(checked)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_is_a_subgradient_at_any_rank(backend, expression):
    @backend.for_all(
        cases.seeds, cases.sizes, cases.sizes, st.integers(1, 9), st.integers(1, 9), cases.dtypes
    )
    def _(seed, n, d, rank_x, rank_y, dtype):
        x, y = whole_numbers(seed, n, d, rank_x), whole_numbers(seed + 2, n, d, rank_y)
        gradient = gradients(backend.distance, x.to(dtype), y.to(dtype), expression=expression, **RAW)[2]
        h = y - gradient / 2

        def slack(z):
            nuclear = torch.linalg.matrix_norm(x @ z.mT, "nuc")
            return (nuclear - (h * z).sum()) / ((x.norm() + y.norm()) * z.norm() + 1e-300)

        assert abs(slack(y)) <= cases.VALUE_BOUND[dtype]
        for z in (h, gaussian(seed + 4, n, d)):
            assert slack(z) >= -cases.VALUE_BOUND[dtype]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_are_finite_for_any_finite_input(backend, expression):
    @backend.for_all(cases.batches(), cases.dtypes, cases.options)
    def _(recipes, dtype, options):
        x, y = (recipe.make(dtype) for recipe in recipes)
        assert all(
            t.isfinite().all() for t in gradients(backend.distance, x, y, expression=expression, **options)
        )


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_vanish_at_equal_batches(backend, expression):
    @backend.for_all(cases.batches(count=1), cases.dtypes, cases.options)
    def _(recipes, dtype, options):
        x = recipes[0].make(dtype)
        assume((x != x[0]).any())
        assert_vanishes(backend, x, expression, options)


@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("short", [1e-2, 1e-3, 1e-5])
def test_vanish_at_equal_batches_with_a_short_row(backend, expression, short):
    x = gaussian(0, 20, 12)
    x[0] = x[1:].mean(0) + short * x[0]
    assert_vanishes(backend, x.float(), expression, {"center": True, "normalize": True})


def assert_vanishes(backend, x, expression, options):
    allowed = 2e-3 * gradient_scale(x, x, x, **options)
    if options["normalize"] and x.dtype == F32:
        # Dividing by a row's length magnifies float32's error in it, which shows below a thousandth.
        lengths = oracle.prepared(x.double(), options["center"], normalize=False).norm(dim=1)
        allowed *= max(1, 1e-3 * lengths.square().mean().sqrt() / lengths[lengths > 0].min())
    assert gradients(backend.distance, x, x, expression=expression, **options)[2].double().norm() <= allowed


@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("options", [{}, {"eps": 2.0}, {"center": False}, cases.UNBIASED])
def test_gradcheck(backend, expression, options):
    x, y = gaussian(0, 2, 7, 4).requires_grad_(), gaussian(1, 6, 4).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, y: backend.distance(x, y, expression=expression, **options),
        (x, y),
        fast_mode=backend.name != "cpp",
        check_undefined_grad=not backend.interpreted,
    )


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_float32_rows_below_eps_and_weighted_entries(backend, expression):
    x, y, weights = (
        gaussian(0, 3, 9, 4, dtype=F32),
        gaussian(1, 3, 8, 4, dtype=F32),
        torch.tensor([2.0, 0, -3]),
    )
    found = gradients(backend.distance, x, y, upstream=weights, eps=2.0, expression=expression)
    expected = gradients(oracle_distance, x, y, upstream=weights, eps=2.0)
    for side in (1, 2):
        assert_gradient(found[side], expected[side], 0)


@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("side", [0, 1])
def test_either_input_alone(backend, expression, side):
    pair = [gaussian(0, 9, 4, dtype=F32), gaussian(1, 8, 4, dtype=F32)]
    both = gradients(backend.distance, *pair, expression=expression)
    pair[side].requires_grad_()
    loss = backend.distance(*pair, expression=expression)
    loss *= 2  # the value is not needed for the backward pass
    loss.backward()
    assert torch.equal(pair[side].grad, 2 * both[1 + side])


@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("dtype", [F32, F64, torch.float16])
def test_a_row_equal_to_the_mean(backend, expression, dtype):
    half = (4 * gaussian(0, 4, 6)).round()
    y = (torch.cat([half, -half, torch.zeros(1, 6)]) + 3).to(dtype)
    x = gaussian(1, 9, 6, dtype=dtype)
    value, _, gradient = gradients(backend.distance, x, y, expression=expression)
    cases.assert_value(value, x, y)
    assert gradient.float().norm() < 10


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    ("name", "expression", "value", "norm"),
    [
        ("ring", "feature", 2.857905, 0.378600),
        ("ring", "kernel", 2.857905, 0.378600),
        ("grid", "feature", 9.191368, 0.688913),
        ("grid", "kernel", 9.191368, 0.688913),
        ("cifar10", "auto", 18.351372, 0.179633),
    ],
)
def test_real_discriminator_features(backend, data_dir, dtype, name, expression, value, norm):
    x, y = cases.real_features(data_dir, name, dtype)
    expected = gradients(oracle_distance, x.double(), y.double())
    assert (expected[0].item(), expected[2].norm().item()) == pytest.approx((value, norm), abs=1e-6)
    y.requires_grad_()
    found = backend.distance(x, y, expression=expression)
    found.backward()
    cases.assert_value(found.detach(), x, y.detach())
    assert oracle.relative_error(y.grad, expected[2]) <= cases.FEATURES_GRADIENT_BOUND[dtype]
