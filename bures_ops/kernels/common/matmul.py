"""Batched products with a float32 result that neither autocast nor the TF32 switches can reach.

Tiling: a program makes one TILE x TILE tile. Cost: 2 n k m flops, three times over in TF32 for float32
operands.
"""

from itertools import compress

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tuning
from .launch import launch
from .products import product_tile
from .tiles import count, locate, store_tile


def layout(a: Tensor, b: Tensor) -> tuple[bool, bool] | None:
    """Which operands are `.mT` views; None if no kernel is built for this pair."""
    transposed = not a.is_contiguous(), not b.is_contiguous()
    if a.dtype != b.dtype or all(transposed) or (a.dtype == torch.float64 and transposed != (False, True)):
        return None
    is_view = all(t.mT.is_contiguous() for t in compress((a, b), transposed))
    return transposed if is_view else None


def matmul(a: Tensor, b: Tensor, transposed: tuple[bool, bool]) -> Tensor:
    (n, k), m = a.shape[-2:], b.shape[-1]
    out = a.new_empty((*a.shape[:-1], m), dtype=torch.float32)
    config = tuning.product(a.dtype, max(n, m))
    programs = out.numel() // (n * m) * config.count("TILE", n) * config.count("TILE", m)
    launch(
        _matmul, config, programs, a, b, out, n, k, m, A_TRANSPOSED=transposed[0], B_TRANSPOSED=transposed[1]
    )
    return out


@triton.jit
def _matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    m: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
) -> None:
    entry, i, j = locate(tl.program_id(0), count(n, TILE), count(m, TILE))
    rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    a, b = a + entry * n * k, b + entry * k * m
    tile = product_tile(a, b, rows, columns, (n, k, m), DEPTH, A_TRANSPOSED, B_TRANSPOSED)
    store_tile(out + entry * n * m, rows, columns, n, m, tile)
