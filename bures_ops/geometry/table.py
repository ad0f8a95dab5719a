"""The distances among one stack of covariances. Each matrix is factored once, and each pair meets once."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..backends.plans import Plan
from ..linalg import refused
from ..linalg.blocks import blocks, per_block
from ..linalg.covariance import COVARIANCES, Factored, Options, factored
from ..linalg.route import Route, Spec, Task, Tensors, specs_of
from ..linalg.shortcut import Shortcut
from ..linalg.symmetric import diagonal
from .definite import ON_CARD

# A CPU's kernel takes strips of rows, which overlap the diagonal. A strip's call is worth this many pairs.
PAIRS_PER_CALL = 2000
_planned = functools.lru_cache(maxsize=256)(Shortcut(COVARIANCES).planned)


class Table(Route):
    """From (..., p, d, d) to (..., p, p). Nothing is kept, so backward meets the pairs again."""

    name, operator, inputs, state = "table", "pairwise", ("a",), ()

    def fitting(self, inputs: Sequence[Spec]) -> list[Spec]:
        if len(inputs[0].shape) < 3:
            raise ValueError(f"a table needs a stack of matrices, got shape {tuple(inputs[0].shape)}")
        return super().fitting(inputs)

    def layout(self, inputs: Sequence[Spec], options: Options) -> list[Spec]:
        ((shape, dtype),) = inputs
        return [Spec((*shape[:-2], shape[-3]), dtype)]

    def forward(self, task: Task, inputs: Tensors) -> Tensors:
        (a,), task, p = inputs, task.keeping(False), inputs[0].shape[-3]
        if (plan := _at_once(task, Spec(a.shape, a.dtype))) is not None:
            upper = a.new_empty((*a.shape[:-2], p))
            sides: Tensors = a.unsqueeze(-3), a.unsqueeze(-4)
            is_refused = plan.forward(sides, upper, a.new_empty(0))
            upper.triu_(1)
            if not is_refused or refused.mend_values(task, COVARIANCES, upper, sides):
                return [(upper + upper.mT).contiguous()]
        table = a.new_zeros((*a.shape[:-2], p))
        if plan is None and task.kernel is not None:
            for rows, sides, shortcut in _strips(task, a):
                strip = shortcut.forward(task, sides)[0].triu_(1)
                table[..., rows, rows.start :] = strip
                table[..., rows.start :, rows] += strip.mT
            return [table]
        cells = table.view(-1, p)
        for i, j, x, y in _pairs(factored(task.backend, a.flatten(0, -3)), p):
            cells[i, j % p] = cells[j, i % p] = COVARIANCES.meet(task, x, y)[0]
        return [table]

    def backward(self, task: Task, upstream: Tensor, inputs: Tensors, state: Tensors) -> Tensors:
        (a,), task, (p, d) = inputs, task._replace(needs=(True, True)).keeping(False), inputs[0].shape[-3:-1]
        if (plan := _at_once(task, Spec(a.shape, a.dtype))) is not None:
            total, both_ways = torch.empty_like(a), (upstream + upstream.mT).contiguous()
            diagonal(both_ways).zero_()
            sides: Tensors = a.unsqueeze(-3), a.unsqueeze(-4)
            room = [total.unsqueeze(-3), None]
            if refused.fill_gradients(task, COVARIANCES, plan, both_ways, sides, room):
                return [total]
        elif task.kernel is not None:
            total, nothing = torch.zeros_like(a), [a.new_empty(0, dtype=torch.float64)]
            for rows, sides, shortcut in _strips(task, a):
                strip = upstream[..., rows, rows.start :] + upstream[..., rows.start :, rows].mT
                for_rows, for_columns = shortcut.backward(task, strip.triu_(1).contiguous(), sides, nothing)
                total[..., rows, :, :] += for_rows.squeeze(-3)
                total[..., rows.start :, :, :] += for_columns.squeeze(-4)
            return [total]
        stack, cells = factored(task.backend, a.flatten(0, -3)), upstream.view(-1, p)
        total = stack.r.new_zeros(len(cells), d + 1, d)
        for i, j, x, y in _pairs(stack, p):
            kept = COVARIANCES.meet(task.keeping(True), x, y)[1:]
            for_x, for_y = COVARIANCES.slopes(task, cells[i, j % p] + cells[j, i % p], x, y, *kept)
            total.index_put_((i,), for_x, accumulate=True).index_put_((j,), for_y, accumulate=True)
        return [COVARIANCES.gradients(task, [stack], [total])[0].view_as(a)]


@functools.lru_cache(maxsize=256)
def _at_once(task: Task, a: Spec) -> Plan | None:
    """A GPU's kernel takes the whole table in one launch."""
    *stacks, p, d, _ = a.shape
    if task.kernel not in ON_CARD or p == 1:
        return None
    sides = [a._replace(shape=(*stacks, *pairs, d, d)) for pairs in ((p, 1), (1, p))]
    return task.plan(COVARIANCES.problem(sides, task.options)._replace(is_table=True))


def _strips(task: Task, a: Tensor) -> Iterator[tuple[slice, Tensors, Shortcut]]:
    """The matrices of some rows, beside all those from the first of them on."""
    stacks, p = a.shape[:-3].numel(), a.shape[-3]
    height = min(math.isqrt(2 * PAIRS_PER_CALL // stacks), per_block(4 * stacks * p))
    for (rows,) in blocks([p - 1], height):
        sides = [a[..., rows, None, :, :].contiguous(), a[..., None, rows.start :, :, :].contiguous()]
        yield rows, sides, _planned(task, tuple(specs_of(sides)))


def _pairs(sides: Factored, p: int) -> Iterator[tuple[Tensor, Tensor, Factored, Factored]]:
    """Blocks of the pairs within each run of p matrices: both indices, then both sides.

    With the run in a ring, each matrix meets those up to half way round, so the pairs need no list.
    """
    each = p * (p - 1) // 2
    elements = (16 if sides.r.is_cpu else 4) * sides.r[0].numel()  # a CPU's copies should stay in its cache
    for (block,) in blocks([len(sides.r) // p * each], per_block(elements)):
        numbers = torch.arange(block.start, block.stop, device=sides.r.device)
        run, within = numbers // each * p, numbers % each
        i, j = run + within % p, run + (within % p + within // p + 1) % p
        x, y = (Factored(*(t.index_select(0, index) for t in sides)) for index in (i, j))
        yield i, j, x, y


TABLE = Table()
