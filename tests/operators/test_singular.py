"""Every operator on singular input, in like and in mixed units, judged by identities that need no oracle.

Gradients are taken along the numbers that the rows are made of, where they are unique.
"""

import functools

import pytest
import torch

import bures_ops
from bench import oracle
from bures_ops.selection.table import load

from ..subject import gradients
from . import cases
from .cases import F32, F64, UNBIASED, gaussian
from .structured import FLAWS, Pair, misfit, pairs, projector_rank

# The bound of a distance between singular matrices, as a share of the traces. Each d here is under 100.
DISTANCE = {F32: 2e-3, F64: 1e-6}


def sizes(backend):
    return (2, 3) if backend.interpreted else (2, 3, 5, 8, 12, 30)


def can_look(backend):
    """If not, as in a captured graph, the rank of M is not measured."""
    return load(backend.name).can_look(torch.empty(0, device=backend.device))


def traces_and_distance(x, y):
    traces = x.square().sum() + y.square().sum()
    return traces, traces - 2 * torch.linalg.svdvals(x @ y.mT).sum()


def slope_of(function, pair, dtype):
    return gradients(lambda free: function(*pair.covariances(free, dtype)), pair.free())[1]


def distance_slope(pair):
    """The singular values that are zero stay so, and are left out."""

    def distance(free):
        x, y = pair.rows(free)
        return (x.square() + y.square()).sum() - 2 * torch.linalg.svdvals(x @ y.mT)[: pair.ranks()[2]].sum()

    return gradients(distance, pair.free())[1]


def assert_slope(found, expected, pair):
    """Beside the gradient of the traces, where it is itself near zero."""
    natural = slope_of(lambda a, b: (a + b).trace(), pair, F64).norm()
    assert (found - expected).norm() <= 1e-2 * max(expected.norm(), 0.1 * natural)


@pytest.mark.parametrize("name", ["distance", "frechet_distance"])
def test_distances_between_rows(backend, name):
    @backend.for_all(pairs(sizes(backend)), cases.dtypes)
    def _(pair, dtype):
        def function(free, dtype, distance):
            x, y = (torch.cat([side, -side]).to(dtype) for side in pair.rows(free))
            return distance(x, y)

        ours = functools.partial(getattr(backend, name), **(UNBIASED if name == "distance" else {}))
        value, slope = gradients(function, pair.free(), dtype=dtype, distance=ours)
        traces, expected = traces_and_distance(*pair.rows(pair.free()))
        gain = (2 * pair.free().shape[1] - 1) / 2
        assert abs(value * gain - expected) <= cases.VALUE_BOUND[dtype] * traces
        assert_slope(slope * gain, distance_slope(pair), pair)


@pytest.mark.parametrize("name", ["covariance_distance", "pairwise"])
def test_distances_between_matrices(matrix_backend, name):
    def distance(a, b):
        if name == "pairwise":
            return matrix_backend.pairwise(torch.stack([a, b]))[0, 1]
        return matrix_backend.covariance_distance(a, b)

    @matrix_backend.for_all(pairs(sizes(matrix_backend)), cases.dtypes)
    def _(pair, dtype):
        traces, expected = traces_and_distance(*pair.rows(pair.free()))
        assert abs(distance(*pair.covariances(pair.free(), dtype)) - expected) <= DISTANCE[dtype] * traces
        assert_slope(slope_of(distance, pair, dtype), distance_slope(pair), pair)


def test_a_root_squares_back_and_so_does_its_gradient(matrix_backend):
    @matrix_backend.for_all(pairs(sizes(matrix_backend)), cases.dtypes)
    def _(pair, dtype):
        a, probe = pair.covariances(pair.free(), dtype)[0], gaussian(0, pair.d, pair.d)
        root = matrix_backend.sqrtm(a).double()
        assert misfit(root @ root, a) <= 2e-3
        found = slope_of(
            lambda a, _: (matrix_backend.sqrtm(a).double().matrix_power(2) * probe).sum(), pair, dtype
        )
        assert_slope(found, slope_of(lambda a, _: (a * probe).sum(), pair, F64), pair)


@pytest.mark.each_build
def test_whitening_keeps_the_rank_in_any_units(matrix_backend):
    @matrix_backend.for_all(pairs(sizes(matrix_backend)), cases.dtypes)
    def _(pair, dtype):
        a = pair.covariances(pair.free(), dtype)[0]
        whitening, slope = gradients(matrix_backend.inv_sqrtm, a)
        assert torch.equal(whitening, whitening.mT)
        assert projector_rank(whitening, a) == pair.ranks()[0]
        assert slope.isfinite().all()


@pytest.mark.parametrize("flaw", ["repeated", "summed", "few rows"])
@pytest.mark.parametrize("d", [3, 12])
def test_the_gradient_of_whitening_in_mixed_units(matrix_backend, flaw, d):
    if d > 3:
        matrix_backend.skip_if_interpreted()
    pair, probe = Pair(0, d, flaw, 8), gaussian(0, d, d)

    def function(free):
        return (matrix_backend.inv_sqrtm(pair.covariances(free, F64)[0]) * probe).sum()

    free, along = pair.free(), pair.free(3)
    expected = (function(free + 1e-3 * along) - function(free - 1e-3 * along)) / 2e-3
    assert float((gradients(function, free)[1] * along).sum()) == pytest.approx(float(expected), rel=1e-2)
    if not matrix_backend.interpreted:
        assert float(torch.func.jvp(function, (free,), (along,))[1]) == pytest.approx(
            float(expected), rel=1e-2
        )


def test_a_map_reaches_b_on_each_variables_own_scale(backend):
    """Between sparse sides in mixed units, float32's rounding of A can make even the exact map miss."""

    @backend.for_all(pairs(sizes(backend)), cases.dtypes)
    def _(pair, dtype):
        dtype = F64 if pair.flaw == "sparse" and pair.decades else dtype
        (a, b), probe = pair.covariances(pair.free(), dtype), gaussian(0, pair.d, pair.d)

        def reached(a, b):
            t = backend.transport_map(a, b).double()
            return t @ a.double() @ t

        assert misfit(reached(a, a), a) <= 1e-2
        found = slope_of(lambda a, b: (reached(a, b) * probe).sum(), pair, dtype)
        assert found.isfinite().all()
        rank_a, rank_b, rank_m = pair.ranks()
        if rank_b <= (rank_a if can_look(backend) else rank_m):
            assert misfit(reached(a, b), b) <= 1e-2
        if rank_b == rank_m:  # otherwise neither the map nor its gradient is unique
            assert_slope(found, slope_of(lambda _, b: (b * probe).sum(), pair, F64), pair)


MIDPOINTS = {
    "geodesic": lambda a, b, **options: bures_ops.geodesic(a, b, 0.5, **options),
    "two members": lambda a, b, **options: bures_ops.barycenter(torch.stack([a, b]), **options),
    "each member twice": lambda a, b, **options: bures_ops.barycenter(torch.stack([a, b, b, a]), **options),
}


@pytest.mark.parametrize("name", MIDPOINTS)
def test_a_midpoints_trace_follows_from_the_distance(shipped, name):
    midpoint = functools.partial(shipped.call, MIDPOINTS[name])

    @shipped.for_all(pairs((2, 3, 5, 12)), cases.dtypes)
    def _(pair, dtype):
        (a, b), (traces, distance) = (
            pair.covariances(pair.free(), dtype),
            traces_and_distance(*pair.rows(pair.free())),
        )
        found = midpoint(a, b)
        assert abs(found.trace() - (traces / 2 - distance / 4)) <= DISTANCE[dtype] * traces
        cost = bures_ops.pairwise(found[None], torch.stack([a, b])).mean()
        assert abs(cost - distance / 4) <= DISTANCE[dtype] * traces
        expected = slope_of(lambda a, b: (a + b).trace() / 2, pair, F64) - distance_slope(pair) / 4
        assert_slope(slope_of(lambda a, b: midpoint(a, b).trace(), pair, dtype), expected, pair)


def test_a_barycentre_of_two_is_their_midpoint_and_has_its_gradient(shipped):
    @shipped.for_all(pairs((2, 3, 5, 12)), cases.dtypes)
    def _(pair, dtype):
        (a, b), probe, ranks = pair.covariances(pair.free(), dtype), gaussian(0, pair.d, pair.d), pair.ranks()
        expected, found = (
            slope_of(lambda a, b, f=MIDPOINTS[name]: (shipped.call(f, a, b) * probe).sum(), pair, dtype)
            for name in ("geodesic", "each member twice")
        )
        assert torch.equal(shipped.barycenter(torch.stack([a, b])), shipped.geodesic(a, b, 0.5))
        if ranks[2] == min(ranks[:2]):  # otherwise there are many midpoints
            assert (
                oracle.relative_error(
                    shipped.call(MIDPOINTS["each member twice"], a, b), shipped.geodesic(a, b, 0.5)
                )
                <= 2e-3
            )
            assert_slope(found, expected, pair)
        assert found.norm() <= 100 * expected.norm()


@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize("name", ["transport_map", "geodesic"])
def test_both_modes_agree_with_differences_where_m_loses_rank(shipped, name, flaw):
    pair, probe = Pair(1, 6, flaw, 0), gaussian(0, 6, 6)

    def function(free):
        return (
            getattr(shipped, name)(*pair.covariances(free, F64), *[0.3] * (name == "geodesic")) * probe
        ).sum()

    assert torch.autograd.gradcheck(
        function, pair.free().requires_grad_(), fast_mode=True, check_forward_ad=True
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["covariance_distance", "frechet_distance"])
def test_second_derivatives_where_m_loses_rank(name, seed):
    pair = Pair(seed, 4, "dead", 0)

    def function(free):
        sides = pair.rows(free) if name == "frechet_distance" else pair.covariances(free, F64)
        return getattr(bures_ops, name)(*sides)

    assert torch.autograd.gradgradcheck(function, pair.free().requires_grad_(), fast_mode=True)


@pytest.mark.each_build
@pytest.mark.parametrize("d", [2, 3, 8, 12, 70])
@pytest.mark.parametrize(
    ("dtype", "least", "in_root", "in_inverse"),
    [
        (F32, -2e-6, False, False),
        (F32, 0, False, False),
        (F32, 2e-6, True, False),
        (F32, 2e-5, True, True),
        (F64, -4e-15, False, False),
        (F64, 0, False, False),
        (F64, 3e-14, True, False),
        (F64, 1e-12, True, True),
    ],
)
def test_every_rank_rule_judges_a_borderline_matrix_alike(
    matrix_backend, d, dtype, least, in_root, in_inverse
):
    """Two variables have the correlation 1 - least, which both dtypes hold to a few hundredths."""
    if d > 3:
        matrix_backend.skip_if_interpreted()
    a, thin = torch.eye(d, dtype=dtype), torch.zeros(d, dtype=F64)
    a[0, -1] = a[-1, 0] = 1 - least
    thin[0], thin[-1] = 0.5**0.5, -(0.5**0.5)
    width = abs(least) ** 0.5 or torch.finfo(dtype).eps ** 0.5
    assert float(thin @ matrix_backend.sqrtm(a).double() @ thin / width) == pytest.approx(
        float(in_root), abs=0.1
    )
    assert float(thin @ matrix_backend.inv_sqrtm(a).double() @ thin * width) == pytest.approx(
        float(in_inverse), abs=0.1
    )
    moved = matrix_backend.covariance_distance(a, torch.eye(d, dtype=dtype)) - (1 + (2**0.5 - 1) ** 2)
    assert float(moved / (-2 * width)) == pytest.approx(float(in_root), abs=0.1)


@pytest.mark.parametrize("seed", [1, 8])
def test_a_geodesics_gradient_where_the_singular_values_are_sixteen_decades_apart(shipped, seed):
    pair = Pair(seed, 3, "sparse", 8)
    sizes = pair.covariances(pair.free(), F64).sum(0).diagonal().sqrt()
    probe = gaussian(3, 3, 3) / sizes / sizes[:, None]

    def by_closed_form(free):
        """The polar factor of a 2 x 2 matrix is that plus its cofactors, normalised."""
        x, y = pair.rows(free)
        m = x @ y.mT
        turn = m + m.det().sign() * m.flip(0, 1) * torch.tensor([[1, -1], [-1, 1]])
        middle = (x + turn / turn[0].norm() @ y) / 2
        return (middle.mT @ middle * probe).sum()

    def ours(free):
        return (shipped.geodesic(*pair.covariances(free, F64), 0.5) * probe).sum()

    found, expected = (gradients(f, pair.free())[1] for f in (ours, by_closed_form))
    assert oracle.relative_error(found, expected) <= 1e-6


@pytest.mark.parametrize("dtype", [F32, F64])
def test_whitening_in_mixed_units_ignores_a_dead_variable(shipped, dtype):
    x = gaussian(0, 20, 43) * torch.logspace(0, -8, 43, dtype=F64)[gaussian(1, 43).argsort()]
    x[:, [5, 17, 30]] = 0
    assert not gradients(shipped.inv_sqrtm, (x.mT @ x).to(dtype))[0][[5, 17, 30]].any()
