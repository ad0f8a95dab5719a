"""The sliced Wasserstein distance between patches of Laplacian pyramids (Karras et al. 2018)."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize, pad

from gan.metrics.precision import full_float32

SMALLEST_SIDE = 16
PATCH = 7
PATCHES_PER_IMAGE = 64
DIRECTIONS = 147
PIXELS_AT_ONCE = 1 << 16
BINS = 4_096
BIN_WIDTH = 0.006  # a standardised patch has length sqrt(147), so the bins hold every projection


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


def projections(batches: Iterable[Tensor], seed: int, device: torch.device) -> Iterator[Tensor]:
    """For a few images at a time: (levels, directions, patches). Grey counts as three equal channels."""
    directions = torch.randn(DIRECTIONS, 3 * PATCH**2, generator=torch.Generator().manual_seed(0))
    directions, random = normalize(directions, dim=1).to(device), torch.Generator().manual_seed(seed)
    for batch in batches:
        for part in batch.split(max(1, min(64, PIXELS_AT_ONCE // batch.shape[1] ** 2))):
            levels = laplacian_pyramid(part.to(device).permute(0, 3, 1, 2).expand(-1, 3, -1, -1).double())
            yield torch.stack([directions @ _patches(level.float(), random).T for level in levels])


@full_float32()
def distributions(batches: Iterable[Tensor], seed: int, device: torch.device) -> Tensor:
    """The distribution function of each level and direction, for pixels (n, side, side, 1 or 3).

    Histograms take the place of sorting, which would have to hold every patch.
    """
    counts = None
    for values in projections(batches, seed, device):
        if counts is None:
            counts = torch.zeros(*values.shape[:2], BINS, dtype=torch.int32, device=device)
        bins = (values / BIN_WIDTH + BINS // 2).round_().long()
        counts.scatter_add_(2, bins, counts.new_ones(()).expand(bins.shape))
    assert counts is not None
    totals = counts.cumsum(2)
    return totals / totals[..., -1:]


def sliced_wasserstein(first: Tensor, second: Tensor) -> float:
    """100 times the mean over levels and directions of the area between two `distributions`."""
    return 100 * BIN_WIDTH * float((first - second).abs().sum(2).mean())
