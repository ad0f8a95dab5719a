"""Joining the ranks' shards into the global batch under torch.distributed."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .ops import checks, compat

# Shapes travel in a record of fixed size, so that ranks which disagree get an error and not a hang.
MOST_DIMENSIONS = 8


def has_ranks() -> bool:
    """Without a process group, a process is the only rank and nothing communicates."""
    return dist.is_available() and dist.is_initialized()


def collective_device(group: "dist.ProcessGroup | None") -> torch.device:
    """A device that the group can communicate from: the CPU if it can, as that needs no `set_device`."""
    types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in types else types[0])


def gather_shapes(
    numbers: Sequence[int], device: torch.device, group: "dist.ProcessGroup | None"
) -> list[list[int]]:
    """Every rank's `numbers`, in rank order. Reading them waits for `device`."""
    mine = torch.tensor(numbers, dtype=torch.int64, device=device)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group=group)
    records: list[list[int]] = torch.stack(everyone).tolist()
    return records


@compat.not_compiled
def global_batch(name: str, shard: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """All ranks' rows in rank order, differentiable for this rank's. Shards may be uneven or empty."""
    shard = checks.computable(name, shard)
    sizes = [*shard.shape, *[0] * MOST_DIMENSIONS][:MOST_DIMENSIONS]
    # By the CPU if the group can, so that no step waits for the GPU. Otherwise the shard names the card.
    device = collective_device(group)
    device = device if device.type == "cpu" else shard.device
    records = gather_shapes([shard.element_size(), shard.dim(), *sizes], device, group)
    shapes = [tuple(record[2 : 2 + record[1]]) for record in records]
    if any(not 2 <= record[1] <= MOST_DIMENSIONS for record in records):
        raise ValueError(f"{name} must have 2 to {MOST_DIMENSIONS} dimensions on every rank, got {shapes}")
    if len({(*shape[:-2], shape[-1]) for shape in shapes}) > 1:
        raise ValueError(f"{name} may differ between ranks only in its number of rows, got {shapes}")
    if len({record[0] for record in records}) > 1:
        raise TypeError(f"{name} must be float64 on every rank or on none")
    rows = [shape[-2] for shape in shapes]
    padded = torch.nn.functional.pad(shard.detach(), (0, 0, 0, max(rows) - shard.shape[-2])).contiguous()
    everyone = [torch.empty_like(padded) for _ in rows]
    dist.all_gather(everyone, padded, group=group)
    parts = [part[..., :count, :] for part, count in zip(everyone, rows, strict=True)]
    parts[dist.get_rank(group)] = _ScaleGradient.apply(shard, len(rows))
    return torch.cat(parts, -2)


class _ScaleGradient(torch.autograd.Function):
    """Each rank differentiates the global loss for its own rows. The parts add up, but DDP averages."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return shard.view_as(shard)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream * ctx.ranks, None
