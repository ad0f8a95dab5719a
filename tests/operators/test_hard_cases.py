"""Inputs on which other implementations are known to fail, with results from the float64 oracle."""

import functools

import pytest
import torch

from bench import oracle
from bures_ops import frechet_distance

from ..subject import gradients
from .cases import (
    EXPRESSIONS,
    F32,
    F64,
    GRADIENT_BOUND,
    LAYOUTS,
    UNBIASED,
    VALUE_BOUND,
    gaussian,
    gradient_scale,
    hadamard,
    oracle_distance,
)

# name: (the two batches, options, distance, norm of the second gradient)
KNOWN = {
    "fewer rows than features": (
        lambda: (gaussian(0, 64, 512).relu(), gaussian(1, 64, 512).relu()),
        UNBIASED,
        243.613135,
        None,
    ),
    "two samples": (lambda: (gaussian(0, 2, 512), gaussian(1, 2, 512)), UNBIASED, 958.456866, None),
    "wide": (
        lambda: (gaussian(0, 256, 2048).relu(), gaussian(1, 256, 2048).relu()),
        UNBIASED,
        982.693642,
        None,
    ),
    "unequal counts": (lambda: (gaussian(0, 100, 16), gaussian(0, 100, 16).repeat(5, 1)), {}, 0, None),
    "repeated eigenvalues": (lambda: (hadamard(), 2 * hadamard()), UNBIASED, 8.533333, 1.508494),
    "repeated eigenvalues, normalised": (lambda: (hadamard(), 2 * hadamard()), {}, 0, None),
    "zero eigenvalues": (
        lambda: (gaussian(0, 32, 128), gaussian(1, 32, 128)),
        UNBIASED,
        151.333620,
        4.418927,
    ),
    "zero eigenvalues, normalised": (
        lambda: (gaussian(0, 32, 128), gaussian(1, 32, 128)),
        {},
        37.657574,
        0.926675,
    ),
}


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("name", KNOWN)
def test_known_results(backend, name, dtype):
    make, options, value, norm = KNOWN[name]
    x, y = (t.to(dtype) for t in make())
    y.requires_grad_()
    found = backend.distance(x, y, **options)
    printed = 5e-7  # the table has six decimals
    assert found >= 0
    assert abs(found.item() - value) <= VALUE_BOUND[dtype] * oracle.terms(x, y, **options)[0] + printed
    if norm is not None:
        found.backward()
        assert abs(y.grad.norm().item() - norm) <= GRADIENT_BOUND[dtype] * norm + printed


def test_a_batch_against_itself_is_not_negative(backend):
    x = 10 * gaussian(0, 16, 400, dtype=F32)
    value, _, gradient = gradients(backend.distance, x, x, **UNBIASED)
    assert 0 <= value <= 1e-5 * oracle.terms(x, x, **UNBIASED)[0]
    assert gradient.norm() <= 2e-3 * gradient_scale(x, x, x, **UNBIASED)


@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize(("dtype", "level"), [(F32, 1), (F32, 0.1), (F64, 0.1)])
def test_a_collapsed_batch_gets_a_zero_gradient(backend, expression, dtype, level):
    x, y = gaussian(0, 32, 128, dtype=dtype), torch.full((32, 128), level, dtype=dtype)
    value, _, gradient = gradients(backend.distance, x, y, expression=expression)
    assert value.item() == pytest.approx(32, rel=VALUE_BOUND[dtype])
    assert not gradient.any()


@pytest.mark.each_build
@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("options", [{}, {"center": False}, {"center": False, "normalize": False}])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_non_finite_value_spoils_its_own_entry_alone(backend, expression, options, dtype):
    x, y = gaussian(0, 4, 12, 20, dtype=dtype), gaussian(1, 4, 12, 20, dtype=dtype)
    clean = gradients(backend.distance, x, y, expression=expression, **options)
    x[1, 3, 5], y[2, 0, 0] = torch.nan, torch.inf
    spoiled = gradients(backend.distance, x, y, expression=expression, **options)
    assert spoiled[0].isfinite().tolist() == [True, False, False, True]
    for found, expected in zip(spoiled, clean, strict=True):
        assert torch.equal(found[[0, 3]], expected[[0, 3]])


@pytest.mark.parametrize("layout", ["transposed", "sliced"])
def test_strides_change_nothing_and_inputs_are_not_written(backend, layout):
    x, y = gaussian(0, 9, 6, dtype=F32).expand(3, 9, 6), gaussian(1, 3, 8, 6, dtype=F32)
    upstream = gaussian(2, 6, dtype=F32)[::2]
    expected = gradients(backend.distance, x.clone(), y.clone(), upstream=upstream.clone())
    strided = LAYOUTS[layout](y)
    found = gradients(backend.distance, x, strided, upstream=upstream)
    assert all(map(torch.equal, found, expected))
    assert torch.equal(strided, gaussian(1, 3, 8, 6, dtype=F32))


def test_autocast_and_reduced_precision_products_change_no_bit(backend):
    x, y = gaussian(0, 32, 128, dtype=F32), gaussian(1, 32, 128, dtype=F32)
    expected = gradients(backend.distance, x, y)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(backend.device.type, torch.bfloat16):
            found = gradients(backend.distance, x, y)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)
    assert found[0].dtype == F32
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("offset", [1e9, 1e14])
@pytest.mark.parametrize("shapes", [((12, 6), (10, 6)), ((5, 9), (7, 9)), ((2, 1, 8, 6), (2, 9, 6))], ids=str)
def test_float64_means_far_beyond_the_spread_cost_no_digits(backend, shapes, offset):
    far = [gaussian(seed, *shape) * (1 + seed) + offset for seed, shape in enumerate(shapes)]
    near = [rows - offset for rows in far]  # exactly

    def frechet(x, y):
        return oracle_distance(x, y, **UNBIASED) + (x.mean(-2) - y.mean(-2)).square().sum(-1)

    for found, expected in (
        (gradients(backend.distance, *far), gradients(oracle_distance, *near)),
        (gradients(functools.partial(backend.call, frechet_distance), *far), gradients(frechet, *near)),
    ):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
