"""Singular input that the C++ kernels take at its own rank, with no general solver after them."""

import numpy as np
import pytest
import torch

import bures_ops
from bench import oracle
from bures_ops.linalg.covariance import Covariances

from ..subject import gradients
from . import cases
from .cases import F32, F64, UNBIASED, Matrix, gaussian, oracle_distance
from .structured import misfit, projector_rank

POWERS = {"sqrtm": 0.5, "inv_sqrtm": -0.5}
VALUE = {F32: 1e-5, F64: 1e-9}
# From this size on the reduction ends in a band.
BANDED = 1400


def sparse_rows(seed, n, d):
    """Of a ReLU layer in which some units never fire, and some only just."""
    rows = (gaussian(seed, n, d) - torch.linspace(0, 3, d, dtype=F64)).relu()
    return rows * torch.logspace(0, -2, d, dtype=F64)[gaussian(seed + 1, d).argsort()]


def gram(rows):
    return rows.mT @ rows


def exact_distance(x, y):
    traces = x.square().sum((-2, -1)) + y.square().sum((-2, -1))
    return traces - 2 * torch.linalg.svdvals(x @ y.mT).sum(-1)


@pytest.mark.parametrize("name", POWERS)
@pytest.mark.parametrize(
    ("d", "rank", "dtype", "count"),
    [
        (17, 16, F64, 1),
        (67, 55, F32, 1),
        (200, 189, F64, 3),
        (530, 300, F32, 2),
        (BANDED + 3, 1300, F64, 3),
    ],
)
def test_roots_of_nearly_full_rank(cpp, threads, solvers_run, name, d, rank, dtype, count):
    recipe, upstream = Matrix(0, d, rank, 100, "geometric", 3), gaussian(1, d, d)
    a, expected = recipe.exact().to(dtype), cases.eigenbasis_gradient(recipe, upstream, POWERS[name])
    threads(count)
    value, slope = gradients(getattr(cpp, name), a, upstream=upstream)
    threads(1)
    assert solvers_run == ["native"] * 2
    assert oracle.relative_error(value, recipe.exact(POWERS[name])) <= VALUE[dtype]
    assert oracle.relative_error(slope, expected) <= cases.GRADIENT_BOUND[dtype]


@pytest.mark.parametrize("rtol", [1e-2, 1e-5])
def test_a_cut_where_the_spectrum_has_no_gap(cpp, solvers_run, rtol):
    recipe = Matrix(0, 90, 90, 1e8, "geometric", 1)
    whitening = cpp.inv_sqrtm(recipe.exact(), rtol=rtol)
    rank = int((torch.linalg.eigvalsh(recipe.exact()) > rtol).sum())
    assert solvers_run == ["native"]
    assert oracle.relative_error(whitening, oracle.root(recipe.exact(), -0.5, rank)) <= 1e-9


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("n", "d", "count"), [(15, 40, 1), (70, 90, 1), (170, 210, 2)])
def test_roots_of_sparse_features(cpp, threads, solvers_run, dtype, n, d, count):
    threads(count)
    rows = sparse_rows(0, n, d)
    a = gram(rows).to(dtype)
    root, whitening = cpp.sqrtm(a).double(), cpp.inv_sqrtm(a)
    assert solvers_run == ["native"] * 2
    assert not a.diagonal().all()
    assert misfit(root @ root, a) <= 1e-4
    assert not root[a.diagonal() == 0].any()
    assert projector_rank(whitening, a) == torch.linalg.matrix_rank(rows)


@pytest.mark.parametrize("n", [15, 45])
def test_the_gradient_of_a_sparse_root(cpp, solvers_run, n):
    rows, probe = sparse_rows(0, n, 50), gaussian(1, 50, 50)
    found = gradients(lambda x: (cpp.sqrtm(gram(x).float()).double().matrix_power(2) * probe).sum(), rows)[1]
    is_live = rows.any(0)
    assert solvers_run == ["native"] * 2
    assert oracle.relative_error(found[:, is_live], (rows @ (probe + probe.mT))[:, is_live]) <= 1e-3


@pytest.mark.parametrize(("d", "rank", "count"), [(20, 9, 1), (70, 10, 1), (180, 150, 2), (BANDED, 700, 2)])
def test_a_matrix_that_rounding_made_indefinite(cpp, threads, solvers_run, d, rank, count):
    a, b = Matrix(0, d, rank, 100, "geometric", 1).exact().bfloat16().float(), torch.eye(d)
    threads(count)
    root, whitening, distance = cpp.sqrtm(a), cpp.inv_sqrtm(a), cpp.covariance_distance(a, b)
    threads(1)
    values, expected = torch.linalg.eigvalsh(a.double()), oracle.root(a)
    kept = int((values > 4e-6 * values[-1]).sum())
    assert solvers_run == ["native"] * 3
    assert values[0] < -1e-4
    assert oracle.relative_error(root, expected) <= 2e-4
    assert oracle.relative_error(whitening, oracle.root(a, -0.5, kept)) <= 1e-4
    assert abs(distance - (expected - b).square().sum()) <= 1e-5 * d


def test_real_sensors(cpp, solvers_run, data_dir):
    with np.load(data_dir / "mixed_units.npz") as archive:
        a = torch.from_numpy(archive["sensors_singular"]).float()
    root = cpp.sqrtm(a).double()
    assert projector_rank(cpp.inv_sqrtm(a), a) == 362
    assert misfit(root @ root, a) <= 1e-4
    assert solvers_run == ["native"] * 2


@pytest.mark.parametrize(("n", "d", "count"), [(20, 40, 1), (150, 190, 2), (150, 190, 3)])
def test_the_distance_between_sparse_features(cpp, threads, solvers_run, n, d, count):
    threads(count)
    x, y = sparse_rows(0, n, d), sparse_rows(2, n + 9, d).flip(1)
    found = cpp.covariance_distance(gram(x), gram(y))
    assert solvers_run == ["native"]
    assert abs(found - exact_distance(x, y)) <= 1e-10 * (gram(x) + gram(y)).trace()


def flat_rows(seed, count, rank, d):
    """No variable is much smaller than the others."""
    rows = gaussian(seed, count, rank, d)
    return rows + 0.3 * rows.sign()


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    ("d", "ranks"),
    [(2, (1, 1)), (2, (2, 1)), (3, (2, 2)), (3, (1, 2)), (3, (3, 2)), (3, (2, 3)), (7, (5, 3))],
)
def test_flat_stacks_stay_in_the_lanes(cpp, solvers_run, dtype, d, ranks):
    x, y = (flat_rows(side, 9, rank, d) for side, rank in enumerate(ranks))
    found = gradients(lambda x, y: cpp.covariance_distance(gram(x).to(dtype), gram(y).to(dtype)), x, y)
    assert solvers_run == ["lanes"] * 2
    for own, expected in zip(found, gradients(exact_distance, x, y), strict=True):
        assert oracle.relative_error(own, expected) <= 10 * VALUE[dtype]
    a, b = gram(x).to(dtype), gram(y).to(dtype)
    general = gradients(bures_ops.covariance_distance, a, b, backend="torch")
    for own, expected in zip(gradients(cpp.covariance_distance, a, b), general, strict=True):
        assert oracle.relative_error(own, expected.double()) <= 10 * VALUE[dtype]


def test_perpendicular_flats(cpp, solvers_run):
    a, b = torch.tensor([[4.0, 1, 0], [9, 0, 16]]).diag_embed()
    value, slope, _ = gradients(cpp.covariance_distance, a, b)
    assert solvers_run == ["lanes"] * 2
    assert value == 18
    torch.testing.assert_close(slope, torch.tensor([-0.5, 1, 0]).diag())


def test_a_hard_member_sends_on_only_its_own_pairs(cpp, monkeypatch):
    stack, met, meet = gram(gaussian(0, 30, 5, 3)), [], Covariances.meet
    stack[7] = gram(gaussian(1, 2, 3) * torch.tensor([1, 1e-4, 1]))
    upstream = gaussian(2, 30, 30)
    expected = gradients(bures_ops.pairwise, stack, upstream=upstream, backend="torch")
    monkeypatch.setattr(Covariances, "meet", lambda *given: met.append(given[2].size.numel()) or meet(*given))
    torch.testing.assert_close(gradients(cpp.pairwise, stack, upstream=upstream), expected)
    assert 0 < max(met) < 2 * len(stack)


@pytest.mark.parametrize("noise", [0, 1e-13, 1e-10, 1e-7])
@pytest.mark.parametrize(("n", "d", "rank", "count"), [(40, 12, 11, 1), (90, 33, 9, 1), (400, 150, 110, 3)])
def test_float64_rows_with_dependent_columns(cpp, threads, solvers_run, noise, n, d, rank, count):
    def rows(free):
        return free @ gaussian(1, rank, d) + noise * gaussian(2, n, d)

    threads(count)
    free, y = gaussian(0, n, rank), gaussian(3, n, d)
    value, slope = gradients(lambda free: cpp.distance(rows(free), y, **UNBIASED), free)
    expected = gradients(lambda free: oracle_distance(rows(free), y, **UNBIASED), free)
    assert solvers_run == ["native"] * 2
    assert abs(value - expected[0]) <= 1e-10 * oracle.terms(rows(free), y, **UNBIASED)[0]
    assert oracle.relative_error(slope, expected[1]) <= 1e-4


def test_float64_rows_whose_spectrum_falls_to_the_rounding(cpp, solvers_run):
    x, y = gaussian(0, 200, 60) @ Matrix(1, 60, 60, 1e18, "geometric", 1).exact(), gaussian(2, 150, 60) / 9
    found = cpp.frechet_distance(x, y) - (x.mean(0) - y.mean(0)).square().sum()
    traces, nuclear = oracle.terms(x, y, **UNBIASED)
    assert solvers_run == ["native"]
    assert abs(found - (traces - nuclear)) <= 1e-11 * traces


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    ("d", "ranks"), [(3, (2, 2)), (3, (2, 3)), (6, (4, 2)), (30, (20, 20)), (70, (9, 50))]
)
def test_maps_between_singular_matrices(cpp, solvers_run, dtype, d, ranks):
    a, b = (gram(flat_rows(side, 2, rank, d)).to(dtype) for side, rank in enumerate(ranks))
    found = cpp.transport_map(a, b)
    assert "polar factor" not in solvers_run
    expected = bures_ops.transport_map(a, b, backend="torch")
    assert oracle.relative_error(found, expected.double()) <= 10 * VALUE[dtype]


@pytest.mark.parametrize("d", [3, 12])
def test_a_map_whose_m_loses_rank_is_handed_on(cpp, solvers_run, d):
    axes = torch.linalg.qr(gaussian(0, d, d)).Q
    a, b = (gram(axes[torch.arange(d) != dead]).float() for dead in (0, 1))
    t = cpp.transport_map(a, b)
    assert solvers_run[-1] == "polar factor"
    assert misfit(t @ a @ t, b) <= 1e-4
