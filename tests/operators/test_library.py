"""The library's solvers: which problems they keep, and that they agree with the iteration on those."""

import functools

import pytest
import torch

import bures_ops
from bench import oracle
from bures_ops import FrechetLoss, Moments
from bures_ops.backends import lapack, library_2x2, library_plans, singular_values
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


def spectrum(seed, d, *exponents):
    """Rows with random axes, whose lengths are ten to these powers. The last ones are given."""
    lengths = torch.ones(d, dtype=F64)
    lengths[d - len(exponents) :] = 10 ** torch.tensor(exponents, dtype=F64)
    return torch.linalg.qr(gaussian(seed, d, d)).Q * lengths[:, None]


def assert_columns_near(found, expected, tolerance):
    assert ((found - expected).norm(dim=-2) <= tolerance * expected.norm(dim=-2)).all()


@pytest.mark.parametrize("d", [12, 40])
@pytest.mark.parametrize("name", ["covariance_distance", "distance", "transport_map"])
@pytest.mark.parametrize("order", ["falling", "shuffled"])
def test_a_span_below_the_rounding_of_an_svd_is_kept_only_if_it_is_right(
    monkeypatch, solvers_run, order, name, d
):
    units = torch.logspace(0, -6, d, dtype=F64)
    units = units if order == "falling" else units[gaussian(3, d).argsort()]
    inputs, options = [gaussian(seed, 3 * d, d) * units for seed in range(2)], {"normalize": False}
    if name != "distance":
        inputs, options = [x.mT @ x for x in inputs], {}
    found, names, expected = by_both(monkeypatch, solvers_run, getattr(bures_ops, name), *inputs, **options)
    if order == "falling" and name != "transport_map":
        assert names == ["library"]
    for ours, theirs in [*zip(found, expected, strict=True)][name != "transport_map" :]:
        assert_columns_near(ours, theirs, 1e-4)


@pytest.mark.parametrize("is_shared", [True, False])
def test_rows_that_only_rounding_keeps_apart(monkeypatch, solvers_run, is_shared):
    """The covariances have too few digits, and if the faint directions are shared so has M."""
    x = gaussian(0, 90, 20) @ spectrum(2, 20, -7, -7, -7)
    y = gaussian(1, 90, 20) @ (
        spectrum(2, 20, -7, -7, -7) if is_shared else spectrum(2, 20, -4, -4, -4).flip(1)
    )
    found, names, expected = by_both(monkeypatch, solvers_run, bures_ops.distance, x, y, normalize=False)
    assert names == ["library"]
    assert_near(found[:1], expected[:1], 1e-13)
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert_columns_near(ours, theirs, 1e-5)


def test_a_direction_that_is_strong_in_one_batch_is_not_left_out(monkeypatch, solvers_run):
    axes = spectrum(2, 20, 0)
    x, y = gaussian(0, 90, 20) @ spectrum(2, 20, -7.3, -7.3), gaussian(1, 90, 20) @ axes
    y = y - (y @ axes[-2:].mT * torch.tensor([1 - 1e-7, 1 - 2e-3], dtype=F64)) @ axes[-2:]
    found, names, expected = by_both(monkeypatch, solvers_run, bures_ops.distance, x, y, normalize=False)
    assert names[-1] != "library"
    assert_near(found, expected, 1e-6)


def test_a_few_faint_singular_values_take_only_a_small_svd(monkeypatch, solvers_run):
    svd, heights = lapack.svd, []
    monkeypatch.setattr(
        singular_values, "svd", lambda m, *a, **k: heights.append(m.shape[-2]) or svd(m, *a, **k)
    )
    x, y = gaussian(0, 30, 30).mT @ spectrum(2, 30, -4, -5, -6) @ gaussian(3, 30, 70), gaussian(1, 30, 70)
    found = gradients(bures_ops.distance, x, y, center=False, normalize=False, backend="torch")
    assert (solvers_run, len(heights)) == (["library"], 1)
    assert heights[0] <= 5

    def exact(x, y):
        return torch.sub(*oracle.terms(x, y, center=False, normalize=False))

    assert_near(found, gradients(exact, x, y), 1e-6)


@pytest.mark.parametrize("name", ["sqrtm", "inv_sqrtm", "covariance_distance"])
def test_closed_forms_stay_in_float32_only_where_that_is_enough(monkeypatch, solvers_run, name):
    """The stack runs through conditions, scales and distances, in several blocks."""
    monkeypatch.setattr(library_2x2, "BLOCK_BYTES", 2**14)
    draws, axes = gaussian(0, 3, 3000, 1, 1).sigmoid(), torch.linalg.qr(gaussian(1, 3000, 2, 2)).Q
    a = axes * torch.cat([draws[0] ** 0, 1e-5 ** draws[0]], -1) @ axes.mT
    b = a.lerp(covariance(2, 3000, 2), 0.2 * draws[1]) * 1.02
    inputs = [(t * 1e24 ** (draws[2] - 0.5)).float() for t in ((a,) if "sqrtm" in name else (a, b))]
    function, upstream = getattr(bures_ops, name), gaussian(4, 3000, *[2, 2] * ("sqrtm" in name))
    found = gradients(function, *inputs, upstream=upstream.float(), backend="torch")
    assert solvers_run == ["library"]
    expected = gradients(function, *(t.double() for t in inputs), upstream=upstream, backend="torch")
    for ours, theirs in zip(found, expected, strict=True):
        errors, sizes = (t.view(3000, -1).norm(dim=1) for t in (ours - theirs, theirs))
        assert (errors <= 2e-4 * sizes).all()
    if len(inputs) == 2:
        traces = (inputs[0] + inputs[1]).diagonal(0, -2, -1).sum(-1)
        assert ((found[0].sqrt() - expected[0].sqrt()).abs() <= 5e-6 * traces.sqrt()).all()


@pytest.mark.parametrize("flaw", [None, "row", "column"])
def test_one_large_matrix_is_factored_without_its_dead_features(flaw):
    a, b = with_dead_features(covariance(0, 130, rank=40)), covariance(1, 130, rank=60)
    if flaw:
        (a if flaw == "row" else a.mT)[0, 1] = torch.nan
    alone, stacked = (
        gradients(bures_ops.covariance_distance, *pair, backend="torch")
        for pair in ((a, b), (a[None], b[None]))
    )
    assert alone[0].isnan() == bool(flaw)
    torch.testing.assert_close(alone, type(alone)(t[0] for t in stacked), equal_nan=True)


@pytest.mark.parametrize(
    ("place", "error"), [((9, 95), 0), ((95, 9), 1e-3), ((98, 99), 1e3), ((70, 70), torch.inf)]
)
def test_strips_see_every_entry(monkeypatch, place, error):
    a = covariance(0, 100).triu()
    a += a.triu(1).mT
    a[place] += error
    expected = library_plans.admitted(a, 1e-4)
    monkeypatch.setattr(library_plans, "STRIPS_FROM", 1), monkeypatch.setattr(library_plans, "STRIP", 32)
    found = library_plans.admitted(a, 1e-4)
    assert found.is_sound == expected.is_sound == (error < 1)
    torch.testing.assert_close(found.matrix, expected.matrix, rtol=0, atol=0, equal_nan=True)


def test_a_tiny_matrix_whose_factor_overflows_is_refused():
    a = torch.tensor([[1e-300, 0, 1e200], [0, 1, 0], [1e200, 0, 1]], dtype=F64)
    with pytest.warns(RuntimeWarning, match="not positive semi-definite"):
        assert bures_ops.covariance_distance(a, covariance(0, 3), backend="torch").isnan()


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


@pytest.mark.parametrize("d", [2, 5, 100])
@pytest.mark.parametrize("rows", [3, 200])
def test_inputs_can_still_be_resized(d, rows):
    x = gaussian(0, rows, d)
    a, b = x.mT @ x, torch.eye(d, dtype=F64)
    for function, inputs in (
        (bures_ops.sqrtm, [a]),
        (bures_ops.covariance_distance, [a, b]),
        (bures_ops.transport_map, [a, b]),
        (bures_ops.frechet_distance, [x, 2 * x]),
    ):
        inputs = [t.clone().requires_grad_() for t in inputs]
        function(*inputs, backend="torch").sum().backward()
        assert all(t.untyped_storage().resizable() for t in inputs), function
