"""float64 numbers taken apart with integers, for loops that must do no float64 arithmetic.

Consumer cards run that at 1/64 of float32's rate. A number's exponent may lie outside float32's range.
"""

import triton
import triton.language as tl


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    """As integers, non-negative numbers keep their order."""
    return x.to(tl.int64, bitcast=True)


@triton.jit
def apart(bits: tl.tensor) -> tl.tuple:
    """(high + low) 2^exponent: `high` is the nearest float32, of size 1 to 2. Zero comes out as 2^-1023."""
    digits = (bits & (2**52 - 1)) + 2**52
    leading = (digits + 2**28) >> 29
    sign = tl.where(bits < 0, -1.0, 1.0)
    high = leading.to(tl.int32).to(tl.float32) * (sign * 2.0**-23)
    low = (digits - (leading << 29)).to(tl.int32).to(tl.float32) * (sign * 2.0**-52)
    return high, low, ((bits >> 52).to(tl.int32) & 2047) - 1023


@triton.jit
def two_factors(exponent: tl.tensor) -> tl.tuple:
    """float32 powers of two whose product is 2^exponent, or as near as they reach."""
    exponent = tl.minimum(tl.maximum(exponent, -252), 252)
    half = exponent >> 1
    return _power_of_two(half), _power_of_two(exponent - half)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)
