"""A prepared batch inside a kernel. Its rows are centred and scaled as they are loaded, never stored."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.tiles import load_tile, reciprocal_or_zero, wide


class Rows(NamedTuple):
    """One side as a kernel argument. The fields are tensors and numbers outside, and Triton's own inside."""

    data: Any  # (..., n, d)
    mean: Any  # (..., d), float64, from the origin of `Batch`
    norms: Any  # (..., n), float64: the lengths of the centred rows
    trace: Any  # (...), float64
    n: Any
    center: Any  # 0 or 1
    eps: Any  # 0.0: rows are not normalised
    weight: Any


@triton.jit
def size_of(x: Rows, entry: tl.tensor) -> tl.tensor:
    """The root of this side's trace term."""
    return tl.sqrt(wide(x.weight) * tl.load(x.trace + entry))


@triton.jit
def row_scales(norms: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """What turns centred rows into prepared ones."""
    return tl.where(eps == 0, 1.0, tl.where(norms == 0, 0.0, 1.0 / tl.maximum(norms, eps)))


@triton.jit
def unit_scales(x: Rows, entry: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """What turns centred rows into unit rows, of Frobenius norm 1 together. Zero past the last row."""
    norms = tl.load(x.norms + entry * x.n + rows, rows < x.n, 0.0)
    overall = reciprocal_or_zero(tl.sqrt(tl.load(x.trace + entry)))
    return tl.where(norms == 0, 0.0, row_scales(norms, wide(x.eps)) * overall)


@triton.jit
def from_origin(x: Rows, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Entries in float64, less the origin that their mean is measured from."""
    data = x.data + entry * x.n * d
    values = load_tile(data, rows, columns, x.n, d).to(tl.float64)
    if data.dtype.element_ty == tl.float64:
        values -= tl.load(data + columns, (columns < d) & (x.center != 0), 0.0)[None, :]
    return values


@triton.jit
def scaled_tile(
    x: Rows, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, d: tl.tensor, scales: tl.tensor
) -> tl.tensor:
    """Centred entries times their row's scale, in float64, so that a large offset costs no digits."""
    values = from_origin(x, entry, rows, columns, d)
    mean = tl.load(x.mean + entry * d + columns, columns < d, 0.0)
    return (values - mean[None, :]) * scales[:, None]
