"""The general route for those of a distance's broadcast pairs that a kernel refused, and for no others."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..backends.plans import Plan
from .blocks import per_block
from .route import Route, Task, Tensors

# Each refused pair factors both its matrices. Above this share of the pairs, factoring each once is quicker.
MOST_REFUSED = 0.25


def mend_values(task: Task, general: Route, result: Tensor, inputs: Tensors) -> bool:
    """Replaces each NaN of the result, and says whether it did."""
    if (places := _few(task, result)) is None:
        return False
    for index, pairs in _blocks(places, result.shape, inputs):
        result[index] = general.forward(task.keeping(False), pairs)[0]
    return True


def fill_gradients(
    task: Task, general: Route, plan: Plan, upstream: Tensor, inputs: Tensors, room: Sequence[Tensor | None]
) -> bool:
    """Fills the room by a card's kernel, and adds what that left out. Says whether it did."""
    sides = [(side, total) for side, total in enumerate(room) if total is not None]
    marks = upstream.new_empty(len(sides), *upstream.shape)
    if not plan.backward(upstream, inputs, upstream.new_empty(0), [*room, marks]):
        return True
    if (places := _few(task, marks)) is None:
        return False
    for number, (side, total) in enumerate(sides):
        told = task._replace(needs=(side == 0, side == 1)).keeping(True)
        for index, pairs in _blocks(places[places[:, 0] == number, 1:], upstream.shape, inputs):
            own = tuple(i % size for i, size in zip(index, total.shape, strict=False))
            total.index_put_(own, general.with_gradients(told, upstream[index], *pairs)[1], accumulate=True)
    return True


def _few(task: Task, marked: Tensor) -> Tensor | None:
    """Where it holds NaN, unless that is in too many places or cannot be seen."""
    if not task.backend.can_look(marked):
        return None
    is_refused = marked.isnan()
    return is_refused.nonzero() if int(is_refused.count_nonzero()) <= MOST_REFUSED * marked.numel() else None


def _blocks(
    places: Tensor, shape: torch.Size, inputs: Tensors
) -> Iterator[tuple[tuple[Tensor, ...], Tensors]]:
    d = inputs[0].shape[-1]
    for block in places.split(per_block(4 * d * d)) if len(places) else ():
        index = block.unbind(-1)
        yield index, [t.expand(*shape, d, d)[index].contiguous() for t in inputs]
