"""The MNIST classifier that names Stacked MNIST modes (Table 17)."""

from torch import nn

from gan.networks.layers import dense, glorot


def digit_classifier() -> nn.Module:
    """Maps (n, 1, 28, 28) in [-1, 1] to ten logits."""
    return nn.Sequential(
        glorot(nn.Conv2d(1, 32, 5)),
        nn.ReLU(),
        nn.MaxPool2d(2),
        glorot(nn.Conv2d(32, 64, 5)),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        dense(1024, 1024),
        nn.ReLU(),
        nn.Dropout(0.5),
        dense(1024, 10),
    )
