"""The C++ kernels at sizes where they reduce a matrix to a band, or try float32 first."""

import pytest
import torch

from bench import bounds, oracle
from bures_ops import FrechetLoss, Moments, frechet_distance, tolerances

from ..subject import gradients
from . import cases
from .cases import F32, F64, gaussian
from .test_frechet_loss import weighted_distance
from .test_units import Units, assert_both_gradients

# Past kBandedFrom of csrc/cpu/reduced.h, and no multiple of any block.
D = 835
ROOT_D = 1403  # the same for kRootBandedFrom


def _exact_spread(x, y):
    """The distance between the scatters of two batches, and its traces."""
    traces, (rx, ry) = x.square().sum() + y.square().sum(), (torch.linalg.qr(rows).R for rows in (x, y))
    return traces - 2 * torch.linalg.svdvals(rx @ ry.mT).sum(), traces


@pytest.mark.parametrize(
    ("d", "dtype", "spectrum", "count"),
    [(ROOT_D, F32, "geometric", 2), (643, F64, "one large", 1), (ROOT_D, F64, "one small", 3)],
)
def test_roots_and_their_gradients(cpp, threads, solvers_run, d, dtype, spectrum, count):
    a = cases.Matrix(0, d, d, 1e3, spectrum, 1).exact().to(dtype)
    upstream, bound = gaussian(0, d, d).tril(), 1e-4 if dtype == F32 else 1e-9
    upstream = upstream + upstream.mT
    threads(count)
    root, z = (t.double() for t in gradients(cpp.sqrtm, a, upstream=upstream))
    whitening = cpp.inv_sqrtm(a).double()
    threads(1)
    assert set(solvers_run) == {"native"}
    for found, power in ((root, 0.5), (whitening, -0.5)):
        allowed = bounds.root(dtype, 1e3, d, inverse=power < 0, singular=False)
        assert oracle.relative_error(found, oracle.root(a, power)) <= allowed
    assert oracle.relative_error(root @ z + z @ root, upstream) <= bound


@pytest.mark.parametrize(
    ("dtype", "spectrum", "count"), [(F64, "geometric", 2), (F32, "one large", 3), (F64, "one small", 1)]
)
def test_a_distance_and_both_its_maps(cpp, threads, solvers_run, dtype, spectrum, count):
    a, b = (cases.Matrix(seed, D + 4, D + 4, 1e3, spectrum, 1 + seed).exact().to(dtype) for seed in (0, 1))
    threads(count)
    value, *slopes = gradients(cpp.covariance_distance, a, b)
    alone = cpp.covariance_distance(a, b)
    threads(1)
    assert set(solvers_run) == {"native"}
    expected, bound = oracle.covariance_distance(a, b), cases.VALUE_BOUND[dtype] * (a + b).trace()
    assert max(abs(value - expected), abs(alone - expected)) <= bound
    for source, target, slope in zip((a, b), (b, a), slopes, strict=True):
        transport = torch.eye(D + 4) - slope.double()
        moved = transport @ source.double() @ transport
        assert oracle.relative_error(moved, target.double()) <= cases.GRADIENT_BOUND[dtype]


def test_a_matrix_that_is_a_band_already(cpp):
    a = torch.linspace(1, 4, D, dtype=F64).diag() + torch.full((D - 1,), 0.25, dtype=F64).diag(1)
    a, identity = a + a.triu(1).mT, torch.eye(D, dtype=F64)
    slope = gradients(cpp.covariance_distance, a, identity)[2]
    assert oracle.relative_error(identity - slope, oracle.root(a)) <= 1e-12


@pytest.mark.parametrize(("dtype", "d", "count"), [(F32, 300, 1), (F32, D, 2), (F64, D, 3)])
def test_a_frechet_loss_whose_batch_has_few_rows(cpp, threads, solvers_run, dtype, d, count):
    units = torch.linspace(1, 3, d, dtype=dtype)
    real, first, batch = (gaussian(n, n, d, dtype=dtype) * units for n in (2 * d, 2 * d + 1, 11))
    loss = FrechetLoss(Moments().update(real), decay=0.9, backend=cpp.name)
    threads(count)
    loss(first)
    found = gradients(loss, batch)
    threads(1)
    assert set(solvers_run) == {"inverse root"}
    expected = gradients(lambda y: weighted_distance(real, 0.9, first, y), batch)
    tolerance = 1e-5 if dtype == F32 else 1e-8
    torch.testing.assert_close(found, (expected[0].to(dtype), expected[1]), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("d", "dtype", "hardness", "decades"),
    [(261, F32, 1, 8), (261, F64, 0.5, 1), (D, F64, 1, 0), (D, F32, 0.7, 3)],
)
def test_every_variable_counts_whatever_its_unit(cpp, d, dtype, hardness, decades):
    x, y = (Units(seed, hardness, decades, "geometric", 0).rows(d + 40, d, dtype) for seed in (0, 5))
    assert_both_gradients(cpp, x, y)


def test_a_value_whose_product_spans_twenty_decades(cpp, solvers_run):
    """Both sides are small in the same directions, as the features of one network are."""
    mixing = cases.Matrix(0, D, D, 1e10, "geometric", 1).exact(0.5)
    x, y = (gaussian(seed, 2 * D, D) @ mixing for seed in (1, 2))
    expected, traces = _exact_spread(x, y)
    assert abs(cpp.covariance_distance(x.mT @ x, y.mT @ y) - expected) <= 1e-10 * traces
    assert solvers_run == ["native"]


def _rows(kind, seed, n=1000, d=391):
    """Past kNarrowFrom of csrc/cpu/factors.h."""
    x = gaussian(seed, n, d) @ cases.Matrix(seed, d, d, 10, "geometric", 1).exact(0.5)
    if kind == "steep":
        x = gaussian(seed, n, d) @ cases.Matrix(seed, d, d, 1e6, "geometric", 1).exact(0.5)
    elif kind == "one strong direction":
        x = x + 3 * gaussian(seed + 2, n, 1)
    elif kind == "nearly equal":
        x = _rows("flat", 0) + 1e-3 * x
    elif kind == "binary":
        x = (x > 0.5).double()
    elif kind == "shares of one" and seed:
        x = x.softmax(1) * d
    elif kind == "repeated and dead" and seed:
        x[:, 0], x[:, 1] = x[:, 2], 0
    elif kind == "mixed units":
        x = x * torch.logspace(-8, 0, d)
    return x * {"huge": 1e13, "tiny": 1e-13}.get(kind, 1)


@pytest.mark.parametrize(
    "kind",
    [
        *("flat", "steep", "one strong direction", "nearly equal", "binary", "shares of one"),
        *("repeated and dead", "mixed units", "huge", "tiny"),
    ],
)
def test_a_float32_value_keeps_its_digits_in_whichever_precision_it_is_sought(cpp, threads, kind):
    x, y = (_rows(kind, seed).float() for seed in (0, 1))
    a, b = (rows.double().mT.cov() for rows in (x, y))
    threads(2)
    from_rows = frechet_distance(x, y, backend=cpp.name)
    from_matrices = cpp.covariance_distance(a.float(), b.float())
    threads(1)
    spread, traces = _exact_spread(*((rows.double() - rows.double().mean(0)) / 999**0.5 for rows in (x, y)))
    allowed = traces * min(1e-6, 1e-5 * (spread / traces) ** 0.5)
    assert abs(from_rows - spread - (x.double().mean(0) - y.double().mean(0)).square().sum()) <= allowed
    if kind not in ("shares of one", "repeated and dead"):  # rounding gives those an eigenvalue
        assert abs(from_matrices - oracle.covariance_distance(a.float(), b.float())) <= allowed


@pytest.mark.parametrize("unit", [1e-7, 1e-4, 1e4, 1e7])
def test_a_float32_frechet_loss_steers_alike_in_any_unit(cpp, unit):
    real, first, batch = (gaussian(n, n, 130, dtype=F32) * unit for n in (300, 301, 11))
    loss = FrechetLoss(Moments().update(real), decay=0.999, backend=cpp.name)
    loss(first)
    expected = gradients(lambda y: weighted_distance(real, 0.999, first, y), batch)[1]
    assert oracle.relative_error(gradients(loss, batch)[1], expected.double()) <= 2e-6


@pytest.mark.parametrize(("dtype", "d", "count"), [(F64, 270, 3), (F32, 399, 1), (F64, D + 6, 2)])
@pytest.mark.parametrize(
    "dead", [([], []), ([1, 7], [1, 7]), ([], [0, 8]), ([2, 3], [3]), ([4], [5])], ids=str
)
def test_a_value_with_one_strong_direction_and_dead_variables(
    cpp, threads, solvers_run, dtype, d, count, dead
):
    mixing = gaussian(2, d, d) / torch.arange(1, d + 1)[:, None] ** (0.8 if dtype == F64 else 0.2)
    x, y = ((gaussian(seed, 3 * d, d) @ mixing).relu().to(dtype).double() for seed in (0, 1))
    for rows, columns in zip((x, y), dead, strict=True):
        rows.sub_(rows.mean(0))[:, columns] = 0
    expected, traces = _exact_spread(x, y)
    threads(count)
    found = cpp.covariance_distance((x.mT @ x).to(dtype), (y.mT @ y).to(dtype))
    from_rows = frechet_distance(x.to(dtype), y.to(dtype), backend=cpp.name) * (3 * d - 1)
    threads(1)
    assert set(solvers_run) == {"native"}
    allowed = 2 * tolerances.ROOT_ERROR[dtype] * (expected * traces).sqrt()
    assert max(abs(found - expected), abs(from_rows - expected)) <= allowed


@pytest.mark.parametrize("d", [40, 300])
@pytest.mark.parametrize("faint", [1e-2, 1e-3, 1e-4])
def test_a_value_whose_roundings_share_a_sign(cpp, d, faint):
    """Equal correlations give every faint eigenvalue the same error."""
    identity, common = torch.eye(d, dtype=F64), torch.full((d, d), 1 / d, dtype=F64)
    a, b = faint**2 * identity + common, 4 * faint**2 * identity + 2 * common
    expected = (d - 1) * faint**2 + ((1 + faint**2) ** 0.5 - (2 + 4 * faint**2) ** 0.5) ** 2
    assert abs(cpp.covariance_distance(a, b) - expected) <= tolerances.VALUE_ERROR[F64] * (a + b).trace()


@pytest.mark.parametrize("decades", [2, 4, 7])
def test_a_value_from_few_rows_of_which_some_repeat(cpp, decades):
    x, y = (gaussian(seed, 90, 200) * torch.logspace(0, -decades, 200, dtype=F64) for seed in (0, 1))
    x[:3], y[5] = x[3], y[6]
    expected, traces = _exact_spread(x - x.mean(0), y - y.mean(0))
    found = frechet_distance(x, y, backend=cpp.name) - (x.mean(0) - y.mean(0)).square().sum()
    assert abs(89 * found - expected) <= 2 * tolerances.ROOT_ERROR[F64] * (expected * traces).sqrt()


@pytest.mark.parametrize(("d", "correlation", "apart"), [(600, 0.1, 0), (600, 0.5, 9), (700, 0.3, 200)])
def test_a_float32_root_of_equal_correlations_squares_back_in_every_entry(cpp, d, correlation, apart):
    a = torch.zeros(d, d)
    a[apart:, apart:] = correlation
    root = cpp.sqrtm(a.fill_diagonal_(1)).double()
    assert (root @ root - a).abs().max() <= 1e-4


@pytest.mark.parametrize(("unit", "wild"), [(1e-5, 1e9), (1e-3, 1e14), (1e3, 1e-9)])
def test_a_float32_frechet_loss_has_a_gradient_after_a_wild_batch(cpp, unit, wild):
    loss = FrechetLoss(Moments().update(unit * gaussian(0, 400, 128, dtype=F32)), backend=cpp.name)
    for seed, size in enumerate([unit, unit, wild, unit, unit], 1):
        assert gradients(loss, size * gaussian(seed, 64, 128, dtype=F32))[1].isfinite().all()


def _with_faint_directions(n, m, count, decades):
    """X Y^T has `count` singular values from 1e-4 down to that many decades. The rest are large."""
    k, d = min(n, m), max(n, m) + 30
    sizes = torch.cat([torch.logspace(0, -1, k - count), torch.logspace(-2, -decades / 2, count)]).double()
    left, right, axes = (torch.linalg.qr(gaussian(seed, rows, k)).Q for seed, rows in enumerate((n, m, d)))
    return left * sizes @ axes.mT, right * sizes @ axes.mT


@pytest.mark.parametrize(("n", "m", "count"), [(70, 70, 1), (150, 131, 2), (140, 290, 3)])
@pytest.mark.parametrize(("faint", "decades"), [(2, 6), (9, 10), (18, 13)])
def test_a_few_faint_directions_are_turned_like_the_rest(cpp, threads, n, m, count, faint, decades):
    x, y = _with_faint_directions(n, m, faint, decades)
    options = {"center": False, "normalize": False, "covariance": "mean"}
    threads(count)
    value, _, slope = gradients(cpp.distance, x, y, **options)
    alone = cpp.distance(x, y, **options)
    threads(1)
    expected = cases.oracle_distance(x, y, **options)
    assert max(abs(value - expected), abs(alone - expected)) <= 1e-11 * (x.square().sum() / n)
    # The gradient is a multiple of Y less P^T X. Each direction is judged on its own scale.
    u, _, vh = torch.linalg.svd(x @ y.mT, full_matrices=False)
    turned = (y / m - slope / 2) * (n * m) ** 0.5
    errors = (vh @ turned - u.mT @ x).norm(dim=1) / (u.mT @ x).norm(dim=1)
    assert errors.max() <= 1e-3


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("rows", ["repeated", "on the axes"])
def test_exact_zeros_among_few_faint_directions_leave_a_valid_gradient(cpp, dtype, rows):
    x = y = torch.eye(136, 150, dtype=dtype)
    if rows == "repeated":
        x, y = (gaussian(seed, 136, 150, dtype=dtype) for seed in (0, 1))
    x, y = 2 * x, y.clone()
    y[:4] = y[4]
    options = {"center": False, "normalize": False}
    value, first, second = (t.double() for t in gradients(cpp.distance, x, y, **options))
    cases.assert_value(value.to(dtype), x, y, **options)
    expected = gradients(cases.oracle_distance, x.double(), y.double(), **options)[1]
    assert oracle.relative_error(first, expected) <= cases.GRADIENT_BOUND[dtype]  # only this one is unique
    turn = (y - second / 2) @ torch.linalg.pinv(x.double())
    assert torch.linalg.matrix_norm(turn, 2) <= 1 + 1e-3


@pytest.mark.parametrize("decades", [(-30, -30), (-9, -9), (-12, 12), (-9, 13), (16, 16), (30, 30)], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_the_loss_takes_float32_rows_of_any_length(cpp, threads, decades, count):
    """They are multiplied before their lengths are known."""
    lengths = torch.logspace(*decades, 130)[:, None]
    x = gaussian(0, 130, 700, dtype=F32)
    x, y = x * lengths, (x + 0.5 * gaussian(1, 130, 700, dtype=F32)) * lengths.flip(0)
    options = {"center": False, "eps": 1e-35}
    threads(count)
    value, _, slope = gradients(cpp.distance, x, y, **options)
    threads(1)
    cases.assert_value(value, x, y, **options)
    expected = gradients(cases.oracle_distance, x.double(), y.double(), **options)[2]
    assert oracle.relative_error(slope * lengths.flip(0), expected * lengths.flip(0)) <= 1e-5


@pytest.mark.parametrize(("d", "count"), [(288, 2), (301, 3), (415, 7)])
def test_a_tridiagonal_reduction_that_threads_share(cpp, threads, d, count):
    a = cases.Matrix(0, d, d, 1e3, "geometric", 1).exact()
    threads(count)
    root = cpp.sqrtm(a)
    threads(1)
    assert oracle.relative_error(root, oracle.root(a)) <= 1e-12


@pytest.mark.parametrize("dtype", [F32, F64])
def test_faint_variables_beside_dead_ones_keep_a_definite_matrix_whole(cpp, solvers_run, dtype):
    deviations = torch.logspace(0, -3.5, 70, dtype=F64).index_fill(0, torch.tensor([3, 40]), 0)
    a = (cases.Matrix(0, 70, 70, 3, "geometric", 1).exact() * deviations * deviations[:, None]).to(dtype)
    whitening = gradients(cpp.inv_sqrtm, a)[0].double()
    assert set(solvers_run) == {"native"}
    assert (whitening @ a.double() @ whitening - deviations.sign().diag()).abs().max() <= 1e-2


@pytest.mark.parametrize("decades", [0, 1, 3, 5])
@pytest.mark.parametrize(("d", "count"), [(60, 1), (270, 2)])
def test_a_value_whose_sides_have_different_dead_variables(cpp, threads, decades, d, count):
    """Their product has a lower rank than either."""
    x, y = (gaussian(seed, 2 * d, d) * torch.logspace(0, -decades, d, dtype=F64) for seed in (0, 1))
    x[:, 3:8] = y[:, 20:25] = 0
    expected, traces = _exact_spread(x, y)
    threads(count)
    found = cpp.covariance_distance(x.mT @ x, y.mT @ y)
    threads(1)
    assert abs(found - expected) <= 2 * tolerances.ROOT_ERROR[F64] * (expected * traces).sqrt()


@pytest.mark.parametrize("apart", [0, 1e-11, 1e-9, 1e-8, 1e-7, 1e-6])
def test_nearly_repeated_rows_are_not_taken_for_repeated_ones(cpp, apart):
    x, y = (gaussian(seed, 100, 300) for seed in (0, 1))
    x[:8] = x[8] + apart * gaussian(2, 8, 300)
    expected, traces = _exact_spread(x - x.mean(0), y - y.mean(0))
    found = cpp.distance(x, y, normalize=False)
    assert abs(found - expected) <= 2 * tolerances.ROOT_ERROR[F64] * (expected * traces).sqrt()


@pytest.mark.parametrize(
    ("n", "d", "rank", "decades"),
    [(50, 70, 47, 2.7), (32, 64, 12, 0.6), (48, 24, 24, 3.85), (60, 30, 30, 2.8)],
)
def test_no_value_passes_its_checks_by_chance(cpp, n, d, rank, decades):
    """The checks are sampled, so it takes many problems to see one slip through."""
    left, right = (torch.linalg.qr(gaussian(seed, 1500, rows, rank)).Q for seed, rows in enumerate((n, d)))
    sizes = torch.logspace(0, -decades, rank, dtype=F64)
    if rank == d:
        sizes = sizes[-1].where(torch.arange(d) >= d // 2, 1)
    x, growth = left * sizes @ right.mT, torch.logspace(-1, -3.5, 1500, dtype=F64)
    found = cpp.distance(x, x * (1 + growth[:, None, None]), center=False, normalize=False)
    expected, traces = (sizes.square().sum() * t for t in (growth**2, 1 + (1 + growth) ** 2))
    assert ((found - expected).abs() <= 1e-10 * traces).all()
    assert decades > 3 or ((found.sqrt() - expected.sqrt()).abs() <= 1e-11 * traces.sqrt()).all()


@pytest.mark.parametrize(
    ("count", "d", "strong", "is_tapered", "decades"),
    [(6000, 31, 2, False, 6), (6000, 20, 10, False, 8), (30_000, 12, 6, True, 6), (150, 255, 254, False, 8)],
)
def test_flat_spectra_with_faint_directions_keep_their_bounds(shipped, count, d, strong, is_tapered, decades):
    """No order of the variables grades such a matrix, and many strong directions add to its rounding."""
    axes = torch.linalg.qr(gaussian(0, count, d, d)).Q
    depths = (torch.arange(d, dtype=F64) - strong + 1).clamp(0, d - strong if is_tapered else 1)
    spans = decades - torch.linspace(0.03, 1.3, count, dtype=F64)
    variances = 10 ** (-depths / depths[-1] * spans[:, None])
    others = variances * (1 + 0.01 * gaussian(1, count, d).sigmoid())
    found = shipped.covariance_distance(*(axes * v[:, None] @ axes.mT for v in (variances, others)))
    expected, traces = (variances.sqrt() - others.sqrt()).square().sum(-1), (variances + others).sum(-1)
    assert ((found - expected).abs() <= 1e-10 * traces).all()
    assert decades > 6 or ((found.sqrt() - expected.sqrt()).abs() <= 1e-11 * traces.sqrt()).all()


@pytest.mark.parametrize(
    ("rank", "d", "faint", "dead"),
    [(16, 17, 3, 0), (7, 12, 4, 0), (12, 30, 3, 0), (8, 9, 7, 1), (10, 11, 2, 1)],
)
def test_angles_between_ranges_do_not_cost_the_root_its_bound(shipped, rank, d, faint, dead):
    """Neither side's condition is above 1e6, but that of their product is far above 1e12."""
    count, fewest = (20_000, 4.5) if dead else (3000, 5.5)
    decades = torch.linspace(fewest, 5.95, count, dtype=F64)[:, None] * (torch.arange(rank) < faint)
    axes = (
        torch.nn.functional.pad(torch.linalg.qr(gaussian(seed, count, d - dead, rank)).Q.mT, margins)
        for seed, margins in enumerate([(0, dead), (dead, 0)])
    )
    # On this grid the covariances are exact.
    x, y = ((10 ** (-decades / 2)[..., None] * each * 2**26).round() / 2**26 for each in axes)
    traces = x.square().sum((1, 2)) + y.square().sum((1, 2))
    expected = (traces - 2 * torch.linalg.svdvals(x @ y.mT).sum(-1)).sqrt()
    for found in (
        shipped.covariance_distance(x.mT @ x, y.mT @ y),
        shipped.distance(x, y, center=False, normalize=False),
    ):
        assert ((found.sqrt() - expected).abs() <= 1e-11 * traces.sqrt()).all()


@pytest.mark.parametrize("definite_pairs", [0, 1])
@pytest.mark.parametrize("d", [20, 70])
def test_the_singular_side_may_differ_between_the_pairs_of_a_stack(shipped, d, definite_pairs):
    count = 2 + definite_pairs
    axes = torch.linalg.qr(gaussian(0, count, d, d)).Q
    variances = torch.logspace(0, -6, d, dtype=F64).repeat(count, 1)
    others = 1.2 * variances
    variances[0, -1] = others[1, -1] = 0
    found = shipped.covariance_distance(*(axes * v[:, None] @ axes.mT for v in (variances, others)))
    expected, traces = (variances.sqrt() - others.sqrt()).square().sum(-1), (variances + others).sum(-1)
    assert ((found - expected).abs() <= 1e-10 * traces).all()


def test_rotations_stay_orthogonal_while_dependent_rows_vanish(shipped):
    """Two of this pair's rows reach 1e-80 together, where the products for their rotation are subnormal."""
    couplings = [
        [-2.9431781e-09, 2.5996693e-08, -1.5227192e-08, 3.0460043e-09, -1.6349556e-08, -3.1470746e-09,
         -1.819712e-08, 3.1896175e-10, -8.332045e-09, 8.705468e-09],
        [1.5829784e-08, 8.787193e-10, -1.6722542e-08, -3.5411114e-09, -5.9868928e-09, 1.4349633e-08,
         5.615518e-09, -7.946536e-09, -7.22535e-09, -2.0321911e-08],
    ]  # fmt: skip
    pair = torch.zeros(2, 8, 8)
    for side, live, entries in zip(pair, ([1, 2, 3, 5, 6], [0, 1, 2, 4, 7]), couplings, strict=True):
        i, j = torch.tensor(live)[torch.triu_indices(5, 5, 1)]
        side[i, j] = side[j, i] = torch.tensor(entries)
        side[live, live] = 1
    assert abs(shipped.covariance_distance(*pair.double()) - 6) <= 1e-9
