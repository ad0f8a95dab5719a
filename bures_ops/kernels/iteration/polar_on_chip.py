"""The whole Newton-Schulz iteration in one program, which reads M once and writes P once.

Tiling: X is one SIZE x SIZE tile, padded with zeros. A step is X <- (q + c (X X^T + p)^2) X: with the square
completed, only two tiles are alive at a time, which is what lets 128 x 128 stay in registers.
A float64 matrix of zeros takes no step.
Cost: 6 SIZE^3 flops a step, three times over in float16; 1 launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import launch
from ..common.products import LIFT, bounded_dot
from ..common.tiles import load_tile, reciprocal_or_zero
from ..common.tuning import Config
from .steps import Steps, coefficients, completed_squares


def polar_on_chip(m: Tensor, schedule: Steps, config: Config) -> Tensor:
    p = m.new_empty(m.shape)
    height, width = m.shape[-2:]
    entries = m.numel() // (height * width)
    launch(_polar_on_chip, config, entries, m, p, height, width, STEPS=completed_squares(schedule))
    return p


@triton.jit
def _polar_on_chip(
    m: tl.tensor, out: tl.tensor, height: tl.tensor, width: tl.tensor, SIZE: tl.constexpr, STEPS: tl.constexpr
) -> None:
    first, i = tl.program_id(0).to(tl.int64) * height * width, tl.arange(0, SIZE)
    x = load_tile(m + first, i, i, height, width)
    scale = reciprocal_or_zero(tl.max(tl.abs(x)))
    x = x * scale * LIFT
    diagonal = i[:, None] == i[None, :]
    steps = len(STEPS) // 3
    if x.dtype == tl.float64:  # only this dtype goes in rounds, and float32 has no register to spare
        steps = tl.where(scale == 0, 0, steps)
    for step in range(steps):
        q, p, c = coefficients(STEPS, step, x.dtype)
        g = bounded_dot(x, tl.trans(x))
        shrink, gain = tl.full((), 1 / LIFT, x.dtype), tl.full((), 1 / LIFT, x.dtype)
        if step == 0:  # divide X by the root of |G|_F, which bounds its top singular value
            shrink = reciprocal_or_zero(tl.sqrt(tl.sum(g * g))) * LIFT
            gain = tl.sqrt(shrink * (1 / LIFT))
        h = g * shrink
        if c == 0:
            h *= p
        else:
            h = tl.where(diagonal, h + p * LIFT, h)
            h = bounded_dot(h, h) * (c * (1 / LIFT))
        x = bounded_dot(tl.where(diagonal, h + q * LIFT, h), x) * gain
    # Not `store_tile`: the compiler would keep the load's offsets alive for it through the loop, and spill.
    inside = (i[:, None] < height) & (i[None, :] < width)
    tl.store(out + first + (i[:, None] * width + i[None, :]), x * (1 / LIFT), inside)
