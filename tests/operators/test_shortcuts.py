"""The C++ kernels that run a whole operator: each of their paths, and how they hand a problem back."""

import functools
import signal

import pytest
import torch
from hypothesis import strategies as st

import bures_ops
from bench import oracle
from bures_ops.backends.cpp_plans import CppPlan

from ..subject import gradients
from . import cases
from .cases import F32, F64, Matrix, gaussian, oracle_distance

POWERS = {"sqrtm": 0.5, "inv_sqrtm": -0.5}
VALUE = {F32: 1e-5, F64: 1e-9}


@pytest.fixture
def refusals(monkeypatch):
    """Whether each native call handed any problem back."""
    seen, forward = [], CppPlan.forward
    monkeypatch.setattr(CppPlan, "forward", lambda *given: seen.append(forward(*given)) or seen[-1])
    return seen


def assert_root(cpp, name, recipe, dtype, upstream_size=1.0):
    upstream = upstream_size * gaussian(recipe.seed, recipe.d, recipe.d)
    value, slope = gradients(getattr(cpp, name), recipe.exact().to(dtype), upstream=upstream)
    expected = cases.eigenbasis_gradient(recipe, upstream, POWERS[name])
    assert oracle.relative_error(value, recipe.exact(POWERS[name])) <= VALUE[dtype]
    assert oracle.relative_error(slope, expected) <= cases.GRADIENT_BOUND[dtype]


@pytest.mark.parametrize("name", POWERS)
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    ("d", "rank"),
    [
        (1, 1),
        (2, 2),
        (2, 1),
        (3, 3),
        (3, 2),
        (3, 1),
        (8, 8),
        (8, 5),
        (9, 9),
        (9, 4),
        (47, 47),
        (49, 49),
        (70, 20),
    ],
)
def test_sound_roots_are_taken(cpp, refusals, name, dtype, d, rank):
    assert_root(cpp, name, Matrix(0, d, rank, 10, "geometric", 1e3), dtype)
    assert refusals == [False, False]


@pytest.mark.parametrize("upstream_size", [1e-30, 1e30])
@pytest.mark.parametrize("rank", [64, 20])
def test_a_float32_backward_pass_takes_any_size_of_gradient(cpp, upstream_size, rank):
    assert_root(cpp, "inv_sqrtm", Matrix(0, 64, rank, 10, "geometric", 1), F32, upstream_size)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("d", "rank", "dtype"), [(200, 200, F64), (390, 390, F32), (610, 610, F32), (420, 390, F64)]
)
def test_threads_that_share_a_root(cpp, threads, refusals, count, d, rank, dtype):
    threads(count)
    assert_root(cpp, "sqrtm", Matrix(1, d, rank, 10, "geometric", 1), dtype)
    assert refusals == [False, False]


def test_a_root_in_like_units_keeps_eigenvalues_near_the_rounding(cpp, refusals):
    a = Matrix(0, 200, 200, 1e12, "geometric", 1).exact()
    whitening = cpp.inv_sqrtm(a)
    assert refusals == [False]
    assert (whitening @ a @ whitening - torch.eye(200)).abs().max() <= 1e-2


@pytest.mark.parametrize("name", POWERS)
def test_lanes_agree_with_the_careful_route_at_any_rank(cpp, name):
    @cpp.for_all(st.integers(2, 8), cases.seeds, cases.dtypes, st.sampled_from([0, 1, 3]), st.booleans())
    def check(d, seed, dtype, decades, has_dead):
        rows = gaussian(seed, 3 * d, d + 2, d) * torch.logspace(0, -decades, d, dtype=F64)
        rows *= (torch.arange(d + 2) <= torch.arange(3 * d)[:, None] % (d + 2))[..., None]
        rows[::2, :, seed % d] *= not has_dead
        a = (rows.mT @ rows).to(dtype)
        found, expected = getattr(cpp, name)(a), getattr(bures_ops, name)(a, backend="torch")
        bound = {F32: 2e-3, F64: 1e-7}[dtype] * torch.linalg.matrix_norm(expected)
        assert (torch.linalg.matrix_norm(found - expected) <= bound).all()


def exact_transport(a, b):
    factor = torch.linalg.cholesky(a.double())
    left, singular, _ = torch.linalg.svd(factor.mT @ torch.linalg.cholesky(b.double()))
    half = torch.linalg.solve_triangular(factor.mT, left * singular.sqrt(), upper=True)
    return half @ half.mT


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("d", "dtype", "conditions"),
    [
        (8, F32, (1e2, 1e2)),
        (9, F32, (1e2, 1e4)),
        (40, F64, (1e4, 1e4)),  # the spectrum is kept
        (40, F64, (1e6, 1e6)),  # and is graded
        (40, F64, (1, 1e9)),  # the second factor is too thin to divide by, so P is kept
        (390, F32, (1e3, 1e2)),
    ],
    ids=str,
)
def test_both_gradients_of_a_covariance_distance(cpp, threads, refusals, count, d, dtype, conditions):
    a, b = (Matrix(i, d, d, c, "geometric", 1 + 4 * i).exact().to(dtype) for i, c in enumerate(conditions))
    threads(count)
    value, *slopes = gradients(cpp.covariance_distance, a, b)
    assert refusals == [False, False]
    assert abs(value - oracle.covariance_distance(a, b)) <= cases.VALUE_BOUND[dtype] * (a + b).trace()
    for slope, pair in zip(slopes, [(a, b), (b, a)], strict=True):
        bound = max(cases.GRADIENT_BOUND[dtype], 1e-15 * max(conditions))
        assert oracle.relative_error(slope, torch.eye(d) - exact_transport(*pair)) <= bound


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("dtype", "decades"), [(F32, 0), (F32, 3), (F64, 0), (F64, 5)])
def test_tall_batches_with_thin_directions(cpp, refusals, normalize, dtype, decades):
    mixing = Matrix(0, 20, 20, 10.0**decades, "geometric", 1).exact()
    x, y = (gaussian(0, 90, 20) @ mixing).to(dtype), (2 * gaussian(1, 70, 20) @ mixing).to(dtype)
    found = gradients(cpp.distance, x, y, normalize=normalize)
    expected = gradients(oracle_distance, x.double(), y.double(), normalize=normalize)
    assert refusals == [False, False]
    cases.assert_value(found[0], x, y, normalize=normalize)
    for side in (1, 2):
        cases.assert_gradient(found[side], expected[side], 0)


def mixed_stack(d, dtype):
    """Sound matrices, among others that only the careful route can take."""
    stack = torch.stack([Matrix(seed, d, d, 10, "geometric", 1).exact() for seed in range(11)])
    units = torch.logspace(0, -7, d, dtype=F64)
    stack[1] *= units * units[:, None]
    stack[4] = Matrix(4, d, 1, 1, "geometric", 1).exact() - 1e-3 * torch.eye(d) / d
    stack[8], stack[9] = 0, torch.nan
    return stack.to(dtype)


@pytest.mark.parametrize("name", [*POWERS, "covariance_distance"])
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("d", [2, 3, 8, 12])
def test_a_refused_problem_changes_nothing_for_its_neighbours(cpp, refusals, name, dtype, d):
    inputs = [mixed_stack(d, dtype)]
    if name == "covariance_distance":
        inputs.append(inputs[0].roll(3, 0).nan_to_num(1))
        inputs[1][0] = inputs[0][0] * (1 + 1e-4)
    together = gradients(getattr(cpp, name), *inputs)
    assert refusals == [True, True]
    for index in range(11):
        alone = gradients(getattr(cpp, name), *(t[index] for t in inputs))
        assert all(t.isfinite().all() for t in alone) == (index != 9)
        for found, expected in zip(together, alone, strict=True):
            tolerance = 100 * torch.finfo(dtype).eps * float(expected.nan_to_num(0).abs().max())
            torch.testing.assert_close(found[index], expected, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("d", [2, 3, 5, 12])
def test_broadcast_pairs_add_up_their_gradients(cpp, threads, refusals, d):
    a, b = (rows.mT @ rows for rows in (gaussian(0, 13, 1, 2 * d, d), gaussian(1, 11, 2 * d, d)))
    upstream = gaussian(2, 13, 11)
    threads(2)
    found = gradients(cpp.covariance_distance, a, b, upstream=upstream)
    assert refusals == [False, False]
    torch.testing.assert_close(
        found, gradients(bures_ops.covariance_distance, a, b, upstream=upstream, backend="torch")
    )


@pytest.mark.parametrize("junk", [torch.nan, -1, 0.5, 7, 1e300])
@pytest.mark.parametrize("name", ["sqrtm", "covariance_distance", "distance"])
def test_a_garbled_state_is_never_an_address(cpp, name, junk):
    """The sanitizers are the judge here. Without them it shows only that the call returns."""
    x, y = (rows.mT @ rows for rows in gaussian(0, 2, 30, 12))
    inputs = {
        "sqrtm": [x],
        "covariance_distance": [x, y],
        "distance": [torch.cat([x, y]), torch.cat([y, -x])],
    }
    garbled = []

    def garble(t):
        if t.dim() == 1:
            garbled.append(t := torch.cat([t[:1], torch.full_like(t[1:], junk)]))
        return t

    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, garble):
        slope = gradients(getattr(cpp, name), *inputs[name])[1]
    assert len(garbled) == 1
    assert slope.shape == inputs[name][0].shape


@pytest.mark.parametrize("count", [1, 2])
def test_a_signal_is_heard_inside_a_shortcut(threads, monkeypatch, count):
    """The work grows until a call lasts long enough to poll. Only the kernel can hear a second alarm."""
    threads(count)
    heard, forward = [], CppPlan.forward

    def handler(*_):
        heard.append(True)
        if len(heard) == 2:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.02)

    def with_alarm(*given):
        heard.clear()
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        try:
            return forward(*given)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def ever_larger():
        for d in (1200, 1600, 2200, 3000, 4000):
            bures_ops.covariance_distance(torch.eye(d) + 0.1, torch.eye(d))

    monkeypatch.setattr(CppPlan, "forward", with_alarm)
    before = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ever_larger()
    finally:
        signal.signal(signal.SIGALRM, before)
    monkeypatch.undo()
    torch.testing.assert_close(bures_ops.sqrtm(4 * torch.eye(300)), 2 * torch.eye(300))


def test_inference_mode_gives_the_same_bits(cpp):
    x, y = gaussian(0, 30, 12), gaussian(1, 30, 12)
    call = functools.partial(cpp.distance, x)
    with torch.inference_mode():
        found = call(y.clone())
    assert found.is_inference()
    assert found == call(y)


@pytest.mark.parametrize("condition", [1, 1e3])
@pytest.mark.parametrize("d", [12, 150])
@pytest.mark.parametrize(("dtype", "gap"), [(F32, 1e-3), (F32, 5e-5), (F32, 0), (F64, 4e-3), (F64, 0)])
def test_near_and_equal_matrices_are_taken(cpp, refusals, condition, d, dtype, gap):
    a = Matrix(0, d, d, condition, "geometric", 1).exact()
    move = torch.eye(d) + gap * Matrix(1, d, d, 2, "geometric", 1).exact()
    a, b = a.to(dtype), (move @ a @ move).to(dtype)
    value, slope, _ = gradients(cpp.covariance_distance, a, b)
    expected = torch.eye(d) - exact_transport(a, b)
    square = (expected @ a.double() @ expected).trace() if gap else 0
    assert refusals == [False, False]
    assert (
        abs(value**0.5 - square**0.5) <= {F32: 1e-4 * square**0.5, F64: 1e-11 * (a + b).trace() ** 0.5}[dtype]
    )
    assert (slope - expected).norm() <= 1e-5 * expected.norm() + 1e-10
    assert (value == 0) == (gap == 0)
