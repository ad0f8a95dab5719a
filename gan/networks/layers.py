"""Layers with the initialisation and constants of the paper's TensorFlow models."""

from typing import Any, TypeVar

from torch import Tensor, nn

from gan.system.errors import UserError

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d, nn.ConvTranspose2d)


def glorot(layer: Layer, gain: float = 1.0) -> Layer:
    nn.init.xavier_uniform_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def dense(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    return glorot(nn.Linear(inputs, outputs, bias=bias))


def conv(inputs: int, outputs: int, kernel: int = 5, stride: int = 1, gain: float = 1.0) -> nn.Conv2d:
    """Maps a side s to ceil(s / stride)."""
    return glorot(nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2), gain)


def batch_norm(width: int, spatial: bool = True) -> nn.Module:
    return (nn.BatchNorm2d if spatial else nn.BatchNorm1d)(width, eps=1e-3, momentum=0.01)


def halved(side: int, times: int) -> int:
    """A side after `times` convolutions of stride 2."""
    return -(-side // (1 << times))


def batch_norms(network: nn.Module) -> list[Any]:
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    return [layer for layer in network.modules() if isinstance(layer, kinds)]


def load_weights(network: nn.Module, weights: dict[str, Tensor], name: str) -> None:
    """Loads all of `weights`, or none."""
    ours, theirs = (
        {key: tuple(t.shape) for key, t in state.items()} for state in (network.state_dict(), weights)
    )
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise UserError(
                f"The stored {name} does not fit: its {key} is {theirs.get(key, 'missing')}, "
                f"and the network's is {ours.get(key, 'missing')}."
            )
    network.load_state_dict(weights)
