"""Training with `FrechetLoss` at its defaults, judged by the distance of fresh samples.

`pytest -s` on this file prints the figures that docs/frechet-loss.md reports.
"""

import functools
import gzip

import numpy as np
import pytest
import torch
from torch import nn

from bures_ops import FrechetLoss, Moments, frechet_distance


def single_batches(target):
    return functools.partial(frechet_distance, target)


def mnist(data_dir):
    with gzip.open(data_dir / "MNIST/raw/train-images-idx3-ubyte.gz") as file:
        pixels = np.frombuffer(file.read(16 + 784 * 10_000), np.uint8, offset=16)
    return torch.tensor(pixels).view(-1, 784) / 255


def train(problem, batch, rate, steps, make_loss, seed=0, wild_step=None):
    """The distance of a generator over its last steps, and the share of the variance that it has."""
    torch.manual_seed(seed)
    real, generator = problem()
    target, width, found = Moments().update(real), generator[0].in_features, []
    loss, optimizer = make_loss(target), torch.optim.Adam(generator.parameters(), rate, fused=True)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss(generator(torch.randn(batch, width)) * (100 if step == wild_step else 1)).backward()
        optimizer.step()
        if step > steps - 200 and step % 50 == 0:
            fresh = Moments().update(generator(torch.randn(10_000, width)).detach())
            found.append([frechet_distance(target, fresh), fresh.covariance.trace() / real.var(0).sum()])
    return torch.tensor(found).mean(0).tolist()


def linear(deviations):
    d = len(deviations)
    return lambda: (torch.randn(5000, d) * deviations + deviations.max() / 2, nn.Sequential(nn.Linear(d, d)))


def deep():
    layers = nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)
    return torch.randn(5000, 16) @ torch.randn(16, 16) / 4, nn.Sequential(*layers)


def singular():
    return torch.randn(5000, 6) @ torch.randn(6, 32) / 2, nn.Sequential(nn.Linear(32, 32))


def faint():
    """Adam's steps of 0.01 are as large as the weights that fit."""
    return (torch.randn(5000, 32) @ torch.randn(32, 32) / 32**0.5 + 1) / 20, nn.Sequential(nn.Linear(32, 32))


EXAMPLE = linear(torch.linspace(0.5, 2, 16))
# The problem, the batch size, Adam's rate and the steps.
SETTINGS = {
    "batch 16": (EXAMPLE, 16, 1e-2, 800),
    "batch d / 8": (linear(torch.linspace(0.5, 2, 64)), 8, 1e-2, 800),
    "deep": (deep, 64, 1e-2, 800),
    "rank 6": (singular, 64, 1e-2, 800),
    "mixed units": (linear(torch.logspace(-2, 0.5, 32)), 64, 1e-2, 1000),
    "a start that is too wide": (linear(torch.linspace(0.01, 0.04, 16)), 256, 1e-3, 1400),
}


@pytest.fixture(autouse=True)
def _one_thread(threads):
    threads(1)


@pytest.mark.parametrize("wild_step", [None, pytest.param(600, marks=pytest.mark.slow)])
def test_the_manuals_example_settles_at_batch_256(wild_step):
    distance, kept = train(EXAMPLE, 256, 1e-2, 1000, FrechetLoss, wild_step=wild_step)
    by_batches = train(EXAMPLE, 256, 1e-2, 1000, single_batches)
    print("batch 256", wild_step, (distance, kept), by_batches)
    assert distance < min(0.09, 1.3 * by_batches[0])


@pytest.mark.parametrize("batch", [16, *(pytest.param(n, marks=pytest.mark.slow) for n in (8, 32))])
def test_steps_as_large_as_the_weights_train_as_well_as_single_batches(batch):
    ours, by_batches = (train(faint, batch, 1e-2, 600, loss) for loss in (FrechetLoss, single_batches))
    print("large steps", batch, ours, by_batches)
    assert ours[0] < 1.3 * by_batches[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_trains_as_well_as_single_batches_and_keeps_the_variance(name):
    (distance, kept), by_batches = (
        np.mean([train(*SETTINGS[name], loss, seed) for seed in range(3)], 0).tolist()
        for loss in (FrechetLoss, single_batches)
    )
    print(name, (distance, kept), by_batches)
    assert distance < 1.3 * by_batches[0]
    assert 0.85 < kept < 1.1


@pytest.mark.slow
def test_a_quick_start_is_not_taken_for_jitter():
    """Unit rows cannot shrink freely, so a long pause would not end early."""

    class Unit(nn.Module):
        def forward(self, rows):
            return nn.functional.normalize(rows)

    def problem():
        real = torch.randn(5000, 32) @ torch.randn(32, 32) / 32**0.5 + 1
        return Unit()(real), nn.Sequential(nn.Linear(32, 32), Unit())

    ours, by_batches = (train(problem, 16, 1e-2, 600, loss) for loss in (FrechetLoss, single_batches))
    assert ours[0] < by_batches[0] / 2


@pytest.mark.slow
def test_the_average_keeps_the_variance_that_single_batches_lose(data_dir):
    def problem():
        features = nn.Sequential(nn.Linear(784, 128, bias=False), nn.ReLU()).requires_grad_(False)
        features[0].weight.normal_(0, 1 / 28)
        layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 784), nn.Sigmoid(), features
        return features(mnist(data_dir)), nn.Sequential(*layers)

    ours, by_batches = (train(problem, 32, 1e-3, 1500, loss) for loss in (FrechetLoss, single_batches))
    print("MNIST", ours, by_batches)
    assert by_batches[1] < 0.85 <= ours[1] < 1.1
    assert ours[0] < by_batches[0] / 2
