"""Where M has lost rank, A and B each have directions left over that P does not pair.

Those are perpendicular, so any pairing of them costs the same. A map needs one to reach all of B. It takes
the polar factor Q of what P leaves of Ra K Rb^T, for a fixed K that favours no direction.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.formulas import inner
from ..backends.mixing import UNIT_STRETCH, angle
from ..backends.operands import Factor
from ..backends.reference import Backend
from ..linalg.symmetric import deviations, identity
from .turns import Slope


def count(x: Factor, y: Factor, p: Tensor) -> Tensor:
    """How many pairs of directions are left over."""
    return x.rank.minimum(y.rank) - inner(p, p).round()


def mixing(a: Tensor, b: Tensor) -> Tensor:
    """K, in units that are powers of 2 near the deviations, so that it has no derivative."""
    places = torch.arange(1, a.shape[-1] + 1, dtype=torch.float64, device=a.device)
    exponents = ((UNIT_STRETCH * deviations(t.detach())).log2().round() for t in (a, b))
    first, second = (t.nan_to_num(0, 0, 0).exp2() for t in exponents)
    return angle(places[:, None], places).sin() / first[..., None] / second[..., None, :]


def unpaired(p: Tensor) -> tuple[Tensor, Tensor]:
    """The projectors on what P leaves, to its left and to its right."""
    return identity(p) - p @ p.mT, identity(p) - p.mT @ p


class Pairing(NamedTuple):
    q: Tensor
    slope: Slope
    k: Tensor
    mixed: Tensor  # Ra K Rb^T

    @classmethod
    def of(cls, ra: Tensor, rb: Tensor, k: Tensor, p: Tensor, count: Tensor) -> "Pairing":
        mixed, (left, right) = ra @ k @ rb.mT, unpaired(p)
        u, s, v = torch.linalg.svd((left @ mixed @ right).nan_to_num_(0, 0, 0))
        slope = Slope(u.mT.contiguous(), v.contiguous(), s)
        slope = slope.within(torch.arange(s.shape[-1], device=s.device) < count[..., None])
        return cls(slope.left.mT @ slope.right, slope, k, mixed)

    def pull_back(self, backend: Backend, ra: Tensor, rb: Tensor, p: Tensor, g: Tensor) -> list[Tensor]:
        """The gradients of <G, Q> for Ra, Rb and P."""
        (left, right), g = unpaired(p), self.slope.at(backend, g)
        for_mixed, for_left, for_right = left @ g @ right, g @ right @ self.mixed.mT, self.mixed.mT @ left @ g
        for_p = -(for_left + for_left.mT) @ p - p @ (for_right + for_right.mT)
        return [for_mixed @ rb @ self.k.mT, for_mixed.mT @ ra @ self.k, for_p]
