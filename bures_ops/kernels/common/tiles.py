"""Finding, loading and storing a program's tile. Offsets are 64-bit. Outside a matrix, all is zero."""

import triton
import triton.language as tl


@triton.jit
def locate(program: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """The batch entry, tile row and tile column of a program. Only a flat grid can exceed 65,535."""
    return (program // (down * across)).to(tl.int64), program // across % down, program % across


@triton.jit
def count(size: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (size - 1) // TILE + 1


@triton.jit
def aligned(size: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`size`, in a form that shows the compiler that it is a multiple of ALIGN."""
    return size // ALIGN * ALIGN


@triton.jit
def wide(scalar: tl.tensor) -> tl.tensor:
    """A float argument as float64. The interpreter would round the bare Python number to float32."""
    return tl.full((), scalar, tl.float64)


@triton.jit
def load_tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """Entries [rows, columns] of a height x width matrix, which is stored by columns if TRANSPOSED."""
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    if TRANSPOSED:
        pointers = (matrix + columns.to(tl.int64) * height)[None, :] + rows[:, None]
    else:
        pointers = (matrix + rows.to(tl.int64) * width)[:, None] + columns[None, :]
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
) -> None:
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    tl.store((matrix + rows.to(tl.int64) * width)[:, None] + columns[None, :], tile, inside)


@triton.jit
def reciprocal_or_zero(x: tl.tensor) -> tl.tensor:
    """Zero where 1 / x would overflow. A NaN stays."""
    return tl.where(x < (2.3e-308 if x.dtype == tl.float64 else 1.2e-38), 0.0, 1.0 / x)
