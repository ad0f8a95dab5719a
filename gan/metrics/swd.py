"""The sliced Wasserstein distance between patches of Laplacian pyramids (Karras et al. 2018)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize, pad

from gan.metrics.precision import full_float32

SMALLEST_SIDE = 16
PATCH = 7
PATCHES_PER_IMAGE = 64
DIRECTIONS = 147


def _blur(images: Tensor) -> Tensor:
    taps = images.new_tensor([1, 4, 6, 4, 1]) / 16
    return conv2d(pad(images, (2, 2, 2, 2), mode="reflect"), taps.outer(taps).expand(3, 1, 5, 5), groups=3)


def laplacian_pyramid(images: Tensor) -> list[Tensor]:
    """Band-pass levels from fine to coarse, and last what is left of the images."""
    levels = []
    while images.shape[-1] // 2 >= SMALLEST_SIDE:
        smaller = _blur(images)[..., ::2, ::2]
        spread = torch.zeros_like(images)
        spread[..., ::2, ::2] = smaller
        levels.append(images - 4 * _blur(spread))
        images = smaller
    return [*levels, images]


def _patches(level: Tensor, random: torch.Generator) -> Tensor:
    """Random patches as rows, each standardised by its own mean and deviation."""
    windows = level.unfold(2, PATCH, 1).unfold(3, PATCH, 1)
    size = (2, len(level), PATCHES_PER_IMAGE)
    tops, lefts = torch.randint(windows.shape[2], size, generator=random).to(level.device)
    owners = torch.arange(len(level), device=level.device)[:, None]
    rows = windows[owners, :, tops, lefts].reshape(-1, 3 * PATCH**2)
    std, mean = torch.std_mean(rows, dim=1, correction=0, keepdim=True)
    # The floor is a hundredth of a pixel level: it keeps a flat patch at zero and changes no other.
    return (rows - mean) / std.clamp_min(0.01)


def _projections(pixels: Tensor, directions: Tensor, random: torch.Generator) -> list[Tensor]:
    """For each level, a matrix with one row for each direction and one column for each patch."""
    parts = []
    for batch in pixels.split(250):
        levels = laplacian_pyramid(batch.to(directions.device).permute(0, 3, 1, 2).double())
        parts.append([(directions @ _patches(level.float(), random).T).cpu() for level in levels])
    return [torch.cat(level, dim=1) for level in zip(*parts, strict=True)]


@full_float32()
def sliced_wasserstein(real: Tensor, fake: Tensor, device: torch.device) -> float:
    """100 times the mean over levels, for two equally large sets of pixels (N, side, side, 3)."""
    random = torch.Generator().manual_seed(0)
    directions = normalize(torch.randn(DIRECTIONS, 3 * PATCH**2, generator=random), dim=1).to(device)
    levels = zip(_projections(real, directions, random), _projections(fake, directions, random), strict=True)
    gaps = []
    for real_level, fake_level in levels:
        real_level.numpy().sort()
        fake_level.numpy().sort()
        gaps.append(float(real_level.sub_(fake_level).abs_().mean()))
    return 100 * sum(gaps) / len(gaps)
