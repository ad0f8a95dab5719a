import copy

import numpy as np
import pytest
import scipy.linalg
import torch
from torchmetrics.image.fid import _compute_fid

import bures_ops
from bench import oracle
from bures_ops import Moments
from bures_ops.selection.table import load

from ..subject import gradients
from . import cases
from .cases import F32, F64, UNBIASED, gaussian


def expected_distance(x, y):
    return cases.oracle_distance(x, y, **UNBIASED) + (x.double().mean(-2) - y.double().mean(-2)).square().sum(
        -1
    )


def test_agrees_with_torchmetrics_and_pytorch_fid_on_real_features(matrix_backend, data_dir, monkeypatch):
    calculate_frechet_distance = pytest.importorskip("pytorch_fid.fid_score").calculate_frechet_distance
    x, y = (t[:, ::64] for t in cases.real_features(data_dir, "cifar10", F64))
    statistics = [x.mean(0), x.mT.cov(), y.mean(0), y.mT.cov()]
    assert torch.linalg.matrix_rank(statistics[1]) == torch.linalg.matrix_rank(statistics[3]) == 64
    # pytorch-fid passes `disp`, which newer SciPy has dropped.
    sqrtm = scipy.linalg.sqrtm
    monkeypatch.setattr("pytorch_fid.fid_score.linalg.sqrtm", lambda a, disp: (sqrtm(a), None))
    peers = [_compute_fid(*statistics).item(), calculate_frechet_distance(*(t.numpy() for t in statistics))]
    moments = [Moments().update(t.to(matrix_backend.device)) for t in (x, y)]
    for pair in [(x, y), moments, (moments[0], y), (x, moments[1])]:
        assert [matrix_backend.frechet_distance(*pair).item()] * 2 == pytest.approx(peers, rel=1e-6)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("n", "m", "d"), [(40, 30, 6), (40, 5, 20), (4, 30, 9)])
@pytest.mark.parametrize("fixed", [False, True])
def test_value_and_gradient_from_features_or_moments(backend, dtype, n, m, d, fixed):
    x, y = gaussian(0, n, d, dtype=dtype) + 1000, 2 * gaussian(1, 2, m, d, dtype=dtype) + 1001
    first = Moments().update(x) if fixed else x
    value, gradient = gradients(lambda y: backend.frechet_distance(first, y), y)
    expected, _, expected_gradient = gradients(expected_distance, x.double(), y.double())
    assert value.dtype == dtype
    assert ((value - expected).abs() <= cases.VALUE_BOUND[dtype] * oracle.terms(x, y, **UNBIASED)[0]).all()
    cases.assert_gradient(gradient, expected_gradient, 0)


def test_fixed_statistics_are_factored_once_until_they_change(monkeypatch):
    calls = []
    for name in ("cpp", "torch"):
        original = load(name).checked_cholesky
        monkeypatch.setattr(load(name), "checked_cholesky", lambda *a, f=original: calls.append(1) or f(*a))
    x, y = gaussian(0, 30, 5), gaussian(1, 9, 5)
    fixed = Moments().update(x[:20])
    for _ in range(3):
        bures_ops.frechet_distance(fixed, y)
    assert len(calls) == 1
    torch.testing.assert_close(bures_ops.frechet_distance(fixed.update(x[20:]), y), expected_distance(x, y))


class Loss(torch.nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, y):
        return bures_ops.frechet_distance(self.fixed, y)


def compiled(loss):
    torch.compiler.reset()
    return torch.compile(loss, fullgraph=True, backend="aot_eager")


FIRST_USES = {
    "inference": lambda loss, y: torch.inference_mode()(loss)(y),
    "compile": lambda loss, y: gradients(compiled(loss), y)[0],
    "compiled inference": lambda loss, y: torch.inference_mode()(compiled(loss))(y),
    "grad": lambda loss, y: torch.func.grad_and_value(loss)(y)[1],
    "vmap": lambda loss, y: torch.vmap(loss)(y[None])[0],
    "export": lambda loss, y: torch.export.export(loss, (y,)).module()(y),
}


@pytest.mark.parametrize("first_use", FIRST_USES)
def test_moments_serve_training_whatever_their_first_use(first_use):
    x, y = gaussian(0, 30, 5), gaussian(1, 9, 5)
    with torch.inference_mode():
        loss = Loss(Moments().update(x))
    value, _, gradient = gradients(expected_distance, x, y)
    torch.testing.assert_close(FIRST_USES[first_use](loss, y), value)
    for later in (loss, copy.deepcopy(loss)):
        torch.testing.assert_close(gradients(later, y), (value, gradient))


def test_a_file_whose_sigma_is_no_covariance_gives_nan(tmp_path):
    np.savez(tmp_path / "bad.npz", mu=np.zeros(3), sigma=-np.eye(3))
    bad, rows = Moments.load(tmp_path / "bad.npz"), gaussian(0, 9, 3)
    with pytest.warns(RuntimeWarning, match="not positive semi-definite"):
        assert bures_ops.frechet_distance(bad, rows).isnan()
    assert bures_ops.frechet_distance(bad, Moments().update(rows)).isnan()


def test_names_what_is_wrong_with_moments():
    rows = gaussian(0, 9, 3)
    with pytest.raises(ValueError, match="empty"):
        bures_ops.frechet_distance(Moments(), rows)
    with pytest.raises(ValueError, match="at least two"):
        bures_ops.frechet_distance(Moments().update(rows[:1]), rows)
    with pytest.raises(ValueError, match="same number of features"):
        bures_ops.frechet_distance(Moments().update(rows), rows[:, :2])
    with pytest.raises(TypeError, match="y must be a tensor or Moments"):
        bures_ops.frechet_distance(Moments().update(rows), rows.numpy())
