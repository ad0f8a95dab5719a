"""Stacks of 2 x 2 and 3 x 3 matrices take a thread each, and agree with the careful routes on any input."""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch

import bures_ops
from bures_ops.backends import triton_plans
from bures_ops.backends.reference import Backend
from bures_ops.backends.triton import TritonBackend
from bures_ops.geometry import transport
from bures_ops.kernels.common import tuning
from bures_ops.selection import first_use, plan_trial
from bures_ops.selection.checked import Checked
from bures_ops.selection.first_use import FirstUse

from ..operators import exact
from ..operators.structured import FLAWS, Pair, misfit
from ..operators.test_units import Units, assert_columns, is_sound
from ..subject import DEPTH, gradients, run_route, without_the_library
from .ahead_of_time import recording, run_every_plan, run_plan
from .edges import F32, F64, gaussian
from .memory_checker import checking_memory

OPERATORS = ("sqrtm", "inv_sqrtm", "covariance_distance")
GEOMETRY = {"map": bures_ops.transport_map, "midpoint": functools.partial(bures_ops.geodesic, t=0.5)}
TOLERANCE = {F32: 2e-4, F64: 1e-9}
CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:bures_ops gives NaN")


def with_eigenvalues(*values, seed=0):
    axes = torch.linalg.qr(gaussian(len(values), len(values), seed=seed)).Q
    return axes * torch.tensor(values, dtype=F64) @ axes.mT


def definite(*shape, d, seed=0):
    rows = gaussian(*shape, 3 * d, d, seed=seed)
    return rows.mT @ rows


def every_kind(d, dtype):
    """By name. The last five give NaN."""
    plain, first = definite(d=d), [1, 0.4, 0.2][: d - 1]
    units, tiny = torch.logspace(4, -4, d, dtype=F64), 1e-20 if dtype == F32 else 1e-200
    one_entry = torch.zeros(d, d, dtype=F64)
    one_entry[0, -1] = plain.norm()
    kinds = {
        "plain": plain,
        "repeated": 3 * torch.eye(d, dtype=F64),
        "thin": with_eigenvalues(*first, 1e-3),
        "falling units": plain * units * units[:, None],
        "rising units": plain * units.flip(0) * units.flip(0)[:, None],
        "small": plain * tiny,
        "large": plain / tiny,
        "rank one": with_eigenvalues(2, *[0] * (d - 1)),
        "singular": with_eigenvalues(*first, 0, seed=1),
        "a constant variable": torch.block_diag(torch.zeros(1, 1), plain[1:, 1:]),
        "zero": 0 * plain,
        "just indefinite": with_eigenvalues(*first, -8e-3),
        "just skew": plain + 1e-4 * one_entry,
        "indefinite": with_eigenvalues(*first, -1.3e-2),
        "negative": -plain,
        "skew": plain + 2e-4 * one_entry,
        "NaN": plain.masked_fill(one_entry != 0, torch.nan),
        "infinite": plain.clone().fill_diagonal_(torch.inf),
    }
    return list(kinds), torch.stack(list(kinds.values())).to(dtype)


def both_ways(subject, operator, *inputs):
    """The result and gradients, by `subject` and by the careful route in float64 torch."""
    function = GEOMETRY.get(operator) or getattr(bures_ops, operator)
    pairs = torch.broadcast_shapes(*(t.shape[:-2] for t in inputs))
    upstream = gaussian(1, *(pairs if operator == "covariance_distance" else inputs[0].shape), seed=3)[0]
    with checking_memory():
        found = gradients(functools.partial(subject.call, function), *inputs, upstream=upstream)
    with pytest.MonkeyPatch.context() as patch:
        without_the_library(patch)
        return found, gradients(function, *inputs, upstream=upstream, backend="torch")


def assert_near(found, expected, names, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        for name, entry, answer in zip(names, ours.double(), theirs.double(), strict=True):
            assert torch.equal(entry.isnan(), answer.isnan()), name
            peak = answer.nan_to_num().abs().max()
            assert (entry - answer).nan_to_num().abs().max() <= tolerance * peak, name


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("d", tuning.THREAD_SIZES)
@pytest.mark.parametrize("operator", [*OPERATORS, *GEOMETRY])
def test_every_kind_of_matrix(blind, operator, d, dtype):
    names, stack = every_kind(d, dtype)
    partners = [definite(len(stack), d=d, seed=1).to(dtype)] * (operator not in OPERATORS[:2])
    for inputs in ([stack, *partners], [*partners, stack])[: 1 + len(partners)]:
        found, expected = both_ways(blind, operator, *inputs)
        assert [bool(entry.isnan().all()) for entry in found[0]] == [False] * (len(names) - 5) + [True] * 5
        assert_near(found, expected, names, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("d", tuning.THREAD_SIZES)
def test_sound_matrices_in_any_units(blind, d, dtype):
    recipes = itertools.product(
        range(round(3 * DEPTH)), (0, 0.5, 1), (4, 8), ("geometric", "one large", "one small")
    )
    matrices = [Units(seed, *recipe, seed).covariance(d, dtype) for seed, *recipe in recipes]
    a = torch.stack([matrix for matrix in matrices if is_sound(matrix, dtype)])
    b = a[torch.randperm(len(a), generator=torch.Generator().manual_seed(0))]
    root, inverse, wide = blind.sqrtm(a).double(), blind.inv_sqrtm(a).double(), a.double()
    sizes = wide.diagonal(dim1=1, dim2=2).sqrt()
    assert ((root @ root - wide) / sizes[:, None] / sizes[..., None]).abs().max() <= TOLERANCE[dtype] / 100
    assert (inverse @ wide @ inverse - torch.eye(d)).abs().max() <= 1e-2
    for first, second, value, slope, _ in zip(a, b, *gradients(blind.covariance_distance, a, b), strict=True):
        error = abs(value.item() - exact.covariance_distance(first, second))
        assert error <= {F32: 1e-6, F64: 1e-10}[dtype] * (first + second).trace()
        r = exact.power(first, 0.5)
        assert_columns(r @ slope.double(), r @ exact.covariance_gradient(first, second), r)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("d", tuning.THREAD_SIZES)
@pytest.mark.parametrize("name", GEOMETRY)
def test_singular_pairs_get_the_careful_routes_result(blind, name, d, dtype):
    """Also where many results are right, since forward mode follows the careful route."""
    recipes = [Pair(seed, d, flaw, 0) for flaw in FLAWS for seed in range(6)]
    a, b = torch.stack([pair.covariances(pair.free(), dtype) for pair in recipes], 1)
    assert any(m < min(ranks) for *ranks, m in (pair.ranks() for pair in recipes))
    axes = torch.linalg.qr(gaussian(d, d)).Q.to(dtype)
    a, b = (torch.cat([t, axes @ t[:6] @ axes.mT]) for t in (a, b))  # perpendicular only to rounding
    assert_near(*both_ways(blind, name, a, b), [*recipes, *range(6)], 5 * TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_map_takes_ridges_in_mixed_units(blind, dtype):
    recipes = [Pair(seed, 3, "summed", 8) for seed in range(24)]
    (a, b), probe = torch.stack([pair.covariances(pair.free(), dtype) for pair in recipes], 1), gaussian(3, 3)
    with checking_memory():
        t, state = torch.ops.bures._transport(a.to(blind.device), b.to(blind.device), blind.name, True, None)
    assert transport.ridges_in(state).any()
    assert max(map(misfit, t.cpu().double() @ a.double() @ t.cpu().double(), b)) <= 1e-2

    def reached(free):
        a, b = torch.stack([pair.covariances(x, dtype) for pair, x in zip(recipes, free, strict=True)], 1)
        t = blind.transport_map(a, b).double()
        return (t @ a.double() @ t * probe).sum(), (b * probe).sum()

    free = torch.stack([pair.free() for pair in recipes]).requires_grad_()
    found, expected = (torch.autograd.grad(total, free, retain_graph=True)[0] for total in reached(free))
    assert ((found - expected).flatten(1).norm(dim=1) <= 1e-2 * expected.flatten(1).norm(dim=1)).all()


def test_the_rounding_of_a_large_dependent_variable_tilts_no_range(blind):
    """The last variable is the sum of two, one of which is lost in it."""
    a, b = torch.stack(
        [(pair := Pair(seed, 3, "summed", 8)).covariances(pair.free(), F32) for seed in (7, 8)], 1
    )
    sizes = (a + b).diagonal(dim1=1, dim2=2).sqrt()
    scales, run = sizes[..., None] * sizes[..., None, :], functools.partial(blind.call, GEOMETRY["midpoint"])
    for slope in gradients(run, a, b, upstream=1 / scales)[1:]:
        assert (slope * scales).abs().max() < 100


@pytest.mark.parametrize("name", GEOMETRY)
@pytest.mark.parametrize("are_alike", [True, False], ids=["like units", "unlike units"])
def test_the_geometry_keeps_every_digit_in_any_units(blind, name, are_alike):
    units = torch.logspace(0, -8, 3, dtype=F64)[gaussian(2, 6, 3).argsort()][[0, 1 - are_alike]]
    a, b = definite(2, 6, d=3) * (scales := units[..., None] * units[..., None, :])
    da, db = definite(2, 6, d=3, seed=1) * scales
    answers = [exact.geometry(name, *(t[k] for t in (a, b, da, db))) for k in range(6)]
    expected, slope = map(torch.stack, zip(*answers, strict=True))
    variances = expected.diagonal(dim1=1, dim2=2)
    squares = variances[..., None] * variances[..., None, :]
    found, for_a, for_b = gradients(
        functools.partial(blind.call, GEOMETRY[name]), a, b, upstream=slope / squares
    )
    assert ((found - expected).square() <= 1e-24 * squares).all()
    along = (for_a * da + for_b * db).sum((1, 2))
    torch.testing.assert_close(along, (slope * slope / squares).sum((1, 2)), rtol=1e-6, atol=0)


@pytest.mark.parametrize("operator", OPERATORS)
def test_no_matrix_depends_on_its_neighbours(blind, operator):
    count, function = tuning.THREAD_EACH.tiles["BLOCK"] + 1, getattr(blind, operator)
    inputs = [definite(count, d=3, seed=side) for side in range(1 + (operator == "covariance_distance"))]
    mixed = [t.clone() for t in inputs]
    for t in mixed:
        hard = every_kind(3, F64)[1]
        t[: len(hard)] = hard
    for alone, among in zip(gradients(function, *inputs), gradients(function, *mixed), strict=True):
        assert torch.equal(alone[len(hard) :], among[len(hard) :])


def test_equal_matrices_are_at_distance_zero_and_orthogonal_ones_at_their_traces(blind):
    stack = every_kind(3, F64)[1][:-5]
    assert not blind.covariance_distance(stack, stack).any()
    a, b = with_eigenvalues(2, 1, 0), with_eigenvalues(0, 0, 4)
    value, *slopes = gradients(blind.covariance_distance, a, b)
    assert value.item() == pytest.approx(7, rel=1e-12)
    assert all(slope.isfinite().all() for slope in slopes)


@pytest.mark.parametrize("threads", [1, 8, tuning.BUSY_THREADS])
@pytest.mark.parametrize(
    ("first", "second"),
    [((3, 1), (1, 5)), ((1,), (4,)), ((2, 1, 3, 2, 1), (2, 2, 1, 1, 2)), ((2, 2), (2, 1))],
)
def test_broadcast_pairs(blind, monkeypatch, first, second, threads):
    monkeypatch.setattr(tuning, "BUSY_THREADS", threads)
    found, expected = both_ways(
        blind, "covariance_distance", definite(*first, d=2), definite(*second, d=2, seed=1)
    )
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


def test_a_pairing_that_the_kernels_cannot_index_gets_no_plan():
    assert triton_plans.pairing_of((2, 1, 2, 1, 2), (1, 2, 1, 2, 1)) is None
    assert triton_plans.pairing_of((2**15, 1), (1, 2**15)) is None
    assert triton_plans.pairing_of((2,) * 9, (2,) * 9).pairs == (512, 1, 1, 1)


def test_a_trial_launches_the_build_that_it_is_for(monkeypatch):
    tried, run = {}, plan_trial.run

    def note(backend, kernel, _):
        with recording(tuning.H100) as asked, contextlib.suppress(ArithmeticError):  # nothing is computed
            run(backend, kernel, CPU)
        tried.update(asked)

    monkeypatch.setattr(plan_trial, "run", note)
    with recording(tuning.H100) as launched:
        run_every_plan(Checked([FirstUse(TritonBackend(), CPU)], None))
    assert list(tried) == list(launched)


@pytest.mark.parametrize("d", tuning.THREAD_SIZES)
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_kernels_pass_their_trials_with_room_to_spare(triton_backend, monkeypatch, operator, d):
    monkeypatch.setattr(plan_trial.trial, "TOLERANCE", {F32: 2e-5, F64: 1e-11})
    record = FirstUse(*triton_backend)
    kernels = [plan_trial.Kernel(operator, dtype, d, back) for dtype in (F32, F64) for back in (False, True)]
    assert [record.plan_verdict(kernel) for kernel in kernels] == [None] * 4


class Spoilt(Backend):
    """Its plans are Triton's, but write nothing."""

    name = "spoilt"

    def plan(self, kernel, problem):
        plan = triton_plans.plan(problem, self)
        plan.forward = plan.backward = lambda *_: False
        return plan


@pytest.mark.parametrize("is_capturing", [False, True])
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_plan_that_fails_its_trial_or_has_had_none_leaves_the_call_to_others(
    monkeypatch, operator, is_capturing
):
    monkeypatch.setattr(first_use, "is_capturing", lambda _: is_capturing)
    route, options = plan_trial.ROUTES[operator]
    inputs = [definite(2, d=3, seed=side) for side in range(len(route.inputs))]
    upstream = inputs[0] if len(inputs) == 1 else gaussian(2)

    def run(fallback):
        backend = Checked([FirstUse(Spoilt(), CPU)], fallback)
        for primitive in first_use.trial.PROBLEMS:
            delattr(backend, primitive)
        backend.can_look = lambda _: False
        return run_plan(backend, route, options, upstream, *inputs)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = run(Backend())
    torch.testing.assert_close(found, run_route(route, Backend(), options, upstream, *inputs))
    assert len(caught) == (0 if is_capturing else 2)
    assert all(f"{operator} of torch.float64 3 x 3 failed" in str(warning.message) for warning in caught)
    with pytest.raises(RuntimeError, match="before capturing" if is_capturing else "first-use check"):
        run(None)
