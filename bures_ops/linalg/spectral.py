"""The roots of a large matrix by a float64 eigendecomposition, which is quicker than the iteration on a CPU.

The rank still comes from the factor, so the size of a matrix never changes it. An eigensolver is accurate
only relative to the largest eigenvalue. Where that is not enough, the root is iterated after all, and the
eigenvectors for the gradient come from the root.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interruptible import interruptible
from ..backends.operands import Factor
from ..backends.reference import Backend
from ..backends.scaling import reciprocal_or_zero
from .factor import factor_matrix
from .roots import Options, RootRoute, cut_share, inverse_root_of, root_of
from .route import Spec
from .symmetric import diagonal, symmetric_part

# An eigenvalue above this share of the largest has five digits or more.
TRUSTED = 1e-11


class Eigenbasis(NamedTuple):
    result: Tensor
    vectors: Tensor  # as rows
    spectrum: Tensor  # the result's eigenvalues, which are zero past the rank
    dropped: Tensor  # the eigenvalues of A past the rank
    threshold: Tensor  # wide, as in `InverseState`


class Spectral(RootRoute):
    state = Eigenbasis._fields[1:]

    def __init__(self, inverse: bool) -> None:
        self.inverse, self.name = inverse, "inverse_root_spectral" if inverse else "root_spectral"

    def layout(self, inputs: Sequence[Spec], wide: torch.dtype, options: Options) -> list[Spec]:
        (a,) = inputs
        return [a, a, a.each(a.shape[-1]), a.each(a.shape[-1]), a.each(dtype=wide)]

    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Options) -> list[Tensor]:
        (a,) = inputs
        factor, definite = factor_matrix(backend, a, self.inverse)
        r, rank, nan_if_refused = factor.r, factor.rank, 0 * factor.r[..., 0, :1]
        if self.inverse:
            share = cut_share(a, definite, options.rtol)
            values, vectors = eigenpairs(symmetric_part(a.to(r.dtype)))
            threshold = share * values[..., -1]
            kept = torch.where(share[..., None] > 0, values > threshold[..., None], among_last(rank, values))
        else:
            values, vectors = eigenpairs(backend.matmul(r.mT, r, r.dtype))
            share = threshold = torch.zeros_like(values[..., 0])
            kept = among_last(rank, values)
        spectrum = torch.where(kept, values.rsqrt() if self.inverse else values.sqrt(), 0) + nan_if_refused
        if self.inverse:
            threshold = threshold.maximum(reciprocal_or_zero(spectrum.amax(-1)).square() / 2)
        vectors, spectrum, dropped = (t.to(a.dtype) for t in (vectors, spectrum, values * ~kept))
        result = symmetric_part(backend.matmul(vectors.mT, vectors * spectrum[..., None], a.dtype))

        faint = values < TRUSTED * values[..., -1:]
        doubtful = (faint & kept).any(-1) | (
            (faint & among_last(rank, values)).any(-1) & definite & (share < TRUSTED)
        )

        def iterate(a: Tensor, r: Tensor, pivots: Tensor, share: Tensor) -> Eigenbasis:
            return self._iterated(backend, a, Factor(r, pivots), share)

        found = Eigenbasis(result, vectors, spectrum, dropped, threshold)
        return [t.contiguous() for t in backend.amend(doubtful, found, iterate, a, *factor, share)]

    def _iterated(self, backend: Backend, a: Tensor, factor: Factor, share: Tensor) -> Eigenbasis:
        if self.inverse:
            found = inverse_root_of(backend, a, factor, share, factor.r.dtype)
            result, rank, threshold = (
                found.inverse,
                diagonal(found.projector).sum(-1).round(),
                found.threshold,
            )
        else:
            result, rank, threshold = root_of(backend, a, factor, factor.r.dtype)[0], factor.rank, share
        values, vectors = eigenpairs(result)
        spectrum = values.abs() * among_last(rank, values)
        result, vectors, spectrum = (t.to(a.dtype) for t in (result, vectors, spectrum))
        return Eigenbasis(result, vectors, spectrum, torch.zeros_like(spectrum), threshold)

    def backward(
        self,
        backend: Backend,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        """The table in `roots`, applied in the eigenbasis."""
        _, vectors, spectrum, dropped, _ = Eigenbasis(*state)
        si, sj = spectrum.unsqueeze(-1), spectrum.unsqueeze(-2)
        total = si + sj
        slope = total.reciprocal().nan_to_num_(nan=torch.nan, posinf=0)
        if self.inverse:
            across = total**3 / (1 - (dropped.unsqueeze(-1) + dropped.unsqueeze(-2)) * total * total)
            slope = torch.where((si == 0) | (sj == 0), across, -(si * sj) * slope * (si * sj))
        dtype, columns = upstream.dtype, vectors.mT
        rotated = backend.matmul(vectors, backend.matmul(upstream, columns, dtype), dtype).mul_(slope)
        return [symmetric_part(backend.matmul(columns, backend.matmul(rotated, vectors, dtype), dtype))]


def eigenpairs(a: Tensor) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues, and eigenvectors as rows. A NaN in `a` is zeroed, or the solver would raise."""
    values, columns = interruptible(torch.linalg.eigh, a.numel() * a.shape[-1], a.nan_to_num_(0, 0, 0).mT)
    return values, columns.mT.contiguous()


def among_last(count: Tensor, values: Tensor) -> Tensor:
    d = values.shape[-1]
    return torch.arange(d, 0, -1, device=values.device) <= count[..., None]


ROOT, INVERSE_ROOT = Spectral(inverse=False), Spectral(inverse=True)
