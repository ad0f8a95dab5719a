"""Derivatives of every order and both modes: of the primitives, and of every operator and route."""

import functools
import itertools

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp

import bures_ops
from bench import oracle
from bures_ops.ops import primitives

from . import cases
from .cases import F32, UNBIASED, gaussian


def gram(rows):
    return rows.mT @ rows


def of_rows(function, **options):
    """Matrices of constant rank, given by their rows."""
    return lambda *rows, **more: function(*map(gram, rows), **options, **more)


def partial(function, **options):
    return functools.partial(function, **options)


# name: (function, the shapes of its inputs)
ROWS = {
    "feature": (bures_ops.distance, [(7, 3), (6, 3)]),
    "kernel": (bures_ops.distance, [(4, 6), (4, 6)]),
    "short rows, uncentred": (partial(bures_ops.distance, center=False, eps=2.0), [(3, 5), (4, 5)]),
    "singular feature": (partial(bures_ops.distance, expression="feature", **UNBIASED), [(3, 5), (4, 5)]),
    "singular kernel": (partial(bures_ops.distance, expression="kernel"), [(6, 3), (5, 3)]),
    "frechet metric, all pairs": (
        partial(bures_ops.frechet_distance, squared=False),
        [(2, 1, 5, 2), (2, 4, 2)],
    ),
}
MATRICES = {
    "covariance": (of_rows(bures_ops.covariance_distance), [(2, 5, 3), (6, 3)]),
    "singular covariance": (of_rows(bures_ops.covariance_distance), [(2, 4), (3, 4)]),
    "sqrtm": (of_rows(bures_ops.sqrtm), [(5, 3)]),
    "singular sqrtm": (of_rows(bures_ops.sqrtm), [(2, 4)]),
    "inv_sqrtm": (of_rows(bures_ops.inv_sqrtm), [(6, 3)]),
    "singular inv_sqrtm": (of_rows(bures_ops.inv_sqrtm), [(2, 4)]),
    "cut inv_sqrtm": (of_rows(bures_ops.inv_sqrtm, rtol=0.2), [(5, 4)]),
}
EVERY = ROWS | MATRICES
PRIMITIVES = {
    "factor": (lambda x, backend: primitives.factor(gram(x), backend).r, [(2, 5, 3)]),
    "singular factor": (lambda x, backend: primitives.factor(gram(x), backend).r, [(2, 4)]),
    "solve": (
        lambda x, b, backend: primitives.solve(primitives.factor(gram(x), backend), b, backend),
        [(5, 3), (2, 3, 2)],
    ),
    "singular solve": (
        lambda x, b, backend: primitives.solve(primitives.factor(gram(x), backend), b, backend),
        [(2, 4), (4, 3)],
    ),
    "tall polar": (primitives.polar, [(5, 3)]),
    "wide polar": (primitives.polar, [(2, 2, 4)]),
    "singular polar": (lambda x, y, backend: primitives.polar(x @ y, backend, floor=1e-10), [(4, 2), (2, 3)]),
    "sylvester": (lambda x, g, backend: primitives.sylvester(gram(x), g, backend), [(5, 3), (2, 3, 3)]),
}


def leaves(shapes):
    return [gaussian(seed, *shape).requires_grad_() for seed, shape in enumerate(shapes)]


def on(backend, function):
    return functools.partial(backend.call, function)


def check_two_orders(function, inputs):
    settings = {"fast_mode": True, "atol": 1e-6, "rtol": 1e-5}
    assert gradcheck(function, inputs, check_forward_ad=True, **settings)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **settings)


@pytest.mark.parametrize("name", ROWS | PRIMITIVES)
def test_two_orders(backend, name):
    backend.skip_if_interpreted()
    function, shapes = (ROWS | PRIMITIVES)[name]
    check_two_orders(on(backend, function), leaves(shapes))


@pytest.mark.parametrize("name", MATRICES)
def test_two_orders_for_matrices(matrix_backend, name):
    matrix_backend.skip_if_interpreted()
    function, shapes = MATRICES[name]
    check_two_orders(on(matrix_backend, function), leaves(shapes))


def along_a_line(function, shapes):
    """A scalar function of a scalar, through every input and every entry of the result."""
    points = [gaussian(seed, *shape) for seed, shape in enumerate(shapes)]
    directions = [gaussian(seed + 9, *shape) / 4 for seed, shape in enumerate(shapes)]

    def line(t):
        result = function(
            *(point + t * direction for point, direction in zip(points, directions, strict=True))
        )
        return (result * gaussian(20, result.numel()).view(result.shape)).sum()

    return line


def forward(function):
    return lambda t: jvp(function, (t,), (torch.ones_like(t),))[1]


def central_difference(function, t, step=1e-5):
    return (function(t + step) - function(t - step)) / (2 * step)


@pytest.mark.parametrize("name", EVERY)
def test_every_nesting_of_the_two_modes_up_to_the_third_order(name):
    line, zero = along_a_line(*EVERY[name]), torch.zeros((), dtype=torch.float64)
    lower = line
    for order in (1, 2, 3):
        expected = central_difference(lower, zero)
        for modes in itertools.product((grad, forward), repeat=order):
            found = functools.reduce(lambda f, mode: mode(f), modes, line)(zero)
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)
        lower = grad(lower)


@pytest.mark.parametrize("name", ["kernel", "singular covariance"])
def test_the_gpu_kernels_give_a_second_derivative(gpu, name):
    function, shapes = EVERY[name]
    zero = torch.zeros((), dtype=torch.float64)
    found, expected = (grad(grad(along_a_line(f, shapes)))(zero) for f in (on(gpu, function), function))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", [(7, 3), (4, 6)])
@pytest.mark.parametrize("options", [{}, UNBIASED])
def test_hessians_by_every_interface(shape, options):
    x, y = gaussian(0, *shape), gaussian(1, *shape)
    ours = functools.partial(bures_ops.distance, x, **options)
    slope = grad(functools.partial(cases.oracle_distance, x, **options))
    steps = torch.eye(y.numel(), dtype=y.dtype).view(-1, *shape)
    expected = torch.stack([(slope(y + 1e-5 * step) - slope(y - 1e-5 * step)) / 2e-5 for step in steps]).view(
        shape * 2
    )
    functional = torch.autograd.functional
    for found in (
        hessian(ours)(y),
        jacfwd(jacfwd(ours))(y),
        jacrev(jacrev(ours))(y),
        functional.hessian(ours, y),
        functional.hessian(ours, y, vectorize=True),
    ):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)
    narrow = hessian(functools.partial(bures_ops.distance, x.float(), **options))(y.float())
    assert narrow.dtype == F32
    assert oracle.relative_error(narrow, expected) <= 1e-4


@pytest.mark.parametrize("rows", [6, 40])
def test_a_gradient_penalty_in_float32(rows):
    def penalised(distance, dtype):
        weights = gaussian(0, 5, 12, dtype=dtype).requires_grad_()
        real, fake = gaussian(1, rows, 5, dtype=dtype), gaussian(2, rows, 5, dtype=dtype).requires_grad_()
        loss = distance((real @ weights).tanh(), (fake @ weights).tanh())
        (slope,) = torch.autograd.grad(loss, fake, create_graph=True)
        return torch.autograd.grad(loss + 10 * slope.square().sum(), weights)[0]

    def by_singular_values(real, fake):
        x, y = oracle.prepared(real), oracle.prepared(fake)
        if rows > 12:  # torch has no second derivative at repeated singular values, such as zeros
            x, y = (torch.linalg.cholesky(gram(z), upper=True) for z in (x, y))
        return 2 * rows - 2 * torch.linalg.svdvals(x @ y.mT).sum()

    expected = penalised(by_singular_values, torch.float64)
    assert oracle.relative_error(penalised(bures_ops.BuresLoss(), F32), expected) <= 3e-4


def test_second_derivatives_at_repeated_eigenvalues():
    direction = gram(gaussian(0, 3, 3))
    curve = forward(forward(lambda t: bures_ops.sqrtm(torch.eye(3) + t * direction)))
    torch.testing.assert_close(curve(torch.zeros((), dtype=torch.float64)), -direction @ direction / 4)


def test_dual_tensors_through_the_forward_and_the_backward_pass():
    x, y, direction = gaussian(0, 7, 3), gaussian(1, 6, 3).requires_grad_(), gaussian(2, 6, 3)
    value = bures_ops.distance(x, y)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(bures_ops.distance(x, forward_ad.make_dual(y, direction))).tangent
        one = torch.ones_like(value)
        slope, moved = forward_ad.unpack_dual(
            torch.autograd.grad(value, y, forward_ad.make_dual(one, 2 * one))[0]
        )
    torch.testing.assert_close(tangent, (slope * direction).sum())
    torch.testing.assert_close(moved, 2 * slope)


def test_a_first_derivative_has_the_same_bits_however_it_is_asked_for():
    x, y = gaussian(0, 30, 8, dtype=F32), gaussian(1, 30, 8, dtype=F32).requires_grad_()
    plain, differentiable = (
        torch.autograd.grad(bures_ops.distance(x, y), y, create_graph=flag)[0] for flag in (False, True)
    )
    assert torch.equal(plain, differentiable)
    assert torch.equal(plain, grad(functools.partial(bures_ops.distance, x))(y))


def test_second_derivatives_under_checkpointing_and_saved_tensor_hooks():
    x, y = gaussian(0, 7, 3), gaussian(1, 6, 3).requires_grad_()

    def curvature(distance):
        (slope,) = torch.autograd.grad(distance(x, y), y, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), y)[0]

    expected = curvature(bures_ops.distance)
    checkpointed = functools.partial(
        torch.utils.checkpoint.checkpoint, bures_ops.distance, use_reentrant=False
    )
    torch.testing.assert_close(curvature(checkpointed), expected)
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(curvature(bures_ops.distance), expected)


@pytest.mark.parametrize("dtype", [F32, torch.float64])
@pytest.mark.parametrize(("name", "power"), [("sqrtm", 0.5), ("inv_sqrtm", -0.5)])
def test_second_derivatives_in_mixed_units(matrix_backend, dtype, name, power):
    matrix_backend.skip_if_interpreted()
    a, root = torch.tensor([[1, 5e-9], [5e-9, 1e-16]], dtype=dtype), getattr(matrix_backend, name)
    curvature = grad(grad(lambda t: root(t * a)[1, 1]))(torch.ones((), dtype=dtype))
    assert (curvature / root(a)[1, 1]).item() == pytest.approx(power * (power - 1), rel=1e-4)
