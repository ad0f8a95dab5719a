"""Opaque operators on lists of tensors, and derivative rules in the two forms that torch needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LIBRARY = torch.library.Library("bures", "DEF")

Kernel = Callable[..., list[Tensor]]


def define(name: str, options: str, kernel: Kernel, fake: Kernel) -> Kernel:
    """An operator with a fake and a vmap rule. It must treat leading dimensions as separate problems."""
    LIBRARY.define(f"{name}(Tensor[] tensors, {options}) -> Tensor[]")
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bures::{name}", fake, lib=LIBRARY)
    op: Kernel = getattr(torch.ops.bures, name).default

    def batched(info: Any, dims: Any, tensors: list[Tensor], *rest: Any) -> tuple[list[Tensor], list[int]]:
        stacked = [
            t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(tensors, dims[0], strict=True)
        ]
        outputs = op(stacked, *rest)
        return outputs, [0] * len(outputs)

    torch.library.register_vmap(f"bures::{name}", batched, lib=LIBRARY)
    return op


class _Options:
    """Hides the options from torch.func, which would look for tensors inside a tuple."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values

    def __iter__(self) -> Any:
        return iter(self.values)


def with_derivative(
    op: Kernel, remember: Callable[..., None], derivative: Callable[..., Any]
) -> tuple[Kernel, Kernel]:
    """`op` under a derivative rule, twice: for the Autograd key, and in the slower form torch.func needs."""

    class BuresDispatched(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: _Options, *tensors: Tensor) -> tuple[Tensor, ...]:
            with torch._C._AutoDispatchBelowAutograd():
                outputs = tuple(op(tensors, *options))
            remember(ctx, (options, *tensors), outputs)
            return outputs

        backward = staticmethod(derivative)

    class BuresTransformed(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(options: _Options, *tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(op(tensors, *options))

        setup_context = staticmethod(remember)
        backward = staticmethod(derivative)

    def through(function: type[torch.autograd.Function]) -> Kernel:
        return lambda tensors, *options: list(function.apply(_Options(options), *tensors))

    return through(BuresDispatched), through(BuresTransformed)
