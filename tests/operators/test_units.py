"""Every variable counts, whatever its unit: widely scaled columns, thin directions and ridges."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st

import bures_ops
from bench import oracle
from bures_ops.backends.schedule import polar_schedule
from bures_ops.selection import solvers
from bures_ops.selection.table import load

from ..subject import gradients
from . import cases, exact
from .cases import EXPRESSIONS, F32, F64, UNBIASED, gaussian

SOUND = {F32: 1e5, F64: 1e12}


@dataclass
class Units:
    """A recipe for data whose correlations have some condition, and whose columns have scales far apart."""

    seed: int
    hardness: float  # 1 is about the worst condition that is still sound
    decades: float  # between the largest and the smallest standard deviation
    pattern: str
    order: int  # the seed that deals the scales to the columns

    def scales(self, d):
        steps = torch.linspace(0, 1, d, dtype=F64)
        steps = {
            "geometric": steps,
            "one large": steps.ceil(),
            "one small": steps.floor(),
            "halves": steps.round(),
        }
        return (
            10
            ** (self.decades * (0.5 - steps[self.pattern]))[np.random.default_rng(self.order).permutation(d)]
        )

    def rows(self, n, d, dtype):
        spectrum = (SOUND[dtype] / 10) ** (-self.hardness / 2 * torch.linspace(0, 1, d, dtype=F64))
        white = gaussian(self.seed, n, d)
        if n > d:
            white = torch.linalg.qr(white - white.mean(0)).Q
        rows = white * spectrum @ torch.linalg.qr(gaussian(self.seed + 1, d, d)).Q
        return (rows / rows.std(0) * self.scales(d)).to(dtype)

    def covariance(self, d, dtype):
        rows = self.rows(d + 2, d, dtype).double()
        a = (rows.mT @ rows / (d + 1)).to(dtype)
        return (a + a.mT) / 2


def units(decades=8, hardness=(0, 0.3, 0.7, 1)):
    return st.builds(
        Units,
        seed=cases.seeds,
        hardness=st.sampled_from(hardness),
        decades=st.sampled_from([decades, decades, *range(decades)]),
        pattern=st.sampled_from(["geometric", "one large", "one small", "halves"]),
        order=st.integers(0, 1),
    )


def is_sound(a, dtype):
    sizes = a.double().diagonal().sqrt()
    return torch.linalg.cond(a / sizes / sizes[:, None]) <= SOUND[dtype]


def assert_columns(found, expected, trace_term):
    allowed = 1e-2 * (expected.norm(dim=0) + trace_term.norm(dim=0))
    assert ((found - expected).norm(dim=0) / allowed).max() <= 1


def assert_both_gradients(backend, x, y, **options):
    _, *found = gradients(backend.distance, x, y, **UNBIASED, **options)
    expected = exact.rows_gradients(x, y)
    for side in (0, 1):
        assert_columns(found[side], expected[side], expected[2 + side])


def assert_roots(backend, a):
    root, inverse, a = backend.sqrtm(a).double(), backend.inv_sqrtm(a).double(), a.double()
    sizes = a.diagonal().sqrt()
    assert ((root @ root - a) / sizes / sizes[:, None]).abs().max() <= 1e-4
    assert (inverse @ a @ inverse - torch.eye(len(a))).abs().max() <= 1e-2


@pytest.fixture(scope="module")
def mixed_units(data_dir):
    with np.load(data_dir / "mixed_units.npz") as archive:
        return {name: torch.from_numpy(archive[name]) for name in archive.files}


def test_the_two_oracles_agree():
    x, y = (Units(seed, 0.5, 8, "geometric", seed).rows(20, 6, F64) for seed in (0, 1))
    slope = exact.covariance_gradient(x.mT.cov(), y.mT.cov())
    expected, _, trace_term, _ = exact.rows_gradients(x, y)
    assert ((trace_term @ slope - expected).norm(dim=0) <= 1e-6 * expected.norm(dim=0)).all()


@pytest.mark.each_build
@pytest.mark.parametrize("dtype", [F32, F64])
def test_each_column_of_a_gradient(backend, dtype):
    @backend.for_all(units(), units(), st.integers(2, 40), st.integers(1, 50), st.sampled_from(EXPRESSIONS))
    def _(first, second, d, more, expression):
        x, y = first.rows(d + more, d, dtype), second.rows(2 * d + 1, d, dtype)
        assume(is_sound(x.double().mT.cov(), dtype) and is_sound(y.double().mT.cov(), dtype))
        assert_both_gradients(backend, x, y, expression=expression)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_each_column_with_fewer_rows_than_features(backend, dtype):
    easy = units(decades=4, hardness=[0])

    @backend.for_all(easy, easy, st.integers(3, 30), st.integers(0, 40), st.sampled_from(["auto", "feature"]))
    def _(first, second, n, more, expression):
        assert_both_gradients(
            backend, first.rows(n, n + more, dtype), second.rows(n, n + more, dtype), expression=expression
        )


@pytest.mark.parametrize("dtype", [F32, F64])
def test_each_column_against_fixed_statistics(backend, dtype):
    @backend.for_all(units(hardness=[0, 0.5]), units(hardness=[0, 0.5]), st.integers(2, 20))
    def _(first, second, d):
        x, y = first.rows(3 * d, d, dtype), second.rows(2 * d, d, dtype)
        fixed = bures_ops.Moments().update(x)
        _, expected, _, trace_term = exact.rows_gradients(x, y)
        expected += 2 * (y.double().mean(0) - fixed.mean) / len(y)
        assert_columns(gradients(lambda y: backend.frechet_distance(fixed, y), y)[1], expected, trace_term)


@pytest.mark.each_build
@pytest.mark.parametrize("dtype", [F32, F64])
def test_roots_of_a_sound_matrix(matrix_backend, dtype):
    @matrix_backend.for_all(units(), st.integers(2, 40))
    def _(recipe, d):
        a = recipe.covariance(d, dtype)
        assume(is_sound(a, dtype))
        assert_roots(matrix_backend, a)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_gradient_for_a_sound_matrix_moves_each_variable_rightly(matrix_backend, dtype):
    scales = st.sampled_from([1, 2.0**-27, 2.0**27])

    @matrix_backend.for_all(units(hardness=[0, 0.5]), units(hardness=[0, 0.5]), st.integers(2, 6), scales)
    def _(first, second, d, scale):
        a, b = scale * first.covariance(d, dtype), second.covariance(d, dtype)
        found, r = gradients(matrix_backend.covariance_distance, a, b)[1], exact.power(a, 0.5)
        assert_columns(r @ found.double(), r @ exact.covariance_gradient(a, b), r)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("operator", ["sqrtm", "inv_sqrtm"])
@pytest.mark.parametrize("side", [-1, 0], ids=["below", "above"])
@pytest.mark.parametrize("decades", [0, 2, 8])
def test_roots_on_both_sides_of_each_crossover(shipped, dtype, operator, side, decades):
    d = {"sqrtm": solvers.ROOT_FROM, "inv_sqrtm": solvers.INVERSE_ROOT_FROM}[operator][shipped.name] + side
    assert_roots(shipped, Units(0, 0.5, decades, "geometric", 0).covariance(d, dtype))
    a = torch.eye(d, dtype=dtype)
    a[0, 0] = 1e8
    torch.testing.assert_close(shipped.sqrtm(a), a.sqrt())

    recipe = cases.Matrix(0, d, d // 2, 100, "geometric", 1)
    power, upstream = {"sqrtm": 0.5, "inv_sqrtm": -0.5}[operator], gaussian(0, d, d)
    value, slope = gradients(getattr(shipped, operator), recipe.exact().to(dtype), upstream=upstream)
    assert oracle.relative_error(value, recipe.exact(power)) <= {F32: 1e-4, F64: 1e-9}[dtype]
    assert (
        oracle.relative_error(slope, cases.eigenbasis_gradient(recipe, upstream, power))
        <= cases.GRADIENT_BOUND[dtype]
    )


@pytest.mark.parametrize("pattern", ["one large", "one small"])
@pytest.mark.parametrize("decades", [3, 4, 5, 8])
def test_two_sides_that_are_thin_in_different_directions(backend, pattern, decades):
    x, y = (Units(0, 0.3, decades, pattern, order).rows(11, 5, F32) for order in (0, 1))
    assert_both_gradients(backend, x, y)


@pytest.mark.parametrize("scales", [(1e-6, 1, 1), (1e-8, 1, 1e-8)])
def test_the_gradient_for_a_small_matrix_against_one_in_mixed_units(matrix_backend, scales):
    a, b = (Units(seed, 0.2, 0, "geometric", 0).covariance(3, F32) for seed in (0, 1))
    a, b = a * scales[0] ** 2, b * torch.tensor(scales) * torch.tensor(scales)[:, None]
    b = (b + b.mT) / 2
    found, expected = gradients(matrix_backend.covariance_distance, a, b)[1], exact.covariance_gradient(a, b)
    assert_columns(found.double(), expected, torch.eye(3))


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("order", [1, -1], ids=["tall", "wide"])
def test_rows_of_very_different_counts(shipped, dtype, order):
    counts = (40, 8)[::order]
    x, y = (Units(n, 0, 4, "geometric", 0).rows(n, 40, dtype) for n in counts)
    assert_both_gradients(shipped, x, y)
    cases.assert_value(shipped.distance(x, y, **UNBIASED), x, y, **UNBIASED)


@pytest.mark.parametrize("d", [87, 88])
def test_the_answer_does_not_change_with_the_size(matrix_backend, d):
    matrix_backend.skip_if_interpreted()
    a = torch.eye(d)
    a[0, 0] = 1e8
    assert matrix_backend.sqrtm(a)[1, 1].item() == pytest.approx(1, rel=1e-5)


def four_rows(height):
    return torch.tensor([[1e4, height], [1e4, -height], [-1e4, height], [-1e4, -height]])


def test_a_small_unit_beside_a_large_one(backend):
    value, _, slope = gradients(backend.frechet_distance, four_rows(1), four_rows(0.5))
    assert value.item() == pytest.approx(1 / 3, rel=1e-4)
    assert slope[0, 1].item() == pytest.approx(-1 / 3, rel=1e-4)


def test_real_rows_in_mixed_units(backend, mixed_units):
    x = mixed_units["breast_cancer"]
    centred = x - x.mean(0)
    value, _, slope = gradients(backend.frechet_distance, x, x.mean(0) + centred / 2)
    assert value.item() == pytest.approx(112974.14, rel=1e-5)
    assert ((slope + centred / 568).norm(dim=0) <= 1e-3 * (centred / 568).norm(dim=0)).all()


def test_one_large_column_among_few_rows(backend):
    x = gaussian(0, 12, 40)
    x = ((x - x.mean(0)) * torch.tensor([1e4] + [1] * 39)).float()
    slope = gradients(backend.frechet_distance, x, x / 2)[2]
    assert ((slope + x / 11).norm(dim=0) <= 1e-3 * (x / 11).norm(dim=0)).all()


@pytest.mark.parametrize("variances", [(1e6, 1), (1e6, 0, 1)])
def test_whitening_keeps_a_small_variable(matrix_backend, variances):
    a = torch.tensor(variances).diag()
    torch.testing.assert_close(matrix_backend.inv_sqrtm(a), a.rsqrt().nan_to_num(posinf=0))


def test_whitening_real_sensors(matrix_backend, mixed_units):
    matrix_backend.skip_if_interpreted()
    assert_roots(matrix_backend, mixed_units["sensors"])
    a = mixed_units["sensors_singular"]
    inverse = matrix_backend.inv_sqrtm(a).double()
    spectrum = torch.linalg.eigvalsh(inverse @ a.double() @ inverse)
    assert ((spectrum.abs() <= 1e-2) | ((spectrum - 1).abs() <= 1e-2)).all()
    assert spectrum.sum() > 50


@pytest.mark.parametrize("dtype", [F32, F64])
def test_whitening_singular_and_widely_scaled_input_gives_a_projector(matrix_backend, dtype):
    @matrix_backend.for_all(units(hardness=[0]), st.integers(2, 20), st.integers(0, 20))
    def _(recipe, n, more):
        a = recipe.rows(n, n + more, dtype).double().mT.cov().to(dtype)
        inverse = matrix_backend.inv_sqrtm(a).double()
        white = inverse @ a.double() @ inverse
        assert (white @ white - white).abs().max() <= 1e-2
        assert white.trace() > 0.5


def test_a_ridge_on_dead_columns_is_kept(matrix_backend):
    rows = gaussian(0, 400, 32, dtype=F32).relu()
    rows[:, :4] = 0
    inverse = matrix_backend.inv_sqrtm(rows.mT.cov() + 1e-6 * torch.eye(32))
    assert inverse.trace().item() == pytest.approx(4049.73, rel=1e-5)


@pytest.mark.parametrize(("dtype", "ridges"), [(F32, [1e-6, 1e-5, 1e-3]), (F64, [1e-14, 1e-12, 1e-6])])
def test_a_ridge_above_the_rounding_is_kept(matrix_backend, dtype, ridges):
    @matrix_backend.for_all(cases.seeds, st.integers(2, 12), st.integers(0, 8), st.sampled_from(ridges))
    def _(seed, n, more, ridge):
        a = (gaussian(seed, n + more, n).corrcoef() + ridge * torch.eye(n + more, dtype=F64)).to(dtype)
        a = (a + a.mT) / 2
        # Cholesky's own rounding is a few hundredths of the least float64 ridge.
        expected = exact.power(a, -0.5)
        if ridge == ridges[0] and more < 2:  # one or two eigenvalues that faint are noise to an inverse
            expected = oracle.root(a, -0.5, rank=n - 1)
        assert oracle.relative_error(matrix_backend.inv_sqrtm(a), expected) <= 0.05
        least = torch.linalg.eigvalsh(matrix_backend.sqrtm(a).double())[0]
        assert least.item() == pytest.approx(math.sqrt(ridge), rel=0.2)


def test_a_thin_direction_is_kept(matrix_backend):
    @matrix_backend.for_all(
        cases.seeds, st.sampled_from([(1,), (1, 1), (1, 1e-3)]), st.sampled_from([2e-7, 1e-6, 1e-5])
    )
    def _(seed, wide, thin):
        d = len(wide) + 1
        axes = torch.linalg.qr(gaussian(seed, d, d)).Q
        a, b = ((axes * torch.tensor([*wide, last], dtype=F64) @ axes.mT).float() for last in (thin, 0.04))
        a, b = (a + a.mT) / 2, (b + b.mT) / 2
        least = [
            torch.linalg.eigvalsh(root.double())[0] for root in (matrix_backend.sqrtm(a), exact.power(a, 0.5))
        ]
        assert least[0].item() == pytest.approx(least[1].item(), rel=1e-2)
        value, slope, _ = gradients(matrix_backend.covariance_distance, a, b)
        assert value.item() == pytest.approx(exact.covariance_distance(a, b), rel=1e-4)
        assert oracle.relative_error(slope, exact.covariance_gradient(a, b)) <= 1e-2


def test_a_thin_box_can_thicken(matrix_backend):
    turn = torch.tensor([[math.cos(0.7), -math.sin(0.7)], [math.sin(0.7), math.cos(0.7)]])

    def box(height):
        return turn * torch.stack([torch.tensor(100.0), height]).square() @ turn.mT / 4

    def distance(height):
        return matrix_backend.covariance_distance(box(height), box(torch.tensor(20.0)))

    assert gradients(distance, torch.tensor(0.05))[1].item() == pytest.approx(-9.975, rel=0.2)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_gradient_of_a_root_at_widely_scaled_input(matrix_backend, dtype):
    s = torch.tensor([1e4, 1, 1e-4], dtype=F64)
    slope = gradients(matrix_backend.sqrtm, s.square().diag().to(dtype))[1]
    torch.testing.assert_close(slope.double(), 1 / (s + s[:, None]), rtol=1e-4, atol=0)


@pytest.mark.slow
def test_the_gpu_kernels_decide_on_the_device(blind):
    first, second = Units(0, 0.5, 8, "geometric", 0), Units(1, 0.5, 8, "halves", 1)
    assert_both_gradients(blind, first.rows(30, 9, F32), second.rows(20, 9, F32))
    assert_roots(blind, first.covariance(9, F32))
    easy_and_hard = torch.stack([torch.eye(70), first.covariance(70, F32)])
    root = blind.sqrtm(easy_and_hard).double()
    sizes = easy_and_hard.diagonal(dim1=1, dim2=2).sqrt()
    assert ((root @ root - easy_and_hard) / sizes[:, None] / sizes[..., None]).abs().max() <= 1e-4


def test_an_easy_problem_takes_fewer_steps_than_the_training_loss_and_a_hard_one_more(cpp, monkeypatch):
    adapter, steps = load("cpp"), []
    polar = adapter.polar
    monkeypatch.setattr(
        adapter,
        "polar",
        lambda m, schedule, **options: steps.append(len(m) * len(schedule)) or polar(m, schedule, **options),
    )

    def count(*decades, **options):
        steps.clear()
        x, y = (
            torch.stack([Units(seed, 0, k, "geometric", 0).rows(30, 9, F32) for k in decades])
            for seed in (0, 1)
        )
        cpp.distance(x, y, **options)
        return sum(steps)

    easy, hard = count(0, normalize=False), count(8, normalize=False)
    assert easy < len(polar_schedule(F32, 9)) < hard
    assert count(0, 8, normalize=False) == easy + hard


def test_tiny_batches_that_are_large_in_different_variables(shipped):
    units = torch.tensor([1, *[2e-8] * 7])
    x, y = (
        gaussian(0, 100, 16, 8, dtype=F32) * units * 1e3,
        gaussian(1, 100, 16, 8, dtype=F32) * units.flip(0),
    )
    for pair in zip(x, y, strict=True):
        assert_both_gradients(shipped, *pair)
