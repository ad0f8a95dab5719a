"""Transport maps, geodesics, barycentres and tables of distances."""

import functools
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import ot
import pytest
import torch
from pyriemann.geometry import distance as their_distance
from pyriemann.geometry.geodesic import geodesic_wasserstein
from pyriemann.geometry.mean import mean_wasserstein
from scipy.spatial.distance import squareform
from sklearn.cluster import DBSCAN
from torch.autograd import gradcheck, gradgradcheck

import bures_ops
from bench.cases import covariances
from bench.oracle import relative_error
from bures_ops.geometry import fixed_point, table
from bures_ops.linalg import blocks
from bures_ops.selection import solvers
from bures_ops.selection.table import load

from ..subject import gradients
from . import exact
from .cases import F32, F64, LAYOUTS, gaussian

close = functools.partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)


def gram(rows):
    return rows.mH @ rows


def scales(a):
    deviations = a.double().diagonal(dim1=-2, dim2=-1).sqrt()
    return deviations[..., :, None] * deviations[..., None, :]


def weights_of(a):
    return torch.arange(1, a.shape[-3] + 1, dtype=F64)


# Each function as one of two stacks of matrices.
ON_TWO = {
    "map": bures_ops.transport_map,
    "geodesic": lambda a, b, **options: bures_ops.geodesic(a, b, 0.3, **options),
    "barycenter": lambda a, b, **options: bures_ops.barycenter(torch.stack([a, b, b], -3), **options),
    "pairwise": lambda a, b, **options: bures_ops.pairwise(torch.stack([a, b, 3 * b], -3), **options),
}


@pytest.mark.each_build
@pytest.mark.parametrize("d", [2, 3, 12])
def test_they_agree_with_pot_and_pyriemann(backend, d):
    if d != 3:
        backend.skip_if_interpreted()
    stack = covariances(d, 4, 1e2) * torch.tensor([1, 2, 0.5, 7])[:, None, None]
    (a, b, *_), arrays, weights = stack, stack.numpy(), weights_of(stack) / 10
    origin = np.zeros(d)
    close(
        backend.transport_map(a, b).numpy(),
        ot.gaussian.bures_wasserstein_mapping(origin, origin, *arrays[:2])[0],
    )
    close(backend.geodesic(a, b, 0.3).numpy(), geodesic_wasserstein(*arrays[:2], 0.3))
    found = backend.barycenter(stack, weights).numpy()
    close(found, ot.gaussian.bures_barycenter_fixpoint(arrays, weights.numpy(), eps=1e-12))
    close(found, mean_wasserstein(arrays, tol=1e-12, maxiter=200, sample_weight=weights.numpy()))
    close(
        backend.pairwise(stack, squared=False).numpy(),
        their_distance.pairwise_distance(arrays, metric="wasserstein"),
    )
    close(
        backend.pairwise(stack[:1], stack[1:], squared=False).numpy(),
        ot.gaussian.bures_distance(arrays[:1], arrays[1:]),
    )


@functools.cache
def hard_pair(name, d, dtype, condition, decades):
    """A and B, a direction for each, and the exact result and derivative."""
    units = torch.logspace(0, -decades, d, dtype=F64)[gaussian(0, d).argsort()]
    a, b = (covariances(d, 2, condition) * units * units[:, None]).to(dtype)
    da, db = (gram(gaussian(seed, 2, d)) * scales(t) for seed, t in enumerate((a, b)))
    return a, b, da, db, *exact.geometry(name, a, b, da, db)


@pytest.mark.parametrize("name", ["map", "midpoint"])
@pytest.mark.parametrize("d", [2, 3, 9])
@pytest.mark.parametrize(
    ("dtype", "condition", "decades", "bound"),
    [
        (F32, 1e4, 0, 1e-6),
        (F32, 1e4, 8, 1e-5),
        (F64, 1e4, 0, 1e-9),
        (F64, 1e2, 4, 1e-5),
        (F64, 1e8, 8, 1e-5),
        (F64, 1e10, 0, 1e-5),
    ],
)
def test_every_entry_and_the_gradient_against_120_digits(backend, name, d, dtype, condition, decades, bound):
    if d != 3 or condition != 1e4:
        backend.skip_if_interpreted()
    a, b, da, db, expected, slope = hard_pair(name, d, dtype, condition, decades)
    function = backend.transport_map if name == "map" else lambda a, b: backend.geodesic(a, b, 0.5)
    upstream = (slope / scales(expected) ** 2).to(dtype)
    found, for_a, for_b = gradients(function, a, b, upstream=upstream)
    assert found.dtype == dtype
    assert torch.equal(found, found.mT)
    assert ((found - expected).abs() <= bound * scales(expected)).all()
    assert float((for_a * da + for_b * db).sum()) == pytest.approx(
        float((upstream * slope).sum()), rel=100 * bound
    )


@pytest.mark.parametrize("d", [3, 9])
@pytest.mark.parametrize(
    ("dtype", "condition", "decades", "bound"),
    [(F32, 1e4, 0, 1e-6), (F32, 1e4, 8, 1e-6), (F64, 1e4, 0, 1e-11), (F64, 1e8, 8, 1e-9)],
)
def test_the_barycentre_of_two_is_their_midpoint_in_120_digits(backend, d, dtype, condition, decades, bound):
    backend.skip_if_interpreted()
    a, b, da, db, expected, slope = hard_pair("midpoint", d, dtype, condition, decades)
    upstream = (slope / scales(expected) ** 2).to(dtype)
    found, both = gradients(
        lambda two: backend.barycenter(two.repeat(2, 1, 1)), torch.stack([a, b]), upstream=upstream
    )
    assert ((found - expected).abs() <= bound * scales(expected)).all()
    assert float((both * torch.stack([da, db])).sum()) == pytest.approx(
        float((upstream * slope).sum()), rel=1e-4
    )


@pytest.mark.parametrize("d", [3, 10])
@pytest.mark.parametrize("name", ["map", "geodesic", "barycenter"])
@pytest.mark.parametrize(("first", "second"), [(1e-24, 1e24), (1e24, 1e-12), (1e-28, 1e-28), (1e28, 1e28)])
def test_any_scale(shipped, d, name, first, second):
    a, roots = covariances(d, 1, 1e2)[0], (first**0.5, second**0.5)
    expected = {
        "map": torch.eye(d, dtype=F64) * (roots[1] / roots[0]),
        "geodesic": (0.7 * roots[0] + 0.3 * roots[1]) ** 2 * a,
        "barycenter": ((roots[0] + 2 * roots[1]) / 3) ** 2 * a,
    }[name]
    assert relative_error(shipped.call(ON_TWO[name], first * a, second * a), expected) < 1e-12
    assert (
        relative_error(shipped.call(ON_TWO[name], (first * a).float(), (second * a).float()), expected) < 1e-5
    )


def test_a_barycentre_keeps_its_thin_direction(backend):
    axes = torch.linalg.qr(gaussian(27, 3, 3)).Q
    a = (axes * torch.logspace(0, -3.2, 3, dtype=F64) @ axes.mT).float()
    found = backend.barycenter(torch.stack([a, 2 * a] * 2))
    assert float(torch.linalg.eigvalsh(found.double())[0]) == pytest.approx(9.194e-4, rel=1e-3)


@pytest.mark.parametrize(("d", "decades"), [(2, 0), (3, 4)])
def test_a_barycentre_of_crossed_needles(cpp, d, decades):
    """Among so many, some are nearly perpendicular, and the plain iteration hardly moves."""
    units = torch.logspace(0, -decades, d, dtype=F64)
    needles = covariances(d, 6000, 1e12).view(3000, 2, d, d) * units * units[:, None]
    gap = cpp.barycenter(needles.repeat(1, 2, 1, 1)) - bures_ops.geodesic(
        *needles.unbind(1), 0.5, backend="torch"
    )
    assert (gap.abs() <= 1e-6 * scales(needles.sum(1))).all()


def test_a_barycentre_whose_hard_part_lies_in_its_small_variables(cpp):
    normals, units = (
        torch.nn.functional.normalize(gaussian(0, 500, 2, 1, 12), dim=-1),
        gaussian(1, 500, 1, 1, 12),
    )
    units = 1e-8 ** torch.special.ndtr(units)
    discs = (torch.eye(12) - (1 - 1e-8) * gram(normals)) * gram(units)
    gap = cpp.barycenter(discs.repeat(1, 2, 1, 1)) - bures_ops.geodesic(*discs.unbind(1), 0.5)
    assert (gap.abs() <= 1e-6 * scales(discs.sum(1))).all()


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    ("d", "first", "second"), [(4, 2, 2), (4, 3, 1), (4, 4, 2), (4, 2, 4), (4, 0, 2), (12, 7, 5)]
)
def test_singular_ends(backend, dtype, d, first, second):
    if (first, dtype) != (3, F32):
        backend.skip_if_interpreted()
    a, b = gram(gaussian(0, first, d)).to(dtype), gram(gaussian(1, second, d)).to(dtype)
    near = functools.partial(torch.testing.assert_close, rtol=0, atol={F32: 1e-3, F64: 1e-9}[dtype])
    t, *slopes = gradients(backend.transport_map, a, b)
    middle, *more = gradients(lambda a, b: backend.geodesic(a, b, 0.25), a, b)
    assert all(found.isfinite().all() for found in (t, *slopes, *more))
    whole = bures_ops.covariance_distance(a, b, squared=False)
    if first >= second:
        near(t @ a @ t, b)
    near((t @ a).trace(), ((a + b).trace() - whole**2) / 2)
    near(bures_ops.covariance_distance(a, middle, squared=False), whole / 4)
    near(bures_ops.covariance_distance(middle, b, squared=False), whole * 3 / 4)


@pytest.mark.parametrize(("d", "k", "rank"), [(3, 5, 1), (3, 4, 2), (10, 12, 2), (10, 3, 6)])
def test_a_barycentre_of_singular_matrices_is_optimal(shipped, d, k, rank):
    """The maps to the members average to I on the range of S, and stretch nothing outside it."""
    rows = gaussian(0, 30, k, rank, d)
    found, slope = gradients(shipped.barycenter, gram(rows))
    values, vectors = torch.linalg.eigh(rows @ found[:, None] @ rows.mT)
    mean_map = gram(values[..., None] ** -0.25 * (vectors.mT @ rows)).mean(1)
    torch.testing.assert_close(mean_map @ found, found, rtol=0, atol=1e-8)
    assert torch.linalg.eigvalsh(mean_map).max() < 1 + 1e-5
    assert slope.isfinite().all()
    torch.testing.assert_close(shipped.barycenter(gram(rows).float()), found.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ON_TWO)
@pytest.mark.parametrize(
    "diagonals",
    [((0, 0, 0), (0, 0, 0)), ((1, 0, 0), (0, 1, 0)), ((1, 2, 0), (0, 1, 3)), ((1, 1, 1), (1, 1, 1))],
    ids=str,
)
def test_degenerate_input_is_finite(shipped, name, diagonals):
    a, b = torch.tensor(diagonals, dtype=F32).diag_embed()
    found, *slopes = gradients(functools.partial(shipped.call, ON_TWO[name]), a, b)
    assert all(slope.abs().max() < 100 for slope in slopes)
    if name == "geodesic":
        torch.testing.assert_close(found, torch.lerp(a.sqrt(), b.sqrt(), 0.3).square())
    elif name == "barycenter":
        torch.testing.assert_close(found, torch.lerp(a.sqrt(), b.sqrt(), 2 / 3).square())
    elif name == "map":
        torch.testing.assert_close(found @ a @ found, b)
        torch.testing.assert_close(found.diagonal(), (b / a).sqrt().nan_to_num(0, 0).diagonal())


@pytest.mark.parametrize("name", ON_TWO)
def test_covariances_made_under_autocast(shipped, name):
    x, y = gaussian(0, 6, 12, dtype=F32), gaussian(1, 20, 12, dtype=F32)
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(functools.partial(shipped.call, ON_TWO[name]), x.mT.cov(), y.mT.cov())
    assert found[0].dtype == F32
    assert all(t.isfinite().all() for t in found)
    if name != "map":  # which is unbounded on the directions that rounding adds
        assert relative_error(found[0], ON_TWO[name](x.double().mT.cov(), y.double().mT.cov())) < 0.1


def test_a_geodesic_has_exact_ends_and_broadcasts_over_t(shipped):
    a, b = covariances(4, 3, 1e2, 0).float(), covariances(4, 1, 1e2, 1)[0].float()
    times = torch.tensor([0, 0.25, 1, 1.5])
    path = shipped.geodesic(a, b, times[:, None])
    assert path.shape == (4, 3, 4, 4)
    assert torch.equal(path[0], a)
    assert torch.equal(path[2], b.expand(3, 4, 4))
    assert torch.equal(shipped.geodesic(a, b, 0), a)
    for t, found in zip(times.tolist(), path, strict=True):
        torch.testing.assert_close(found, shipped.geodesic(a, b, t))


def test_weights_are_shares_and_broadcast(shipped):
    stack = covariances(4, 3, 1e2)
    found = shipped.barycenter(stack, torch.tensor([[0, 5, 0], [3, 0, 1], [2, 2, 2]]))
    expected = stack[1], shipped.geodesic(stack[0], stack[2], 0.25), shipped.barycenter(stack)
    close(found, torch.stack(expected))
    close(shipped.barycenter(stack, [0.75, 0, 0.25]), expected[1])
    close(shipped.barycenter(stack[:1]), stack[0])
    close(shipped.barycenter(torch.stack([1e40 * stack[0], stack[0]]), [1e-18, 1]), 101**2 * stack[0])


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_over_t_needs_no_loop():
    (a, b), times = covariances(4, 2, 1e2), torch.linspace(0, 1, 3, dtype=F64)
    close(torch.vmap(functools.partial(bures_ops.geodesic, a, b))(times), bures_ops.geodesic(a, b, times))


def test_an_unconverged_barycentre_is_never_silent(shipped, monkeypatch):
    stacks = torch.stack([covariances(4, 3, 1e4), torch.eye(4).expand(3, 4, 4)])
    found = shipped.barycenter(stacks)
    monkeypatch.setattr(fixed_point, "MOST_STEPS", 1)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        cut_short = shipped.barycenter(stacks)
    assert 1e-6 < relative_error(cut_short[0], found[0]) < 0.5
    close(cut_short[1], found[1])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 1600)
    monkeypatch.setattr(table, "PAIRS_PER_CALL", 9)
    monkeypatch.setattr(solvers, "COPIED_ELEMENTS", 0)


@pytest.mark.parametrize(("d", "p"), [(3, 8), (3, 1), (9, 6), (9, 5), (9, 2)])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_table_is_the_broadcast_distance(matrix_backend, small_blocks, d, p, dtype):
    if (p, dtype) != (2, F32):
        matrix_backend.skip_if_interpreted()
    a, upstream = covariances(d, 2 * p, 1e2).view(2, p, d, d).to(dtype), gaussian(0, 2, p, p)
    a[0, -1], a[1, -1] = a[0, 0], gram(gaussian(1, 2, d))
    found = gradients(matrix_backend.pairwise, a, upstream=upstream, squared=False)
    assert torch.equal(found[0], found[0].mT)
    assert not found[0].diagonal(dim1=1, dim2=2).any()
    assert found[0][0, 0, -1] == 0
    expected = gradients(lambda a: bures_ops.pairwise(a, a, squared=False), a, upstream=upstream)
    torch.testing.assert_close(found, expected, **({"rtol": 1e-4, "atol": 1e-4} if dtype == F32 else {}))


def test_a_table_meets_each_pair_once_and_factors_each_matrix_once(cpp, small_blocks, monkeypatch):
    adapter, seen = load("cpp"), {"meet": 0, "checked_cholesky": 0}

    def counting(name, original, first, *rest):
        seen[name] += getattr(first, "r", first).shape[:-2].numel()
        return original(first, *rest)

    for name in seen:
        monkeypatch.setattr(adapter, name, functools.partial(counting, name, getattr(adapter, name)))
    cpp.pairwise(covariances(9, 10, 1e2))
    assert seen == {"meet": 45, "checked_cholesky": 10}


def test_scipy_and_scikit_learn_take_a_table():
    a = covariances(3, 8, 2).float()
    a[4:] *= 100
    found = bures_ops.pairwise(a, squared=False).numpy()
    assert squareform(found).shape == (28,)
    assert DBSCAN(6, min_samples=2, metric="precomputed").fit_predict(found).tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("name", ["map", "geodesic", "barycenter"])
@pytest.mark.parametrize("d", [3, 9])
def test_broadcast_blocks_give_what_single_problems_give(shipped, small_blocks, name, d):
    a, b = covariances(d, 5, 1e2, 0)[:, None], covariances(d, 12, 1e2, 1)
    a[0], function = gram(gaussian(0, 2, d)), functools.partial(shipped.call, ON_TWO[name])
    if name == "barycenter":
        a, b, function = torch.cat([a, a.flip(0)], 1)[:, None], gaussian(1, 12, 2).exp(), shipped.barycenter
    upstream = gaussian(2, 5, 12, d, d)
    upstream[:, 2:] = 0
    found = gradients(function, a, b, upstream=upstream)
    expected = gradients(
        lambda a, b: torch.stack([torch.stack([function(x[0], y) for y in b[:2]]) for x in a]),
        *(a, b),
        upstream=upstream[:, :2],
    )
    torch.testing.assert_close((found[0][:, :2], *found[1:]), expected)


MEASURE = """
import sys, torch
from bures_ops import barycenter, geodesic, pairwise, transport_map
from bench.report.memory import peak_during
x = torch.randn(eval(sys.argv[1]), generator=torch.Generator().manual_seed(0))
x = (x.mT @ x).requires_grad_()
def call(x):
    eval(sys.argv[2]).sum().backward()
call(x[:4])
print(peak_during(lambda: call(x)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((300, 50, 22), "pairwise(x)"),
        ((90, 50, 22), "transport_map(x[:, None], x)"),
        ((100, 50, 22), "barycenter(x, torch.eye(len(x)) + 1)"),
        ((4000, 64, 32), "barycenter(x)"),
        ((20, 64, 32), "geodesic(x, x.flip(0), torch.linspace(0, 1, 1200)[:, None])"),  # 98 MB of results
    ],
)
def test_broadcasting_stays_under_256_mib(shape, call):
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "1048576"}
    command = [sys.executable, "-c", MEASURE, str(shape), call]
    assert (
        0
        < int(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))
        <= 256 * 2**20
    )


@pytest.mark.parametrize("name", ON_TWO)
@pytest.mark.parametrize(("d", "first", "second"), [(3, 5, 5), (9, 12, 12), (4, 2, 3), (4, 3, 2)])
def test_derivatives_in_both_modes(shipped, name, d, first, second):
    def function(x, y):
        return shipped.call(ON_TWO[name], gram(x), gram(y))

    torch.manual_seed(0)
    inputs = gaussian(0, first, d).requires_grad_(), gaussian(1, second, d).requires_grad_()
    assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    if d < 9 and shipped.name == "cpp":  # the definitions are the same on every backend
        assert gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


def test_derivatives_for_t_and_the_weights():
    torch.manual_seed(0)
    stack, numbers = covariances(3, 3, 10), gaussian(0, 3).exp().requires_grad_()
    for function in (
        functools.partial(bures_ops.geodesic, *stack[:2]),
        functools.partial(bures_ops.barycenter, stack),
    ):
        assert gradcheck(function, numbers, check_forward_ad=True)
        assert gradgradcheck(function, numbers, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("rows", [5, 2])
def test_a_barycentre_of_two_has_the_higher_derivatives_of_their_geodesic(rows):
    """The one is implicit, and the other a formula."""
    x, directions, probe = gaussian(0, 2, rows, 3), gaussian(1, 2, 2, rows, 3), gaussian(2, 3, 3)

    def derivatives(function):
        def along(steps):
            return (function(gram(x + torch.tensordot(steps, directions, 1))) * probe).sum()

        origin = torch.zeros(2, dtype=F64)
        return torch.func.hessian(along)(origin), torch.func.jacrev(torch.func.hessian(along))(origin)

    expected = derivatives(lambda both: bures_ops.geodesic(both[0], both[1], 0.5))
    torch.testing.assert_close(derivatives(lambda both: bures_ops.barycenter(both.repeat(2, 1, 1))), expected)


@pytest.mark.parametrize("name", ON_TWO)
def test_complex_matrices(shipped, name):
    """A unitary change of axes carries over from real matrices."""
    torch.manual_seed(0)
    function, (a, b) = functools.partial(shipped.call, ON_TWO[name]), covariances(3, 2, 10)
    x, y = (torch.view_as_complex(gaussian(seed, 4, 3, 2)).requires_grad_() for seed in (0, 1))
    axes = torch.linalg.qr(x.detach()[:3]).Q

    def turned(t):
        return axes @ t.to(axes.dtype) @ axes.mH

    expected = function(a, b)
    close(function(turned(a), turned(b)), expected if name == "pairwise" else turned(expected))
    assert gradcheck(lambda x, y: function(gram(x), gram(y)), (x, y), fast_mode=True)


def test_a_complex_map_agrees_with_its_equation():
    a, b = (gram(torch.view_as_complex(gaussian(seed, 6, 4, 2))) for seed in (0, 1))
    t = bures_ops.transport_map(a, b)
    close(t @ a @ t, b)
    close(bures_ops.barycenter(torch.stack([a, b])).numpy(), geodesic_wasserstein(a.numpy(), b.numpy()))


@pytest.mark.parametrize("name", ON_TWO)
@pytest.mark.parametrize("d", [3, 9])
@pytest.mark.parametrize("flaw", [math.nan, math.inf, -5])
def test_a_bad_matrix_spoils_only_its_own_problem(shipped, name, d, flaw, recwarn):
    function, a, b = functools.partial(shipped.call, ON_TWO[name]), *covariances(d, 4, 10).view(2, 2, d, d)
    expected = gradients(function, a, b)
    a[0, 1, 1] = flaw
    found = gradients(function, a, b)
    assert found[0][0, 0, 1].isnan()
    assert found[1][0].isnan().any()
    close([t[1] for t in found], [t[1] for t in expected])
    assert {"not positive semi-definite" in str(w.message) for w in recwarn} == (
        {True} if flaw == -5 else set()
    )


@pytest.mark.parametrize("name", ON_TWO)
@pytest.mark.parametrize("layout", ["transposed", "sliced"])
def test_any_strides(name, layout):
    a, b = covariances(9, 2, 10)
    close(gradients(ON_TWO[name], LAYOUTS[layout](a), LAYOUTS[layout](b)), gradients(ON_TWO[name], a, b))


@pytest.mark.parametrize("name", ON_TWO)
@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3)])
def test_empty_input(backend, name, shape):
    found, slope, _ = gradients(functools.partial(backend.call, ON_TWO[name]), *torch.zeros(2, *shape))
    assert torch.equal(found, torch.zeros(*shape[:-2], 3, 3) if name == "pairwise" else torch.zeros(shape))
    assert slope.shape == shape
    assert backend.pairwise(torch.zeros(0, 3, 3)).shape == (0, 0)


ONE, THREE = torch.eye(2), torch.eye(2).expand(3, 2, 2)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("transport_map", (ONE, torch.eye(3)), ValueError, "a and b must have the same number"),
        ("transport_map", (ONE, ONE.double()), TypeError, "same dtype"),
        ("transport_map", (ONE, THREE[:, 0]), ValueError, "b must be square"),
        ("transport_map", (ONE.long(), ONE), TypeError, "a must have dtype"),
        ("geodesic", (THREE, ONE, torch.zeros(2)), ValueError, "t and the matrices must broadcast"),
        ("geodesic", (ONE, ONE, "half"), TypeError, "t must be a tensor or real numbers"),
        ("geodesic", (ONE, ONE, torch.tensor(1j)), TypeError, "t must be real"),
        ("barycenter", ([ONE, ONE],), TypeError, "covariances must be a tensor, got list"),
        ("barycenter", (ONE,), ValueError, "covariances must be a stack"),
        ("barycenter", (THREE[:0],), ValueError, "at least one matrix"),
        ("barycenter", (THREE, [1, 2]), ValueError, r"weights must have shape \(..., 3\)"),
        ("barycenter", (THREE, [1, -1, 1]), ValueError, "negative"),
        ("barycenter", (THREE, [-1, -1, -1]), ValueError, "negative"),
        ("barycenter", (THREE, [0, 0, 0]), ValueError, "all zero"),
        ("barycenter", (THREE.expand(2, 3, 2, 2), torch.ones(3, 3)), ValueError, "must broadcast"),
        ("barycenter", (THREE, torch.ones(3, device="meta")), ValueError, "weights must be on"),
        ("pairwise", (ONE,), ValueError, "a must be a stack"),
        ("pairwise", (THREE, ONE), ValueError, "b must be a stack"),
        ("pairwise", (THREE, torch.eye(3)[None]), ValueError, "of one size"),
    ],
)
def test_errors_name_the_cause(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(bures_ops, name)(*arguments)
