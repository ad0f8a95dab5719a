"""The map between two singular matrices from one SVD of M, where their units are not too far apart.

That SVD gives at once what `turns` and `leftover` find in steps, but has only the digits of M's norm.
"""

import torch
from torch import Tensor

from ..backends.interruptible import interruptible, qr
from ..backends.reference import Backend
from ..linalg.covariance import Factored, lifted
from ..linalg.symmetric import deviations
from ..tolerances import SVD_NOISE
from . import leftover
from .turns import Slope, rounding_noise


def transport_map(backend: Backend, x: Factored, y: Factored) -> Tensor:
    ranks, d = (x.factor.rank, y.factor.rank), x.r.shape[-1]
    size = max(int(rank.max()) for rank in ranks)
    ra, rb, places = x.r[..., :size, :], y.r[..., :size, :], torch.arange(size)
    u, values, v = _svd(ra @ rb.mT)
    left, right = (torch.nn.functional.pad(t, (0, d - size)).contiguous() for t in (u.mT, v))
    noise = rounding_noise(backend, x.factor, y.factor, Slope(left, right, values), x.values.dtype)
    kept = (values > noise.maximum(SVD_NOISE * values[..., :1]))[..., None, :]
    aligned, count = (u * kept) @ (v @ rb), torch.minimum(*ranks) - kept.sum((-2, -1))
    if (count > 0).any():
        spare = ~kept.flatten(0, -2).all(0)
        left, right = (u * ~kept)[..., spare], ((v.mT * ~kept)[..., spare]).mT @ rb
        u, _, v = _svd(left.mT @ ra @ leftover.mixing(x.values, y.values) @ right.mT)
        aligned += left @ (u * (places[: u.shape[-1]] < count[..., None, None])) @ v @ right
    rows = torch.nn.functional.pad(aligned * y.size[..., None, None], (0, 0, 0, d - size))
    return lifted(backend, x, rows, deviations(y.values), _range_projector)


def _svd(m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    u, values, v = interruptible(torch.linalg.svd, 10 * m.numel() * m.shape[-1], m)
    return u, values, v


def _range_projector(backend: Backend, r: Tensor, rank: Tensor) -> Tensor:
    size = int(rank.max())
    basis = qr(r[..., :size, :].mT)[0] * (torch.arange(size) < rank[..., None, None])
    return basis @ basis.mT
