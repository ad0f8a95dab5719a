"""Newton-Schulz for matrices that do not fit one program.

A step is G = X X^T, H = a + b G + c G^2 and X <- H X, with the polynomial in the products' epilogues.
Cost: 1 launch, and 3 a step (2 for a cubic step, whose H needs no G^2). Where launches and not products set
the time, `polar_strips` takes 2 launches, and 1 a step.
"""

import torch
from torch import Tensor

from ..common import tuning
from ..common.launch import bind, launch
from . import polar_steps
from .planes import new_planes
from .polar_steps import Wide
from .polar_strips import strip_step
from .steps import Steps

PLAIN, MEASURE, RESCALE = range(3)  # the roles of `symmetric_step`


def polar_tiled(m: Tensor, schedule: Steps) -> Tensor:
    height, width = m.shape[-2:]
    shape = (height, width, width, 1) if height <= width else (width, height, 1, width)
    p = Wide(m.new_empty(m.shape), *shape)
    entries = m.numel() // (height * width)
    config, strips = tuning.iteration(m.dtype), tuning.polar_strips(m.dtype, entries, *shape[:2], m.device)
    padded = (p.short, p.long) if strips is None else (strips.tiles["HEIGHT"], strips.tiles["LENGTH"])
    (down, across), tile = (config.count("TILE", size) for size in padded), config.tiles["TILE"]
    x, spare, g = (new_planes(m, entries, down, size, tile) for size in (across, across, down))
    squares = m.new_empty((entries, down, down), dtype=torch.float64)
    busy = m.new_empty(entries, dtype=torch.int32)

    packers = min(down * across, tuning.PACK_PROGRAMS)
    launch(polar_steps.pack, tuning.PACK, entries * packers, Wide(m, *shape), x, busy, packers)
    symmetric = bind(
        polar_steps.symmetric_step, config, x, g, busy, squares, PLAIN, 0.0, 0.0, 0.0, ALIGN=tuning.VECTOR
    )
    square_tiles, tiles = entries * down * down, entries * down * across
    # X starts with entries up to 1, and this keeps the first G's there. Then |G|_F sets the scale.
    symmetric(square_tiles, x, g, busy, squares, MEASURE, 0.0, 0.0, 1 / p.long)
    if strips is None:
        h = new_planes(m, entries, down, down, tile)
        update = bind(polar_steps.update, config, h, x, spare, p, busy, squares, 0.0, 0, ALIGN=tuning.VECTOR)
    for step, (a, b, c) in enumerate(schedule):
        ending = p, busy, squares, 1 / p.long if step == 0 else 0.0, int(step == len(schedule) - 1)
        if strips is not None:
            programs = entries * strips.count("WIDTH", config.count("TILE", p.long) * tile)
            launch(strip_step, strips, programs, x, spare, *ending, a, b, c / b, ALIGN=tuning.VECTOR)
        else:
            if step == 0:
                symmetric(square_tiles, g, h, busy, squares, RESCALE, a, b, c)
            elif c == 0:
                symmetric(square_tiles, x, h, busy, squares, PLAIN, a, 0.0, b)
            else:
                symmetric(square_tiles, x, g, busy, squares, PLAIN, 0.0, 0.0, 1.0)
                symmetric(square_tiles, g, h, busy, squares, PLAIN, a, b, c)
            update(tiles, h, x, spare, *ending)
        x, spare = spare, x
    result: Tensor = p.data
    return result
