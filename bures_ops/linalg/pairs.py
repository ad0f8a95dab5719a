"""Routes for a distance: each side is described once, however many pairs it is in, and then pairs meet."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .blocks import blockwise, joint
from .route import Route, Spec, Task, Tensors, specs_of

# Broadcast pairs keep what backward needs of them up to this many elements.
KEPT_ELEMENTS = 2**23


def are_matched(x: Tensor, y: Tensor) -> bool:
    """Whether the problems pair off one to one."""
    return x.ndim == 2 or x.shape[:-2] == y.shape[:-2]


class PairRoute(Route):
    """`Side` is a named tuple that begins with its input, `values`. `kept` names the matrices of a pair.

    With `options.keeps` false, those are stored empty and `backward` makes them again.
    """

    inputs, gives_numbers = ("x", "y"), True
    Side: Any
    kept: tuple[str, ...] = ("p",)

    def __init__(self) -> None:
        fields = self.Side._fields[1:]
        self.state = (*(f"{side}_{name}" for side in self.inputs for name in fields), *self.kept)

    @abstractmethod
    def side_layout(self, values: Spec) -> list[Spec]:
        """The fields of a side, after `values`."""

    def kept_shape(self, x: Spec, y: Spec) -> tuple[int, int]:
        return x.shape[-1], x.shape[-1]

    @abstractmethod
    def describe(self, task: Task, x: Tensor, y: Tensor) -> tuple[Any, Any]:
        """Both sides. Their leading dimensions may differ."""

    @abstractmethod
    def meet(self, task: Task, x: Any, y: Any) -> Tensors:
        """The distances of sides with the same leading dimensions, then what is kept if `options.keeps`."""

    @abstractmethod
    def slopes(self, task: Task, upstream: Tensor, x: Any, y: Any, *kept: Tensor) -> Tensors:
        """For each side that the task needs, a term that adds up over pairs."""

    def gradients(self, task: Task, sides: Sequence[Any], slopes: Tensors) -> Tensors:
        """The gradients of those sides, from the sums of their slopes."""
        return slopes

    def keeps_state(self, inputs: Sequence[Spec], wanted: bool) -> bool:
        """Without broadcasting, what is kept is no larger than the inputs."""
        x, y = inputs
        if not wanted or x.shape[:-2] == y.shape[:-2]:
            return wanted
        pairs = math.prod(map(torch.sym_max, x.shape[:-2], y.shape[:-2]))
        return bool(pairs * len(self.kept) * math.prod(self.kept_shape(x, y)) <= KEPT_ELEMENTS)

    def layout(self, inputs: Sequence[Spec], options: Any) -> list[Spec]:
        x, y = inputs
        pairs = tuple(torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]))
        kept = Spec((*pairs, *(self.kept_shape(x, y) if options.keeps else (0, 0))), x.dtype)
        return [Spec(pairs, x.dtype), *self.side_layout(x), *self.side_layout(y), *[kept] * len(self.kept)]

    def forward(self, task: Task, inputs: Tensors) -> Tensors:
        def meet(*fields: Tensor) -> Tensors:
            return self.meet(task, *self._sides(fields)[:2])[: None if task.options.keeps else 1]

        x, y = self.describe(task, *inputs)
        pairs = joint(x.values.shape[:-2], y.values.shape[:-2])
        value, *kept = blockwise(meet, pairs, self._elements(x, y), (*x, *y))
        return [value, *x[1:], *y[1:], *(kept or [value.new_empty(*pairs, 0, 0) for _ in self.kept])]

    def backward(self, task: Task, upstream: Tensor, inputs: Tensors, state: Tensors) -> Tensors:
        def slopes(upstream: Tensor, *fields: Tensor) -> Tensors:
            x, y, kept = self._sides(fields)
            return self.slopes(task, upstream, x, y, *(kept or self.meet(task.keeping(True), x, y)[1:]))

        count = len(self.Side._fields) - 1
        x, y, kept = self._sides([inputs[0], *state[:count], inputs[1], *state[count:]])
        given, sides = (upstream, *x, *y, *kept * task.options.keeps), list(compress((x, y), task.needs))
        leading = [side.values.shape[:-2] for side in sides]
        sums = blockwise(slopes, upstream.shape, self._elements(x, y), given, leading)
        return self.gradients(task, sides, sums)

    def _sides(self, fields: Tensors) -> tuple[Any, Any, list[Tensor]]:
        count = len(self.Side._fields)
        return self.Side(*fields[:count]), self.Side(*fields[count : 2 * count]), list(fields[2 * count :])

    def _elements(self, x: Any, y: Any) -> int:
        """What a pair's copies hold. Matched sides are not copied, and go as one block."""
        if are_matched(x.values, y.values):
            return 0
        own = sum(math.prod(t.shape[x.values.dim() - 2 :]) for t in (*x, *y))
        return own + math.prod(self.kept_shape(*specs_of([x.values, y.values])))
