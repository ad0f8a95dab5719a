"""Particular singular and mixed inputs, made up and real, with their right results."""

import functools
import gzip

import numpy as np
import pytest
import torch

import bures_ops
from bench import oracle
from bures_ops import Moments
from bures_ops.selection.solvers import TRIANGLE_FROM

from ..subject import gradients
from . import exact
from .cases import F32, F64, UNBIASED, assert_value, gaussian
from .structured import misfit, projector_rank


def randn(seed, *shape):
    torch.manual_seed(seed)
    return torch.randn(*shape)


def covariances(rows):
    return torch.stack([side.mT.cov() for side in rows])


def twice(two):
    """Members with the same barycentre, which no closed form sees."""
    return torch.cat([two, two.flip(0)])


@pytest.fixture(scope="module")
def mixed(data_dir):
    with np.load(data_dir / "mixed_units.npz") as archive:
        return {name: torch.from_numpy(archive[name]) for name in archive}


@pytest.fixture(scope="module")
def digits(data_dir):
    """The rows of each class of MNIST's test set, pooled to 14 x 14."""

    def read(name, header):
        packed = (data_dir / "MNIST" / "raw" / f"t10k-{name}-ubyte.gz").read_bytes()
        return torch.tensor(np.frombuffer(gzip.decompress(packed), np.uint8, offset=header))

    rows = torch.nn.functional.avg_pool2d(read("images-idx3", 16).view(-1, 28, 28) / 255, 2).flatten(1)
    return [rows[read("labels-idx1", 8) == digit] for digit in range(10)]


@pytest.mark.parametrize("dtype", [F32, F64])
def test_each_side_has_another_dead_feature(backend, dtype):
    x, y = randn(0, 2, 100, 16).to(dtype)
    x[:, 0] = y[:, 1] = 0

    def largest(function):
        return float(gradients(lambda x: function(x.mT.cov(), y.mT.cov()).sum(), x)[1].abs().max())

    assert float(largest(lambda a, b: backend.geodesic(a, b, 0.5).trace())) == pytest.approx(0.0385, abs=1e-4)
    assert largest(lambda a, b: backend.geodesic(a, b, 0.5)) < 1
    assert largest(backend.transport_map) < 1


@pytest.mark.parametrize("d", [3, 4])
def test_an_exact_zero_among_the_singular_values(cpp, d):
    """In one of some hundred such pairs, rounding leaves M^T M exactly singular."""
    x, y = randn(0, 2, 4000, 4 * d, d) * (1 - torch.eye(d)[:2, None, None])
    assert_value(cpp.distance(x, y, normalize=False), x, y, normalize=False)


@pytest.mark.parametrize("classes", [(3, 7), (6, 0)])
def test_digits_have_different_dead_pixels(shipped, digits, classes):
    x, y = (digits[digit] for digit in classes)

    def slopes(function):
        return torch.cat(gradients(lambda x, y: function(x.mT.cov(), y.mT.cov()), x, y)[1:])

    expected = slopes(lambda a, b: (a + b).trace() / 2 - shipped.covariance_distance(a, b) / 4)
    found, is_live = slopes(lambda a, b: shipped.geodesic(a, b, 0.5).trace()), torch.cat([x, y]) > 0
    assert oracle.relative_error(found[is_live], expected[is_live]) <= 1e-2
    assert slopes(lambda a, b: shipped.geodesic(a, b, 0.5)).abs().max() < 100
    assert slopes(shipped.transport_map).isfinite().all()


@pytest.mark.parametrize("members", [lambda two: two, twice], ids=["two", "four"])
def test_a_barycentre_of_sparse_features(shipped, members):
    two = covariances((randn(1, 2, 32, 64) - 1.5).relu())
    assert float(shipped.barycenter(members(two)).trace()) == pytest.approx(0.9143, abs=1e-4)


def test_a_barycentre_of_three_digits(cpp, digits, recwarn):
    """At the optimum, the weighted sum of distances is the members' mean trace less the barycentre's."""
    stack = covariances(digits[:3])
    found, traces = cpp.barycenter(stack), stack.sum(0).trace() / 3
    cost = cpp.covariance_distance(found, stack).mean()
    assert abs(cost - (traces - found.trace())) <= 1e-4 * traces
    assert all(cost < cpp.covariance_distance(found.lerp(a, 0.02), stack).mean() for a in stack)
    assert not recwarn


@pytest.mark.parametrize("members", [lambda two: two, twice], ids=["two", "four"])
def test_a_barycentre_of_lines(backend, members):
    lines = randn(86, 2, 1, 3)
    found = gradients(lambda x: backend.barycenter(members(x.mT @ x)).sum(), lines)[1]
    assert found[0, 0].tolist() == pytest.approx([0.1642] * 3, abs=1e-3)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("seed", [0, 2])
def test_members_in_different_units(shipped, solvers_run, seed, dtype):
    x = (randn(seed, 2, 40, 8) * 1e8 ** (torch.rand(2, 1, 8) < 0.5)).to(dtype)
    two, along = x.mT @ x, (gaussian(0, 2, 40, 8) * x.std(1, keepdim=True)).mT @ x.double()
    expected, slope = exact.geometry("midpoint", *two, *(along + along.mT))
    scales = torch.outer(*[two.double().sum(0).diagonal().sqrt()] * 2)
    found, for_two = gradients(lambda two: shipped.barycenter(twice(two)), two, upstream=1 / scales)
    assert solvers_run == ["newton"]
    assert ((found - expected) / scales).abs().max() <= 1e-5
    assert float((for_two * (along + along.mT)).sum()) == pytest.approx(
        float((slope / scales).sum()), rel=1e-2
    )


def test_one_repeated_column_loses_nothing_else(matrix_backend):
    matrix_backend.skip_if_interpreted()
    z = randn(0, 4096, 64)
    z[:, 0] *= 1000
    a = torch.cat([z, z[:, -1:]], 1).mT.cov()
    assert projector_rank(matrix_backend.inv_sqrtm(a), a) == 64


def test_whitening_referenced_sensors(shipped, mixed):
    assert projector_rank(shipped.inv_sqrtm(mixed["sensors_singular"]), mixed["sensors_singular"]) == 362


@pytest.mark.parametrize("columns", [(3,), (9,), (3, 23), (3, 4), (0, 9)], ids=str)
def test_a_table_with_a_repeated_or_summed_column(shipped, mixed, columns):
    rows = torch.cat([mixed["breast_cancer"], mixed["breast_cancer"][:, columns].sum(1, keepdim=True)], 1)
    a, b = rows.mT.cov(), rows[::2].mT.cov()
    assert projector_rank(shipped.inv_sqrtm(a), a) == 30
    t = shipped.transport_map(a, b).double()
    assert misfit(t @ a.double() @ t, b) <= 1e-2


@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_rounding_of_one_hot_columns_is_not_whitened(matrix_backend, dtype):
    torch.manual_seed(2)
    a = torch.nn.functional.one_hot(torch.randint(10, (1000,))).to(dtype).mT.cov()
    assert float(torch.linalg.matrix_norm(matrix_backend.inv_sqrtm(a), 2)) == pytest.approx(3.41, abs=0.01)


@pytest.mark.parametrize("seed", [3, 9, 11, 21])
def test_nor_is_that_of_two_such_blocks_as_a_complex_matrix(shipped, seed):
    torch.manual_seed(seed)
    blocks = [torch.nn.functional.one_hot(torch.randint(10, (1000,))) for _ in range(2)]
    a = torch.cat(blocks, 1).float().mT.cov()
    assert torch.linalg.matrix_norm(shipped.inv_sqrtm(a.to(torch.complex64)), 2) < 10


@pytest.mark.parametrize("dtype", [F32, F64])
def test_each_side_repeats_another_column(shipped, dtype):
    """Three directions are left over on each side, and any pairing of them is optimal."""

    def map_of(free):
        a, b = (
            rows.mT @ rows
            for rows in (
                free[0][:, [0, 0, 1, 1, 2, 2, *range(6, 12)]],
                free[1][:, [*range(6), 6, 6, 7, 7, 8, 8]],
            )
        )
        return shipped.transport_map(a.to(dtype), b.to(dtype)).double(), a, b

    free = gaussian(0, 2, 50, 12)
    t, a, b = map_of(free)
    assert misfit(t @ a @ t, b) <= 1e-4
    assert float((a + b - 2 * t @ a).trace()) == pytest.approx(
        float(shipped.covariance_distance(a, b)), rel=1e-4
    )
    if dtype == F64:
        assert torch.autograd.gradcheck(
            lambda free: map_of(free)[0], free.requires_grad_(), fast_mode=True, check_forward_ad=True
        )


def test_a_map_from_referenced_sensors_to_themselves(shipped, mixed):
    a = mixed["sensors_singular"]
    t = shipped.transport_map(a, a).double()
    assert misfit(t @ a.double() @ t, a) <= 1e-2


def test_graded_sensors_are_factored_and_decomposed_once(cpp, mixed, monkeypatch, solvers_run):
    eigh, seen = torch.linalg.eigh, []
    monkeypatch.setattr(torch.linalg, "eigh", lambda a: seen.append(a) or eigh(a))
    gradients(cpp.sqrtm, mixed["sensors"])
    assert (solvers_run, len(seen)) == (["native", "eigenvectors", "native"], 1)


@pytest.mark.parametrize("d", [383, 384, TRIANGLE_FROM - 1, TRIANGLE_FROM])
def test_a_collapsed_batch_against_wide_statistics(shipped, d):
    x, y = gaussian(0, 500, d), (0.1 + gaussian(1, 1, d)).repeat(50, 1)
    found = gradients(functools.partial(shipped.frechet_distance, Moments().update(x)), y)[1]
    assert oracle.relative_error(found, (2 / 50) * (y - x.mean(0))) <= 1e-13


@pytest.mark.each_build
@pytest.mark.parametrize(("n", "m", "d"), [(40, 40, 3), (40, 30, 12), (6, 20, 12), (30, 30, TRIANGLE_FROM)])
def test_a_float64_mean_far_above_the_spread(backend, n, m, d):
    """Moving both sides back changes no digit."""
    if d > 3:
        backend.skip_if_interpreted()
    x = gaussian(0, n, d) + 1e6
    y = x + 1e-2 * gaussian(1, n, d) if n == m else gaussian(1, m, d) + 1e6
    expected = bures_ops.frechet_distance(x - 1e6, y - 1e6, squared=False)
    for sides in [(x, y), (Moments().update(x), y), (Moments().update(x), Moments().update(y))]:
        found = backend.frechet_distance(*sides, squared=False)
        assert abs(found - expected) <= 1e-11 * oracle.terms(x, y, **UNBIASED)[0].sqrt()


@pytest.mark.parametrize("d", [2, 3, 9])
def test_a_variance_below_the_faintest_counts_as_none(shipped, d):
    faint, dead = (torch.tensor([first] + [1] * (d - 1), dtype=F64).diag() for first in (1e-36, 0))
    b = 2 * torch.eye(d, dtype=F64)
    torch.testing.assert_close(shipped.transport_map(faint, b), 2**0.5 * dead)
    torch.testing.assert_close(*(gradients(shipped.covariance_distance, a, b) for a in (faint, dead)))


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("d", "rank"), [(2, 1), (3, 1), (8, 3), (12, 5)])
def test_the_gradient_between_perpendicular_ranges(shipped, dtype, d, rank):
    """The distance is Tr A + Tr B, also for any multiple of A. Whole numbers keep the ranges exact."""
    v = (3 * gaussian(0, 20, d, 1)).abs().ceil()
    axes = torch.eye(d) * v.square().sum(1, keepdim=True) - 2 * v @ v.mT
    a, b = ((rows.mT @ rows).to(dtype) for rows in (axes[:, :rank], axes[:, rank : 2 * rank]))
    for matrix, slope in zip((a, b), gradients(shipped.covariance_distance, a, b)[1:], strict=True):
        torch.testing.assert_close(
            (slope * matrix).sum((1, 2)), matrix.diagonal(0, 1, 2).sum(1), rtol=1e-3, atol=0
        )
