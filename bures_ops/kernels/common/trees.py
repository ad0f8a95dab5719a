"""Tensors inside the nested tuples that primitives take and return."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

META = torch.device("meta")


def mapped(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([mapped(function, branch) for branch in tree])
    return function(tree) if isinstance(tree, Tensor) else tree


def tensors_of(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple | list):
        return [t for branch in tree for t in tensors_of(branch)]
    return [tree] if isinstance(tree, Tensor) else []


def outlined(tree: Any) -> Any:
    """With meta tensors that have the same strides, and lie as far from a 16-byte boundary."""

    def outline(t: Tensor) -> Tensor:
        skipped = t.data_ptr() % 16 // t.element_size()
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        return torch.empty(skipped + span, dtype=t.dtype, device=META).as_strided(
            t.shape, t.stride(), skipped
        )

    return mapped(outline, tree)


def laid_out(like: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """An empty tensor of another shape that is transposed, or off a 16-byte boundary, if `like` is."""
    if like.dim() >= 2 and not like.is_contiguous() and like.mT.is_contiguous():
        return laid_out(like.mT, (*shape[:-2], shape[-1], shape[-2]), device).mT
    skipped = int(like.data_ptr() % 16 != 0)
    flat = torch.empty(skipped + torch.Size(shape).numel(), dtype=like.dtype, device=device)
    return flat[skipped:].view(tuple(shape))
