"""The kernels for definite matrices meet the contract's bounds by themselves, and refuse any other matrix."""

import functools
import math

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import bures_ops
from bures_ops.backends import triton_plans
from bures_ops.kernels.common import launch, tuning
from bures_ops.linalg import refused
from bures_ops.linalg.route import specs_of
from bures_ops.selection import plan_trial
from bures_ops.selection.first_use import FirstUse

from ..subject import Subject, gradients
from .edges import F32, F64, gaussian
from .memory_checker import checking_memory
from .test_tiny import assert_near, definite, every_kind, with_eigenvalues

pytestmark = pytest.mark.filterwarnings("ignore:bures_ops gives NaN")


def oracle(operator, *inputs):
    """By torch's float64 Cholesky factors and SVD."""
    inputs = [(t + t.mT) / 2 for t in inputs]
    one = torch.eye(inputs[0].shape[-1], dtype=F64)
    a, b = {"sqrtm": (one, *inputs), "inv_sqrtm": (*inputs, one)}.get(operator, inputs)
    ra, rb = torch.broadcast_tensors(torch.linalg.cholesky(a).mT, torch.linalg.cholesky(b).mT)
    u, _, vh = torch.linalg.svd(ra @ rb.mT)
    aligned = u @ vh @ rb
    if operator == "covariance_distance":
        return (ra - aligned).square().sum((-2, -1))
    if operator == "cross_term":  # `plan_trial` asks for this point of the geodesic
        return (point := ra.lerp(aligned, 0.3)).mT @ point
    half = torch.linalg.solve(ra, aligned)
    return (half + half.mT) / 2


def conditioned(operator, d, condition, dtype):
    values = torch.logspace(0, -math.log10(condition), d).tolist()
    sides = range(len(plan_trial.ROUTES[operator][0].inputs))
    return [((3 + 4 * side) * with_eigenvalues(*values, seed=side)).to(dtype) for side in sides]


def by_kernel(on_device, operator, *inputs, needs=(True, True)):
    """The result and gradients of the kernel alone, and whether each pass refused a problem."""
    backend, device = on_device
    plan, upstream = plan_trial.plan_for(backend, operator, specs_of(inputs)), upstream_of(operator, *inputs)
    upstream, *inputs = (t.to(device) for t in (upstream, *inputs))
    state = plan_trial.state_for(operator, inputs[0])
    result = torch.full_like(upstream, torch.inf)
    room = [torch.full_like(t, torch.inf) if need else None for t, need in zip(inputs, needs, strict=False)]
    with checking_memory():
        refusals = plan.forward(inputs, result, state), plan.backward(upstream, inputs, state, room)
    return [t.cpu().double() for t in (result, *room) if t is not None], refusals


def upstream_of(operator, *inputs):
    shape = torch.broadcast_shapes(*(t.shape for t in inputs))
    return gaussian(
        1, *shape[: -2 if operator == "covariance_distance" else None], dtype=inputs[0].dtype, seed=3
    )[0]


def by_oracle(operator, *inputs):
    upstream = upstream_of(operator, *inputs)
    return gradients(functools.partial(oracle, operator), *(t.double() for t in inputs), upstream=upstream)


def deviations(a):
    sizes = a.diagonal(dim1=-2, dim2=-1).sqrt()
    return sizes[..., None] * sizes[..., None, :]


def assert_within_bounds(operator, inputs, found):
    """Those of docs/roots.md and docs/transport.md, and for gradients that of well-separated batches."""
    (value, *slopes), (answer, *answers) = found, by_oracle(operator, *inputs)
    is_narrow, total = inputs[0].dtype == F32, sum(inputs).double()
    if operator == "covariance_distance":
        traces = total.diagonal(dim1=-2, dim2=-1).sum(-1)
        assert ((value - answer).abs() <= (1e-6 if is_narrow else 1e-10) * traces).all()
        assert ((value.sqrt() - answer.sqrt()).abs() <= (1e-5 if is_narrow else 1e-11) * traces.sqrt()).all()
    elif len(inputs) == 1:
        assert (value - answer).norm() <= (1e-4 if is_narrow else 1e-9) * answer.norm()
    else:
        scale = deviations(total if operator == "cross_term" else answer)
        assert ((value - answer).abs() <= (1e-6 if is_narrow else 1e-8) * scale).all()
    for ours, theirs in zip(slopes, answers, strict=True):
        assert (ours - theirs).norm() <= (3e-4 if is_narrow else 1e-8) * theirs.norm()
        assert torch.equal(ours, ours.mT)


# Each tile edge has both dtypes on each side, and each operator meets each build.
EDGES = [(1, F32), (2, F64), (3, F32), (4, F64), (16, F32), (17, F64), (32, F32), (33, F64), (64, F32)]
OTHER_EDGES = [(d, F64 if dtype == F32 else F32) for d, dtype in EDGES]


@pytest.mark.parametrize("operator", plan_trial.ROUTES)
@pytest.mark.parametrize(
    ("d", "dtype"), [*EDGES, *(pytest.param(*edge, marks=pytest.mark.slow) for edge in OTHER_EDGES)], ids=str
)
def test_both_sides_of_every_edge(triton_backend, operator, d, dtype):
    inputs = conditioned(operator, d, 1e4 if d > 1 else 1, dtype)
    found, refusals = by_kernel(triton_backend, operator, *inputs)
    assert refusals == (False, False)
    assert_within_bounds(operator, inputs, found)


@pytest.mark.parametrize(("dtype", "step"), [(F32, 1e-2), (F32, 1e-4), (F64, 1e-2)])
def test_a_small_distance_keeps_its_digits(triton_backend, dtype, step):
    a, other = conditioned("covariance_distance", 6, 1e3, F64)
    inputs = a.to(dtype), (a + step * other).to(dtype)
    found, refusals = by_kernel(triton_backend, "covariance_distance", *inputs)
    assert refusals == (False, False)
    assert found[0].item() == pytest.approx(
        by_oracle("covariance_distance", *inputs)[0].item(), rel=1e-5, abs=0
    )
    assert_within_bounds("covariance_distance", inputs, found)


def test_equal_matrices_are_at_zero_and_nearly_equal_ones_are_refused(triton_backend):
    a = definite(d=5)
    found, refusals = by_kernel(triton_backend, "covariance_distance", a, a.clone())
    assert refusals == (False, False)
    assert not any(t.any() for t in found)
    assert by_kernel(triton_backend, "covariance_distance", a, a * (1 + 1e-7))[1] == (True, True)


@pytest.mark.parametrize("operator", plan_trial.ROUTES)
def test_each_variable_keeps_its_digits(triton_backend, operator):
    units = torch.logspace(1.4, -1.4, 7, dtype=F64)[[3, 0, 6, 2, 5, 1, 4]]
    inputs = [(t / deviations(t) * units * units[:, None]).float() for t in conditioned(operator, 7, 10, F64)]
    inputs = [t if side == 0 else t.flip(0, 1) for side, t in enumerate(inputs)]
    found, refusals = by_kernel(triton_backend, operator, *inputs)
    assert refusals == (False, False)
    assert_within_bounds(operator, inputs, found)
    for ours, theirs in zip(found[1:], by_oracle(operator, *inputs)[1:], strict=True):
        assert ((ours - theirs).norm(dim=0) <= 1e-4 * theirs.norm(dim=0)).all()


@pytest.mark.parametrize("operator", ["covariance_distance", "transport_map", "cross_term"])
@pytest.mark.parametrize(("dtype", "size"), [(F32, 1e12), (F64, 1e60)])
def test_sides_far_apart_in_size_whose_factors_cancel(triton_backend, operator, dtype, size):
    a, other = conditioned(operator, 5, 1e3, F64)
    inputs = (a * size).to(dtype), ((a.inverse() + other) / size).to(dtype)
    found, refusals = by_kernel(triton_backend, operator, *inputs)
    assert refusals == (False, False)
    assert_within_bounds(operator, inputs, found)


@pytest.mark.parametrize("d", [3, 5])
def test_a_geodesic_has_exact_ends(triton_backend, d):
    a, b = (t + t.mT for t in conditioned("cross_term", d, 10, F64))
    geodesic = Subject("triton", triton_backend.device).geodesic
    assert torch.equal(geodesic(a, b, 0.0), a)
    assert torch.equal(geodesic(a, b, 1.0), b)


TAKEN = {"plain", "repeated", "thin", "small", "large", "just skew"}


@pytest.mark.parametrize(
    ("operator", "d", "side"),
    [
        ("sqrtm", 4, 0),
        ("inv_sqrtm", 4, 0),
        ("covariance_distance", 4, 1),
        ("transport_map", 4, 0),
        ("cross_term", 4, 1),
    ],
)
def test_only_plainly_definite_matrices_are_taken(triton_backend, operator, d, side):
    names, stack = every_kind(d, F32)
    inputs = [t.expand_as(stack).contiguous() for t in conditioned(operator, d, 3, F32)]
    inputs[side] = stack
    found, refusals = by_kernel(triton_backend, operator, *inputs)
    assert refusals == (True, True)
    taken = torch.tensor([name in TAKEN for name in names])
    for t in found[:2]:
        assert t[~taken].isnan().all()
        assert not t[taken].isnan().any()


def test_an_eigenvalue_near_a_given_cut_is_left_to_the_next_solver(gpu):
    a = with_eigenvalues(1, 0.5, 0.3, 0.2, 1e-3)
    for rtol in (1e-5, 9e-4, 2e-3):
        expected = bures_ops.inv_sqrtm(a, rtol=rtol, backend="torch")
        torch.testing.assert_close(gpu.inv_sqrtm(a, rtol=rtol), expected)


@pytest.mark.parametrize("operator", ["covariance_distance", "transport_map", "cross_term"])
@pytest.mark.parametrize("d", [3, 5])
def test_either_gradient_alone(triton_backend, operator, d):
    inputs = conditioned(operator, d, 10, F32)
    both = by_kernel(triton_backend, operator, *inputs)[0][1:]
    for expected, needs in zip(both, [(True, False), (False, True)], strict=True):
        assert torch.equal(by_kernel(triton_backend, operator, *inputs, needs=needs)[0][1], expected)


@pytest.mark.parametrize(
    ("programs", "first", "second"), [(2, (2, 1), (1, 3)), (4, (1,), (3,)), (2, (3,), (3,))]
)
def test_programs_take_several_pairs_in_turn(triton_backend, monkeypatch, programs, first, second):
    monkeypatch.setattr(tuning, "resident_programs", lambda *_: programs)
    inputs = definite(*first, d=4).float(), definite(*second, d=4, seed=1).float()
    found, refusals = by_kernel(triton_backend, "covariance_distance", *inputs)
    assert refusals == (False, False)
    assert_within_bounds("covariance_distance", inputs, found)


CALLS = {
    "sqrtm": lambda a, _, **options: bures_ops.sqrtm(a, **options),
    "covariance_distance": lambda a, b, **options: bures_ops.covariance_distance(b, a, **options),
    "transport_map": bures_ops.transport_map,
    "geodesic": lambda a, b, **options: bures_ops.geodesic(a, b[0], 0.3, **options),
    "pairwise": lambda a, _, **options: bures_ops.pairwise(a, **options),
}


def assert_as_torch(subject, function, a, b, tolerance=2e-4):
    def run(backend, device):
        def each(a, b):
            return function(a.to(device), b.to(device), backend=backend).cpu() + 0 * b.sum()

        return gradients(each, a, b, upstream=upstream)

    upstream = gaussian(*function(a, b, backend="torch").shape, seed=4)
    found, expected = run(subject.name, subject.device), run("torch", "cpu")
    assert_near([t[None] for t in found], [t[None] for t in expected], ["all"], tolerance)


@pytest.mark.parametrize(
    "is_blind", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "captured"]
)
@pytest.mark.parametrize(("name", "d"), [(name, 4) for name in CALLS])
def test_the_next_solver_takes_what_is_refused(triton_backend, monkeypatch, name, d, is_blind):
    backend, device = triton_backend
    if is_blind:
        monkeypatch.setattr(backend, "can_look", lambda _: False)
    a = torch.stack([definite(d=d), with_eigenvalues(*range(d))]).float()
    assert_as_torch(Subject("triton", device), CALLS[name], a, definite(2, d=d, seed=1).float())


@pytest.mark.parametrize(("name", "expected"), [("alone", (7, 15)), ("two stacks", (2, 4)), ("most", (1, 1))])
def test_only_refused_pairs_go_to_the_next_solver(triton_backend, monkeypatch, name, expected):
    """One matrix is singular. A gradient counts each of its pairs on both sides."""
    (backend, device), seen = triton_backend, []
    meet, count = backend.meet, {"alone": 8, "two stacks": 4, "most": 2}[name]
    monkeypatch.setattr(backend, "meet", lambda a, *rest: seen.append(len(a.r)) or meet(a, *rest))
    monkeypatch.setattr(refused, "per_block", lambda _: 5)
    a = definite(count, d=4).float()
    a[1] = with_eigenvalues(0, 1, 2, 3)

    def function(a, b, **options):
        return bures_ops.pairwise(a, b if name == "two stacks" else None, **options)

    assert_as_torch(Subject("triton", device), function, a, definite(2, d=4, seed=1).float())
    assert sum(seen) == sum(expected)


@pytest.mark.parametrize("d", [3, 5])
@pytest.mark.parametrize("name", ["geodesic", "pairwise", "barycenter"])
def test_the_geometry_needs_no_other_solver(triton_backend, monkeypatch, name, d):
    backend, device = triton_backend
    monkeypatch.setattr(backend, "polar", None)
    stack = definite(1 + (name == "pairwise"), 3, d=d).float()
    if name == "barycenter":
        expected = bures_ops.barycenter(stack.double(), backend="torch")
        found = bures_ops.barycenter(stack.to(device), backend="triton").cpu()
        assert ((found - expected).abs() <= 1e-6 * deviations(expected)).all()
    else:
        assert_as_torch(
            Subject("triton", device), CALLS[name], stack, 2 * stack.flip(1) + stack.mean(1, True), 1e-5
        )


# Float64 operations in units of d^3, with the gradient for the last input. The rivals are the benchmark's
# `eigh`, its `cholesky` with `eigh`, and POT's map. An `eigh` counts 9 (Golub and Van Loan).
RIVAL = {"sqrtm": 19, "inv_sqrtm": 19, "covariance_distance": 17.3, "transport_map": 46}
WIDE_WORK = {
    (F32, 1e2): (6, 16, 8, 16),
    (F32, 1e4): (12, 24, 12, 20),
    (F64, 1e2): (12, 26, 16, 22),
    (F64, 1e4): (12, 26, 20, 24),
}


@pytest.mark.skipif(not launch.INTERPRETED, reason="counts in the interpreter")
@pytest.mark.parametrize(("dtype", "condition"), WIDE_WORK)
def test_float64_operations(triton_backend, monkeypatch, dtype, condition):
    d, counts, dot = 32, [], InterpreterBuilder.create_dot

    def counting(builder, a, b, *rest):
        counts[-1] += 2 * a.data.size * b.data.shape[1] * (a.data.itemsize == 8) / d**3
        return dot(builder, a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", counting)
    for operator in RIVAL:
        counts.append(0)
        inputs = conditioned(operator, d, condition, dtype)
        assert by_kernel(triton_backend, operator, *inputs, needs=(len(inputs) == 1, True))[1] == (
            False,
            False,
        )
    assert all(0 < ours <= most for ours, most in zip(counts, WIDE_WORK[dtype, condition], strict=True)), (
        counts
    )
    assert all(ours <= 1.5 * theirs for ours, theirs in zip(counts, RIVAL.values(), strict=True))


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    ("operator", "d"),
    [("sqrtm", 1), ("inv_sqrtm", 20), ("covariance_distance", 64), ("transport_map", 5), ("cross_term", 2)],
)
def test_the_kernels_pass_their_trials_with_room_to_spare(triton_backend, monkeypatch, operator, d, dtype):
    monkeypatch.setattr(plan_trial.trial, "TOLERANCE", {F32: 2e-5, F64: 1e-11})
    record = FirstUse(*triton_backend)
    assert [record.plan_verdict(plan_trial.Kernel(operator, dtype, d, back)) for back in (False, True)] == [
        None
    ] * 2


@pytest.mark.parametrize(("says", "cause"), [(True, "is off by nan"), (False, "does not refuse")])
def test_a_kernel_that_refuses_all_or_nothing_fails_its_trial(triton_backend, monkeypatch, says, cause):
    forward = triton_plans.ProgramEach.forward

    def spoilt(plan, inputs, result, state):
        forward(plan, inputs, result, state)
        result.fill_(torch.nan) if says else result.nan_to_num_()
        return says

    monkeypatch.setattr(triton_plans.ProgramEach, "forward", spoilt)
    assert cause in FirstUse(*triton_backend).plan_verdict(plan_trial.Kernel("sqrtm", F32, 4, False))
