"""Products on tensor cores at the operands' own precision.

A bare float32 `tl.dot` keeps 11 bits. Here each operand is split into two 11-bit parts, and three of the four
partial products are summed, small ones first. Tensor cores truncate as they accumulate, so callers add the
results for a long reduction themselves, outside `tl.dot`. float64 needs no split.
"""

import triton
import triton.language as tl

from .tiles import load_tile

# Operands of `bounded_dot` are multiplied by this. Entries up to 15 still fit float16, and the low parts lose
# only what lies below 1e-11 to its subnormal range.
LIFT = tl.constexpr(4096.0)


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def dot_of_parts(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    small = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), input_precision="tf32")
    return tl.dot(a_high, b_high, small, input_precision="tf32")


@triton.jit
def bounded_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A B in float16 parts, for operands that carry the factor LIFT."""
    if a.dtype == tl.float64:
        product = tl.dot(a, b, out_dtype=tl.float64)
    else:
        a_high, a_low = halves(a)
        b_high, b_low = halves(b)
        product = dot_of_parts(a_high, a_low, b_high, b_low)
    return product


@triton.jit
def any_scale_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A B in TF32 parts, which have float32's range and half the speed of float16 ones."""
    if a.dtype == tl.float64:
        product = tl.dot(a, b, out_dtype=tl.float64)
    else:
        a_high, b_high = _nearest_tf32(a), _nearest_tf32(b)
        product = dot_of_parts(a_high, a - a_high, b_high, b - b_high)
    return product


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)


@triton.jit
def product_tile(
    a: tl.tensor,
    b: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    DEPTH: tl.constexpr,
    A_TRANSPOSED: tl.constexpr = False,
    B_TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """Entries [rows, columns] of A B, in B's dtype. With shape = (n, k, m), A is n x k and B is k x m."""
    n, k, m = shape
    total = tl.full((rows.shape[0], columns.shape[0]), 0, b.dtype.element_ty)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = load_tile(a, rows, inner, n, k, A_TRANSPOSED).to(total.dtype)
        total += any_scale_dot(left, load_tile(b, inner, columns, k, m, B_TRANSPOSED))
    return total
