"""The experiment that docs/frechet-loss.md reports. `pytest -s` on this file prints its figures."""

import functools
import gzip

import numpy as np
import pytest
import torch
from torch import nn

from bures_ops import FrechetLoss, Moments, frechet_distance

LOSSES = {
    "FrechetLoss": FrechetLoss,
    "frechet_distance": lambda target: functools.partial(frechet_distance, target),
}


def train(digits, make_loss):
    """The share of the features' variance that a generator ends with, and its distance."""
    torch.manual_seed(0)
    weights = torch.randn(784, 128) / 28

    def features(images):
        return (images @ weights).relu()

    generator = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 784), nn.Sigmoid())
    target, optimizer = (
        Moments().update(features(digits)),
        torch.optim.Adam(generator.parameters(), 1e-3, fused=True),
    )
    loss = make_loss(target)
    for _ in range(1500):
        optimizer.zero_grad()
        loss(features(generator(torch.randn(32, 64)))).backward()
        optimizer.step()
    found = Moments().update(features(generator(torch.randn(10_000, 64))).detach())
    return float(found.covariance.trace() / target.covariance.trace()), float(frechet_distance(target, found))


@pytest.mark.slow
def test_the_average_keeps_the_variance_that_single_batches_lose(data_dir, threads):
    threads(1)
    content = gzip.decompress((data_dir / "MNIST/raw/train-images-idx3-ubyte.gz").read_bytes())
    digits = torch.tensor(np.frombuffer(content, np.uint8, 784 * 10_000, offset=16)).view(-1, 784) / 255
    results = {name: train(digits, make_loss) for name, make_loss in LOSSES.items()}
    print(results)
    (kept, distance), (kept_by_batches, distance_by_batches) = results.values()
    assert kept_by_batches < 0.85 <= kept < 1.1
    assert distance < distance_by_batches / 2
