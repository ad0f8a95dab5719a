import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.image.fid import FrechetInceptionDistance

from bures_ops import Moments, frechet_distance
from bures_ops.metrics import FrechetDistance

from .cases import F32, F64, gaussian
from .test_moments import through_torch_load

REAL, FAKE = gaussian(0, 300, 12, dtype=F32), 2 * gaussian(1, 200, 12, dtype=F32) + 1
EXPECTED = frechet_distance(REAL.double(), FAKE.double())


def fed(metric, real=REAL, fake=FAKE):
    for rows, is_real in ((real, True), (fake, False)):
        for batch in rows.split(64):
            metric.update(batch, real=is_real)
    return metric


def test_agrees_with_torchmetrics_own_fid():
    network = torch.nn.Sequential(torch.nn.Linear(12, 10), torch.nn.Tanh()).double()
    network.num_features, sides = 10, (REAL.double(), FAKE.double())
    theirs = fed(FrechetInceptionDistance(network), *sides).compute()
    torch.testing.assert_close(fed(FrechetDistance(network), *sides).compute(), theirs, rtol=1e-9, atol=0)


def test_memory_is_flat_and_a_refused_batch_loses_nothing():
    metric = fed(FrechetDistance(), REAL[:64], FAKE[:64])
    sizes = [t.shape for t in metric.metric_state.values()]
    with pytest.raises(ValueError, match="NaN"):
        metric(REAL * torch.nan, real=True)
    metric(REAL[64:].numpy(), real=True)
    with torch.inference_mode():
        metric(FAKE[64:], real=False)
    assert [t.shape for t in metric.metric_state.values()] == sizes
    torch.testing.assert_close(metric.compute(), EXPECTED)


@pytest.mark.parametrize("reset_real", [True, False])
def test_reset(reset_real):
    metric = torch.inference_mode()(fed)(FrechetDistance(reset_real_features=reset_real), REAL[:100], -FAKE)
    metric.reset()
    fed(metric, REAL if reset_real else REAL[100:])
    torch.testing.assert_close(metric.compute(), EXPECTED)


@pytest.mark.parametrize("cast", [torch.nn.Module.half, lambda module: module.to(torch.bfloat16)])
def test_no_cast_narrows_it_and_copies_grow_apart(cast):
    metric = fed(FrechetDistance(), REAL[:100], FAKE[:100])
    cast(torch.nn.Sequential(metric))
    metric.persistent(True)
    resumed = FrechetDistance()
    resumed.load_state_dict(through_torch_load(metric.state_dict()))
    for each in (metric.clone(), pickle.loads(pickle.dumps(metric)), resumed, metric):
        score = fed(each, REAL[100:], FAKE[100:]).compute()
        assert score.dtype == F64
        torch.testing.assert_close(score, EXPECTED, rtol=1e-12, atol=0)


def test_merges_and_joins_a_collection():
    metric = fed(FrechetDistance(), REAL[:100], FAKE[:0])
    metric.merge_state(fed(FrechetDistance(), REAL[100:], FAKE))
    torch.testing.assert_close(metric.compute(), EXPECTED)
    both = MetricCollection({"plain": FrechetDistance(), "doubled": FrechetDistance(lambda batch: 2 * batch)})
    torch.testing.assert_close(fed(both).compute(), {"doubled": 4 * EXPECTED, "plain": EXPECTED})


X, Y = (torch.tensor(np.random.default_rng(seed).standard_normal((60, 8))) for seed in (0, 1))
Y = 1.5 * Y + 0.3


@pytest.mark.parametrize("groups", [True, [["a", "b"]]])
def test_a_batch_counts_once_for_each_metric_of_a_collection(groups):
    both = MetricCollection({"a": FrechetDistance(), "b": FrechetDistance()}, compute_groups=groups)
    both.update(X[:30], real=True)
    both(X[30:], real=True)
    both(Y, real=False)
    assert both.compute() == pytest.approx({"a": 2.61327, "b": 2.61327}, abs=1e-5)


def test_metrics_that_agree_on_their_first_batch_stay_apart():
    both = MetricCollection({"plain": FrechetDistance(), "clamped": FrechetDistance(lambda y: y.clamp(0, 1))})
    expected = {"plain": 11.631, "clamped": 0.5433}
    for each in (both.clone(), both):
        assert fed(each, X.sigmoid(), Y).compute() == pytest.approx(expected, rel=1e-4)


def test_takes_the_output_of_a_pooling_layer():
    torch.testing.assert_close(fed(FrechetDistance(lambda rows: rows[..., None, None])).compute(), EXPECTED)


def test_real_statistics_may_be_given(tmp_path):
    seen = Moments().update(REAL)
    seen.save(tmp_path / "real.npz")
    sources = (seen, Moments.from_statistics(seen.mean, seen.covariance), tmp_path / "real.npz")
    metrics = [FrechetDistance(real=source) for source in sources]
    seen.update(FAKE)
    for metric in metrics:
        metric(-FAKE, real=False)
        metric.reset()
        with pytest.raises(ValueError, match="fake batches only"):
            metric.update(REAL, real=True)
        metric.half().update(FAKE, real=False)
        torch.testing.assert_close(metric.clone().compute(), EXPECTED)
    with pytest.raises(TypeError, match="Moments or a path"):
        FrechetDistance(real=REAL)
    with pytest.raises(ValueError, match="empty"):
        FrechetDistance(real=Moments())


def test_the_extractor_runs_in_eval_mode_and_moves_but_is_never_trained():
    network = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.BatchNorm1d(12, eps=1e-12))
    metric = FrechetDistance(network).train()
    torch.testing.assert_close(fed(metric).compute(), EXPECTED)
    assert network[0].training
    assert (list(metric.parameters()), metric.state_dict()) == ([], {})
    metric.to("meta", torch.half)
    assert [(t.device.type, t.dtype) for t in (network[1].weight, metric.real)] == [
        ("meta", F32),
        ("meta", F64),
    ]


def test_torchmetrics_is_needed_only_here():
    script = (
        "import sys; sys.modules['torchmetrics'] = None; import bures_ops; print('ok'); bures_ops.metrics"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "ok\n"
    assert "pip install torchmetrics" in done.stderr
