"""Samples are drawn with replacement from a finite population, so the truth is that population's distance.

`pytest -s` on this file prints the figures that docs/fid.md reports.
"""

import numpy as np
import pytest
import torch

from bures_ops import Moments, estimate, frechet_distance, frechet_estimate

from .cases import F32, gaussian
from .test_diversity import mnist

X, Y = gaussian(0, 90, 12), 1.5 * gaussian(1, 70, 12) + 0.3


def seeded(x, y, seed=0):
    return frechet_estimate(x, y, generator=torch.Generator().manual_seed(seed))


def exact(population):
    return Moments.from_statistics(population.mean(0), population.mT.cov(correction=0))


def draws(p, q, n, m, kind, count):
    """The share of the plain bias that is left, the share of draws within 2 errors, and error over spread."""
    generator, truth, found = (
        torch.Generator().manual_seed(0),
        float(frechet_distance(exact(p), exact(q))),
        [],
    )
    whole = exact(p)
    for _ in range(count):
        x, y = (rows[torch.randint(len(rows), (k,), generator=generator)] for rows, k in ((p, n), (q, m)))
        x = {"rows": x, "moments": Moments().update(x), "exact": whole}[kind]
        found.append(frechet_estimate(x, y, generator=generator))
    values, errors, plain, _ = np.array(found).T
    left = (values.mean() - truth) / (plain.mean() - truth)
    return left, (abs(values - truth) < 2 * errors).mean(), errors.mean() / values.std()


# Rows per feature on each side, and how the first is given.
SIDES = [(2, 2, "rows"), (6, 6, "rows"), (2, 40, "rows"), (40, 2, "rows"), (2, 8, "moments"), (1, 2, "exact")]


@pytest.mark.slow
@pytest.mark.parametrize("other", ["the same", "noisy", "narrower"])
def test_real_features_lose_their_bias_and_the_error_covers_the_truth(data_dir, threads, other):
    threads(1)
    digits, weights = mnist(data_dir), gaussian(0, 784, 64, dtype=F32) / 28
    p = (digits @ weights).relu().double()
    noisy = (digits.lerp(gaussian(1, *digits.shape, dtype=F32), 0.1) @ weights).relu().double()
    q = {"the same": p, "noisy": noisy, "narrower": p.lerp(p.mean(0), 0.2)}[other]
    left, covered, ratio = np.array([draws(p, q, 64 * n, 64 * m, kind, 80) for n, m, kind in SIDES]).T
    print(other, "left", left.round(3), "covered", covered, "error / spread", ratio.round(2))
    assert abs(left).max() < 0.1
    assert covered.min() >= 0.875  # 3 standard deviations under 95% of 80 draws
    assert covered.mean() > 0.93
    assert ratio.max() < 1.6


def test_heavy_tails_lose_their_bias_too():
    p = gaussian(0, 20_000, 32) * torch.linspace(0.2, 1, 32) * (gaussian(1, 20_000, 1) / 3).exp()
    left, covered, ratio = draws(p, 0.9 * p + 0.05, 128, 96, "rows", 100)
    assert abs(left) < 0.1
    assert covered > 0.88
    assert ratio < 1.5


def sparse(threshold, d):
    return (gaussian(0, 20_000, d) - threshold).relu()


def gaussian_like(p):
    """Rows with no tails, and with the shape of `p` at 0.8 of its size."""
    return p.mean(0) + 0.8 * gaussian(1, *p.shape) @ torch.linalg.cholesky(p.mT.cov()).mT


@pytest.mark.parametrize("other", [lambda p: p, gaussian_like], ids=["the same", "gaussian"])
def test_sparse_features_lose_their_bias_at_the_least_count(other):
    p = sparse(1.7, 64)  # 4% of the entries are active
    left, covered, _ = draws(p, other(p), 128, 128, "rows", 60)
    assert abs(left) < 0.1
    assert covered > 0.9


@pytest.mark.parametrize("threshold", [2.5, 3])
def test_features_that_a_sample_hardly_sees_widen_the_error(threshold):
    p = sparse(threshold, 64)
    assert draws(p, p, 128, 128, "rows", 60)[1] > 0.85


@pytest.mark.parametrize("threshold", [0, 1.5])
@pytest.mark.parametrize("order", [1, -1], ids=["heavier", "lighter"])
def test_the_error_allows_for_statistics_with_other_tails(threshold, order):
    p = sparse(threshold, 64)
    p, q = (p, gaussian_like(p))[::order]
    assert draws(p, q, 128, 1000, "moments", 60)[1] > 0.9


def test_statistics_of_many_rows_keep_a_useful_error():
    x, y = gaussian(0, 2, 24 * 64, 64).relu()  # as 50,000 rows are to Inception's 2,048 features
    y = y * torch.linspace(0.8, 1.2, 64)
    assert seeded(Moments().update(x), y).standard_error < 1.5 * seeded(x, y).standard_error


def test_a_less_diverse_generator_wins_the_plain_score_and_loses_the_estimate():
    real, perfect, other = gaussian(0, 3, 256, 128)
    good, narrow = seeded(real, perfect), seeded(real, 0.85 * other)
    assert narrow.plain < good.plain
    assert narrow.value - good.value > 2 * np.hypot(narrow.standard_error, good.standard_error)


def test_the_fields_are_floats_with_their_meanings():
    found = seeded(X.clone().requires_grad_(), Y)
    assert {type(field) for field in found} == {float}
    assert found.plain == pytest.approx(float(frechet_distance(X, Y)), rel=1e-12)
    chance = X.var(0).sum() / 90 + Y.var(0).sum() / 70
    assert found.mean_part == pytest.approx(float((X.mean(0) - Y.mean(0)).square().sum() - chance))
    assert seeded(Y, exact(X)) == pytest.approx(seeded(exact(X), Y))


def test_a_seed_repeats_it_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    assert seeded(X, Y) == seeded(X, Y) != seeded(X, Y, seed=1)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("error")
def test_a_memory_map_is_read_in_chunks(tmp_path, monkeypatch):
    expected, sizes, as_tensor = seeded(X, Y), [], estimate.arrays.as_tensor
    np.save(tmp_path / "x.npy", X.numpy()[..., None, None])
    monkeypatch.setattr(estimate, "CHUNK_ROWS", 16)
    monkeypatch.setattr(
        estimate.arrays, "as_tensor", lambda name, rows: sizes.append(len(rows)) or as_tensor(name, rows)
    )
    assert seeded(np.load(tmp_path / "x.npy", mmap_mode="r"), Y.numpy()) == pytest.approx(expected)
    assert max(sizes) == 16


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_unit_and_a_common_offset_change_nothing(scale):
    found = seeded((X + 1e4) * scale, (Y + 1e4) * scale)
    assert np.array(found) / scale**2 == pytest.approx(seeded(X, Y), rel=1e-6)


def test_dead_and_repeated_features_change_nothing():
    x, y = (torch.cat([rows / 2**0.5, rows / 2**0.5, torch.ones(len(rows), 5)], 1) for rows in (X, Y))
    assert seeded(x, y) == pytest.approx(seeded(X, Y), rel=1e-5)


@pytest.mark.parametrize("x", [X, Moments().update(X)], ids=["rows", "moments"])
def test_against_a_collapsed_side_the_truth_is_the_trace(x):
    found = seeded(x, torch.zeros(30, 12))
    assert found.value == pytest.approx(float(X.square().sum(1).mean()))
    assert found.standard_error == pytest.approx((2 * 12 / 90) ** 0.5, rel=0.2)
    assert seeded(0 * X, 0 * Y) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (X, Y[:23], ValueError, "y has 23 rows.* needs 24"),
        (Moments().update(X[:23]), Y, ValueError, "x has 23 rows.* needs 24"),
        (exact(X), exact(Y), TypeError, "x or y must be features"),
        (X, Y[:, 1:], ValueError, "same number of features"),
        (X, Y.log(), ValueError, "y holds NaN"),
        (X[0], Y, ValueError, r"x must have shape \(rows, features\)"),
        (Moments(), Y, ValueError, "empty"),
    ],
)
def test_names_what_is_wrong(x, y, error, message):
    with pytest.raises(error, match=message):
        frechet_estimate(x, y)


@pytest.mark.parametrize("generator", [np.random.default_rng(0), np.random.RandomState(0), 0])
def test_names_a_generator_that_is_not_torchs(generator):
    with pytest.raises(
        TypeError, match=r"generator must be a torch\.Generator or None, got (numpy|builtins)"
    ):
        frechet_estimate(X, Y, generator=generator)
