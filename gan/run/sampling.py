"""Samples from a generator, live or saved."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from gan.config import Config
from gan.data.images import to_pixels
from gan.networks import architecture


def restore_generator(config: Config, state: dict[str, Any], device: torch.device) -> nn.Module:
    generator = architecture(config).generator()
    generator.load_state_dict(state["networks"]["generator"])
    return generator.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


@torch.no_grad()
def generate(generator: nn.Module, config: Config, count: int, seed: int) -> Tensor:
    """Points (count, 2) or pixels (count, side, side, 3), on the CPU. A larger count extends a smaller."""
    device = next(generator.parameters()).device
    random = torch.Generator().manual_seed(seed)
    # The ResNets normalise by batch statistics, so they need whole batches of the size they trained on.
    size = config.batch_size if config.network.startswith("resnet") else 64
    was_training = generator.training
    generator.eval()
    try:
        shape = config.sample_shape if config.is_points else (*config.sample_shape[1:], 3)
        samples = torch.empty(count, *shape, dtype=torch.float32 if config.is_points else torch.uint8)
        for part in samples.split(size):
            # `forward` skips the compiled version, which would have to compile again for eval mode.
            batch = generator.forward(torch.randn(size, config.latent_size, generator=random).to(device))
            part.copy_((batch if config.is_points else to_pixels(batch).permute(0, 2, 3, 1))[: len(part)])
    finally:
        generator.train(was_training)
    return samples
