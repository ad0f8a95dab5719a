"""The library's solvers: which problems they keep, and that they agree with the iteration on those."""

import functools

import pytest
import torch

import bures_ops
from bures_ops import FrechetLoss, Moments
from bures_ops.backends import lapack
from bures_ops.backends.reference import Backend
from bures_ops.linalg.symmetric import eigenpairs
from bures_ops.selection import rehearsal, solvers
from bures_ops.selection.table import load

from ..subject import forget_decisions, gradients, without_the_library
from .cases import F32, F64, gaussian


def covariance(seed, *shape, rank=None, dtype=F64):
    *leading, d = shape
    rows = gaussian(seed, *leading, rank or 3 * d, d)
    return (rows.mT @ rows).to(dtype)


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def by_both(monkeypatch, solvers_run, function, *inputs, **options):
    """The result and gradients, the solvers that gave them, and the same by the iteration."""
    shape = function(*inputs, backend="torch", **options).shape
    run = functools.partial(gradients, function, *inputs, upstream=gaussian(9, *shape or [1]).view(shape))
    solvers_run.clear()
    found, names = run(backend="torch", **options), list(solvers_run)
    without_the_library(monkeypatch)
    return found, names, run(backend="torch", **options)


@pytest.mark.parametrize("shape", [(5, 2), (lapack.ROTATED_FROM, 3), (3, 7), (40,)], ids=str)
@pytest.mark.parametrize("name", ["sqrtm", "inv_sqrtm", "covariance_distance", "transport_map", "geodesic"])
def test_definite_matrices_need_nothing_else(monkeypatch, solvers_run, name, shape):
    monkeypatch.setattr(lapack, "PANELS_FROM", 32)
    inputs = [covariance(seed, *shape) for seed in range(1 if "sqrtm" in name else 2)]
    options = {"t": 0.3} if name == "geodesic" else {}
    found, names, expected = by_both(monkeypatch, solvers_run, getattr(bures_ops, name), *inputs, **options)
    assert names == ["library"]
    assert_near(found, expected, 1e-9)


def with_dead_features(a):
    return a * (live := torch.arange(len(a)) % 5 > 0) * live[:, None]


@pytest.mark.parametrize("function", [bures_ops.sqrtm, bures_ops.inv_sqrtm])
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("rank", [None, 12])
def test_dead_and_dependent_features_need_no_factor(monkeypatch, solvers_run, function, dtype, rank):
    a = with_dead_features(covariance(0, 30, rank=rank, dtype=dtype))
    found, names, expected = by_both(monkeypatch, solvers_run, function, a)
    assert names == ["library"]
    assert not found[0][::5].any()
    assert_near(found, expected, 1e-4 if dtype == F32 else 1e-9)


def test_a_matrix_that_rounding_made_indefinite_needs_no_factor(monkeypatch, solvers_run):
    a = covariance(0, 30, rank=20).bfloat16().float()
    found, names, expected = by_both(monkeypatch, solvers_run, bures_ops.sqrtm, a)
    assert names == ["library"]
    assert_near(found, expected, 1e-3)


@pytest.mark.parametrize("d", [2, 3, 6])
@pytest.mark.parametrize("name", ["sqrtm", "inv_sqrtm", "covariance_distance"])
def test_hard_members_are_handed_on_and_spoil_no_other(monkeypatch, solvers_run, name, d):
    monkeypatch.setattr(lapack, "ROTATED_FROM", 1)
    a, b, units = covariance(0, 6, d), covariance(1, 6, d), torch.logspace(0, -8, d, dtype=F64)
    a[0], a[1], a[2, 0, 0], a[3] = covariance(2, d, rank=1), a[1] * units * units[:, None], torch.nan, b[3]
    inputs = (a,) if "sqrtm" in name else (a, b)
    found, names, expected = by_both(monkeypatch, solvers_run, getattr(bures_ops, name), *inputs)
    assert names[0] == "library" != names[-1]
    assert found[0][2].isnan().all()
    for member in (0, 1, 4, 5):
        assert_near(*([t[member] for t in each] for each in (found, expected)), 1e-6)


def test_rotations_find_what_lapack_finds():
    a = (
        covariance(0, lapack.ROTATED_FROM, 3)
        * torch.logspace(-50, 50, lapack.ROTATED_FROM, dtype=F64)[:, None, None]
    )
    a[0], a[1], a[2], a[3] = 0, torch.eye(3), 1, covariance(1, 3, rank=2)
    (values, vectors), expected = lapack.eigenpairs(a), torch.linalg.eigvalsh(a)
    assert ((values - expected).abs() <= 4e-15 * expected[:, -1:]).all()
    assert ((vectors.mT * values[:, None] @ vectors - a).abs() <= 4e-15 * expected[:, -1:, None]).all()
    assert torch.equal(lapack.eigenpairs(a, with_vectors=False)[0], values)


def test_the_frechet_loss_seeks_faint_directions_again(solvers_run):
    mixing = torch.linalg.qr(gaussian(2, 40, 40)).Q * torch.logspace(0, -4.5, 40, dtype=F64)[:, None]
    target, batch = Moments().update(gaussian(0, 200, 40) @ mixing), gaussian(1, 200, 40) @ mixing
    found = gradients(FrechetLoss(target, backend="torch"), batch)
    assert solvers_run == ["eigenvectors"]
    assert_near(found, gradients(lambda y: bures_ops.frechet_distance(target, y), batch), 1e-6)


def test_the_frechet_loss_steers_alike_when_it_cannot_look(monkeypatch):
    """The stream leaps, pauses and meets a NaN."""

    def run():
        loss = FrechetLoss(Moments().update(gaussian(0, 99, 4)), decay=0.9, backend="torch")
        return [(gradients(loss, batch), loss.state_dict()) for batch in batches]

    batches = gaussian(1, 8, 30, 4) * torch.tensor([1, 1, torch.nan, 1, 9, 1, 1, 1])[:, None, None]
    expected = run()
    assert expected[3][1]["weight"] > 0 > expected[5][1]["weight"]
    monkeypatch.setattr(load("torch"), "can_look", lambda _: False)
    torch.testing.assert_close(run(), expected, equal_nan=True)


def test_the_frechet_loss_may_be_scaled_in_place():
    def quartered(y):
        return FrechetLoss(target)(y).div_(4)

    target, batch = Moments().update(gaussian(0, 99, 4)), gaussian(1, 30, 4)
    assert_near(gradients(quartered, batch), [t / 4 for t in gradients(FrechetLoss(target), batch)], 1e-14)


def test_kernels_without_threads_hand_large_matrices_to_the_library(cpp, monkeypatch, solvers_run):
    monkeypatch.setattr(solvers, "UNTHREADED_UP_TO", 20)
    found = []
    for is_threaded, d, solver in ((True, 21, "native"), (False, 21, "library"), (False, 20, "native")):
        monkeypatch.setattr(load("cpp").native, "is_threaded", functools.partial(bool, is_threaded))
        forget_decisions(), solvers_run.clear()
        found.append(gradients(cpp.covariance_distance, covariance(0, d), covariance(1, d)))
        assert set(solvers_run) == {solver}
    assert_near(found[1], found[0], 1e-9)


def test_a_warm_up_also_runs_once_as_if_captured(monkeypatch):
    def kernel(inputs):
        looks.append(Backend().can_look(inputs[0]))
        return inputs

    looks, run = [], rehearsal.rehearsed(kernel, torch.device("cpu"))
    for is_warming_up in (False, True, True):
        monkeypatch.setattr(rehearsal, "is_warming_up", lambda _, answer=is_warming_up: answer)
        run([torch.ones(1)])
    assert looks == [True, False, True, True]


def test_no_eigensolver_gets_more_matrices_than_a_card_takes(monkeypatch):
    """A CPU's stacks are not cut, so tensors without data stand in for a card's."""
    eigh, counts = torch.linalg.eigh, []
    monkeypatch.setattr(torch.linalg, "eigh", lambda a: counts.append(len(a)) or eigh(a))
    values, vectors = eigenpairs(torch.empty(4, 5000, 10, 10, dtype=F64, device="meta"))
    assert counts == [16384, 20_000 - 16384]
    assert (values.shape, vectors.shape) == ((4, 5000, 10), (4, 5000, 10, 10))
