"""Data parallelism under torchrun. In a single process, nothing here communicates."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bures_ops.distributed import global_batch
from gan.system.errors import UserError

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join torchrun's process group, if this process was started by it."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    # Flags travel by gloo, which never waits for the GPU. The timeout covers rank 0's downloads and scoring.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(hours=6))
    try:
        yield
    finally:
        dist.destroy_process_group()


def from_first(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone and give every rank its result, or its failure as a UserError."""
    if count() == 1:
        return action()
    outcome: list[Any] = [None, None]
    if index() == 0:
        try:
            outcome[0] = action()
        except (UserError, OSError) as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome, device=torch.device("cpu"))
    if outcome[1] is not None:
        raise UserError(outcome[1])
    result: T = outcome[0]
    return result


def largest(value: int) -> int:
    if count() == 1:
        return value
    shared = torch.tensor(value)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / count()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return mean(gradient)


def mean(local: Tensor) -> Tensor:
    """The differentiable mean over ranks."""
    return local if count() == 1 else _Mean.apply(local)


def mean_of_each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The mean of each tensor over ranks, in one message."""
    if count() == 1:
        return tensors
    parts = mean(torch.cat([t.reshape(-1) for t in tensors])).split([t.numel() for t in tensors])
    return [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)]


def all_rows(local: Tensor) -> Tensor:
    """Every rank's rows (axis -2), for a loss that all ranks compute alike."""
    return local if count() == 1 else global_batch("features", local, None)
