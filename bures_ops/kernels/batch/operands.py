"""The unit rows, times LIFT, as operands of the long products. float32 operands take no float64 arithmetic.

A column's mean is subtracted in two float32 parts, so that a large offset costs no digits above the
subnormal range, and at half size, so that no difference overflows. A row's scale comes as two factors, since
it may lie outside float32's range.
"""

import triton
import triton.language as tl

from ..common.binary import apart, bits_of, two_factors
from ..common.products import LIFT
from ..common.tiles import load_tile, reciprocal_or_zero, wide
from .rows import Rows, scaled_tile, unit_scales


@triton.jit
def overall_scale(x: Rows, entry: tl.tensor) -> tl.tensor:
    """The part of `operand_scales` that all rows share. It is float64 work, so it stays outside loops."""
    return reciprocal_or_zero(tl.sqrt(tl.load(x.trace + entry))) * (2 * LIFT)


@triton.jit
def operand_scales(
    x: Rows, entry: tl.tensor, rows: tl.tensor, overall: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """`unit_scales`, in the form that `operand` takes."""
    if tl.float64 == DTYPE:
        first = unit_scales(x, entry, rows)
        second = tl.full(rows.shape, LIFT, DTYPE)
    else:
        norms, eps = bits_of(tl.load(x.norms + entry * x.n + rows, rows < x.n, 0.0)), bits_of(wide(x.eps))
        length, _, length_exponent = apart(tl.where(eps == 0, bits_of(wide(1.0)), tl.maximum(norms, eps)))
        size, _, size_exponent = apart(bits_of(overall))
        first, second = two_factors(size_exponent - length_exponent)
        second *= tl.where((norms == 0) | (bits_of(overall) == 0), 0.0, tl.div_rn(size, length))
    return first, second


@triton.jit
def operand(
    x: Rows, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, d: tl.tensor, scales: tl.tuple
) -> tl.tensor:
    first, second = scales
    if first.dtype == tl.float64:
        tile = scaled_tile(x, entry, rows, columns, d, first * second)
    else:
        high, low, exponent = apart(bits_of(tl.load(x.mean + entry * d + columns, columns < d, 0.0)))
        up, further = two_factors(exponent - 1)
        tile = 0.5 * load_tile(x.data + entry * x.n * d, rows, columns, x.n, d)
        tile = (tile - (high * up * further)[None, :]) - (low * up * further)[None, :]
        tile = tile * first[:, None] * second[:, None]
    return tile
