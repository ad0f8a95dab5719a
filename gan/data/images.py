"""Batches from a table of 8-bit images, and the mapping between pixels and [-1, 1]."""

import torch
from torch import Tensor

from gan.data.draws import Draws


def from_pixels(pixels: Tensor) -> Tensor:
    return (pixels.float() - 127.5) / 127.5


def to_pixels(samples: Tensor) -> Tensor:
    return (samples.float() * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8)


class ImageSource:
    """`pixels` is (N, side, side, 1 or 3) uint8, in memory or on disk. It moves to a GPU if it fits."""

    def __init__(self, pixels: Tensor, device: torch.device, pixel_noise: bool = False) -> None:
        fits = device.type == "cuda" and pixels.nbytes < torch.cuda.mem_get_info(device)[0] // 2
        self.pixels = pixels.to(device) if fits else pixels
        self.pixel_noise = pixel_noise

    def pick(self, draws: Draws) -> Tensor:
        """A random batch of pixels, channels first."""
        return self.pixels[draws.indices(self.pixels)].permute(0, 3, 1, 2)

    def batch(self, draws: Draws) -> Tensor:
        pixels = self.pick(draws)
        if pixels.device.type != draws.device.type:
            pixels = pixels.contiguous().pin_memory().to(draws.device, non_blocking=True)
        if self.pixel_noise:
            pixels = pixels + (draws.uniform(*pixels.shape[1:]) - 0.5)
        return from_pixels(pixels)


class StackedSource(ImageSource):
    """`pixels` is (N, 28, 28). Each channel of each sample is a digit drawn afresh."""

    def pick(self, draws: Draws) -> Tensor:
        return self.pixels[draws.indices(self.pixels, 3)]
