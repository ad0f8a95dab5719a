"""The roots by a float64 eigendecomposition, which is quicker than the iteration on a CPU.

The rank still comes from the factor, so the size of a matrix never changes it. An eigensolver is accurate
only relative to the largest eigenvalue. Where that is not enough the factor is handed on to the iteration,
and the eigenvectors for the gradient come from its result.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.formulas import reciprocal_or_zero
from ..backends.operands import Factor
from ..backends.reference import Backend
from ..tolerances import TRUSTED
from .factor import factor_matrix, span
from .roots import INVERSE_ROOT as ITERATED
from .roots import Cut, InverseRoute, Options, RootRoute, root_of
from .route import Spec, Task, Tensors
from .symmetric import among_last, eigenpairs, outer, outer_sum, product, symmetric_part


class Root(RootRoute):
    name, operator, state, is_own_adjoint = "root_spectral", "sqrtm", ("vectors", "spectrum"), True

    def layout(self, inputs: Sequence[Spec], options: Options) -> list[Spec]:
        (a,), d = inputs, inputs[0].shape[-1]
        return [a, a.wide(d, d), a.wide(d)]

    def forward(self, task: Task, inputs: Tensors) -> Tensors:
        def directly(r: Tensor, rank: Tensor) -> Tensors:
            values, vectors = eigenpairs(product(backend, r.mT, r))
            kept = among_last(rank, values)
            spectrum = torch.where(kept, values.sqrt(), 0)
            return _composed(backend, vectors, spectrum), vectors, spectrum, _has_faint(values, kept)

        def iterated(r: Tensor, rank: Tensor) -> Tensors:
            root = root_of(backend, r, rank)[0]
            return root, *_decomposed(root, rank)

        backend, factor = task.backend, factor_matrix(task.backend, inputs[0])[0]
        r, is_even = factor.r, span(factor.r).square() >= TRUSTED
        *found, is_left = backend.amend(is_even, [r, r, r[..., 0], ~is_even], directly, r, factor.rank)
        root, *state = backend.amend(is_left, found, iterated, r, factor.rank)
        return root.to(inputs[0].dtype), *state

    def backward(self, task: Task, upstream: Tensor, inputs: Tensors, state: Tensors) -> Tensors:
        vectors, spectrum = state
        return [_weighted(task.backend, upstream, vectors, _reciprocal_sums(spectrum)).to(upstream.dtype)]


class InverseRoot(InverseRoute):
    name = "inverse_root_spectral"
    # The last holds the eigenvalues of A past the rank.
    state = (*InverseRoute.state, "vectors", "spectrum", "dropped")

    def layout(self, inputs: Sequence[Spec], options: Options) -> list[Spec]:
        _, vector, matrix, *_ = common = super().layout(inputs, options)
        return [*common, matrix, vector, vector]

    def cut(self, backend: Backend, a: Tensor, factor: Factor, share: Tensor) -> Tensors:
        def directly(a: Tensor, r: Tensor, pivots: Tensor, share: Tensor) -> Tensors:
            values, vectors = eigenpairs(a)
            threshold, live = share * values[..., -1], among_last(Factor(r, pivots).rank, values)
            kept = torch.where(share[..., None] > 0, values > threshold[..., None], live)
            spectrum = torch.where(kept, values.rsqrt(), 0) + 0 * r[..., 0, :1]
            threshold = threshold.maximum(reciprocal_or_zero(spectrum.amax(-1)).square() / 2)
            found = Cut(_composed(backend, vectors, spectrum), kept.sum(-1).double(), threshold)
            is_left = _has_faint(values, kept | (live & (share < TRUSTED)[..., None]))
            return *found, vectors, spectrum, values * ~kept, is_left

        def iterated(a: Tensor, r: Tensor, pivots: Tensor, share: Tensor) -> Tensors:
            found = Cut(*ITERATED.cut(backend, a, Factor(r, pivots), share)[:3])
            return *found, *_decomposed(found.inverse, found.rank), torch.zeros_like(a[..., 0])

        is_even, given, row = (
            (share > 0) | (span(factor.r).square() >= TRUSTED),
            (a, *factor, share),
            a[..., 0],
        )
        *found, is_left = backend.amend(is_even, [a, share, share, a, row, row, ~is_even], directly, *given)
        return backend.amend(is_left, found, iterated, *given)

    def slope(
        self, backend: Backend, dtype: torch.dtype, g: Tensor, a: Tensor, cut: Cut, state: Tensors
    ) -> Tensor:
        """The table in `roots`."""
        vectors, spectrum, dropped = state
        total, both = outer_sum(spectrum), outer(spectrum)
        across = total**3 / (1 - outer_sum(dropped) * total * total)
        slopes = torch.where(outer(spectrum != 0), -both * _reciprocal_sums(spectrum) * both, across)
        return _weighted(backend, g, vectors, slopes)


def _has_faint(values: Tensor, among: Tensor) -> Tensor:
    return (among & (values < TRUSTED * values[..., -1:])).any(-1)


def _composed(backend: Backend, vectors: Tensor, spectrum: Tensor) -> Tensor:
    return symmetric_part(product(backend, vectors.mT, vectors * spectrum[..., None]))


def _decomposed(result: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvectors as rows, and the eigenvalues, which are zero past the rank and NaN where it is."""
    values, vectors = eigenpairs(result)
    return vectors, values.abs() * among_last(rank, values) + 0 * result[..., 0]


def _reciprocal_sums(spectrum: Tensor) -> Tensor:
    return outer_sum(spectrum).reciprocal_().nan_to_num_(torch.nan, 0)


def _weighted(backend: Backend, g: Tensor, vectors: Tensor, slopes: Tensor) -> Tensor:
    """G with each of its entries in the eigenbasis multiplied by a slope."""
    rotated = product(backend, vectors, g, vectors.mT).mul_(slopes)
    return symmetric_part(product(backend, vectors.mT, rotated, vectors))


ROOT, INVERSE_ROOT = Root(), InverseRoot()
