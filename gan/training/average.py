"""An exponential moving average of the generator's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


class Average:
    """The weights after step s count decay^(t - s) at step t. The untrained ones do not count at all."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.decay = decay
        # Tied weights have several names, and a state_dict must agree under all of them.
        self.live = dict(network.named_parameters(remove_duplicate=False))
        self.weights = {name: weight.detach().clone() for name, weight in self.live.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        share = (1 - self.decay) / (1 - self.decay**step)
        for name, weight in self.weights.items():
            weight.lerp_(self.live[name], share)

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(weights[name])
