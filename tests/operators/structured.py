"""Pairs of batches whose covariances are singular in the ways that real ones are."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from .cases import F64, gaussian, seeds

FLAWS = ("dead", "repeated", "summed", "sparse", "rank one", "few rows")


@dataclass
class Pair:
    """Both sides are linear in `free` numbers, so a step in those keeps the flaw, and with it the ranks."""

    seed: int
    d: int
    flaw: str
    decades: int  # between the largest and the smallest unit

    def free(self, offset=0):
        n = {"sparse": self.d // 2 + 1, "rank one": 1, "few rows": max(self.d // 2, 1)}.get(self.flaw)
        return gaussian(self.seed + offset, 2, n or 4 * self.d, self.d)

    def rows(self, free, decades=None):
        units = torch.logspace(0, -(self.decades if decades is None else decades), self.d, dtype=F64)
        x = free * units[gaussian(self.seed, self.d).argsort()]
        if self.flaw == "dead":
            return x * (1 - torch.eye(self.d)[:2, None])
        if self.flaw == "sparse":
            return x * ((self.free(7) > 0.8) | (torch.eye(*x.shape[1:]) > 0))
        if self.flaw in ("repeated", "summed"):
            last = x[..., 0] + x[..., self.d - 2] * (self.flaw == "summed")
            return torch.cat([x[..., :-1], last[..., None]], -1)
        return x

    def covariances(self, free, dtype):
        x = self.rows(free).to(dtype)
        return x.mT @ x

    def ranks(self):
        """Of A, of B, and of their product. No unit changes them."""
        x, y = self.rows(self.free(), decades=0)
        return [int(torch.linalg.matrix_rank(t, atol=1e-9)) for t in (x, y, x @ y.mT)]


def misfit(found, a):
    """The largest error in an entry of A, as a share of its two deviations. Dead variables are left out."""
    sizes = a.diagonal().double().sqrt()
    sizes[sizes == 0] = torch.inf
    return float(((found - a) / sizes / sizes[:, None]).abs().max())


def projector_rank(whitening, a):
    """The rank of W A W, which must be a projector."""
    values = torch.linalg.eigvalsh(whitening.double() @ a.double() @ whitening.double())
    assert (values - values.round().clamp(0, 1)).abs().max() <= 2e-2
    return int(values.round().sum())


def pairs(sizes):
    return st.builds(
        Pair, seeds, st.sampled_from(sizes), st.sampled_from(FLAWS), st.sampled_from([0, 0, 3, 8])
    )
