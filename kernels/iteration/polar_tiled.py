"""Newton-Schulz for matrices that do not fit one program.

A step is G = X X^T, H = a + b G + c G^2 and X <- H X, with the polynomial in the products' epilogues.
Cost: 1 launch, and 3 a step (2 for a cubic step, whose H needs no G^2).
"""

import torch
from torch import Tensor

from ..common import tuning
from ..common.launch import bind, launch
from . import polar_steps
from .planes import new_planes
from .polar_steps import Wide
from .steps import Steps

PLAIN, MEASURE, RESCALE = range(3)  # the roles of `symmetric_step`


def polar_tiled(m: Tensor, schedule: Steps) -> Tensor:
    height, width = m.shape[-2:]
    shape = (height, width, width, 1) if height <= width else (width, height, 1, width)
    p = Wide(m.new_empty(m.shape), *shape)
    config = tuning.iteration(m.dtype)
    entries, tile = m.numel() // (height * width), config.tiles["TILE"]
    down, across = config.count("TILE", p.short), config.count("TILE", p.long)
    x, spare, g, h = (new_planes(m, entries, down, size, tile) for size in (across, across, down, down))
    squares = m.new_empty((entries, down, down), dtype=torch.float64)
    busy = m.new_empty(entries, dtype=torch.int32)

    packers = min(down * across, tuning.PACK_PROGRAMS)
    launch(polar_steps.pack, tuning.PACK, entries * packers, Wide(m, *shape), x, busy, packers)
    symmetric = bind(
        polar_steps.symmetric_step, config, x, g, busy, squares, PLAIN, 0.0, 0.0, 0.0, ALIGN=tuning.VECTOR
    )
    update = bind(polar_steps.update, config, h, x, spare, p, busy, squares, 0.0, 0, ALIGN=tuning.VECTOR)
    square_tiles, tiles = entries * down * down, entries * down * across
    for step, (a, b, c) in enumerate(schedule):
        # X starts with entries up to 1, and this keeps the first G's there. Then |G|_F sets the scale.
        first_gain = 1 / p.long if step == 0 else 0.0
        if step == 0 or c != 0:
            symmetric(
                square_tiles,
                x,
                g,
                busy,
                squares,
                MEASURE if step == 0 else PLAIN,
                0.0,
                0.0,
                first_gain or 1.0,
            )
            symmetric(square_tiles, g, h, busy, squares, RESCALE if step == 0 else PLAIN, a, b, c)
        else:
            symmetric(square_tiles, x, h, busy, squares, PLAIN, a, 0.0, b)
        update(tiles, h, x, spare, p, busy, squares, first_gain, int(step == len(schedule) - 1))
        x, spare = spare, x
    result: Tensor = p.data
    return result
