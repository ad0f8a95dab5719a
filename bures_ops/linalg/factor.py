"""How a matrix input is factored: where its rank ends, and when it is not semi-definite at all.

Rounding is relative to each entry, so rank is judged at unit diagonal, where no unit matters. The iteration
wants the opposite, a factor whose rows fall in size. One factorisation serves both for a matrix of plainly
full rank in like units. Any other gets a second look.
"""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.formulas import frobenius, reciprocal_or_zero
from ..backends.interruptible import interruptible
from ..backends.operands import Factor
from ..backends.reference import Backend
from ..backends.subsets import among, live_variables
from ..tolerances import NEGATIVE, SIGN_FLOOR, SKEW, STRAY, Cutoff, RankRule, rank_rule
from .symmetric import deviations, diagonal, identity, outer, product, symmetric_part

# From this size on, one matrix on a CPU sheds its dead variables, which are no part of the rank rule.
SHED_FROM = 128


def shortest_row(r: Tensor) -> Tensor:
    """The least length of a factor's non-zero rows, which is about its least non-zero singular value."""
    lengths = torch.linalg.vector_norm(r, dim=-1)
    return torch.where(lengths > 0, lengths, lengths[..., :1]).amin(-1)


def span(r: Tensor) -> Tensor:
    """About the ratio of a graded factor's least and largest singular values."""
    return shortest_row(r) * reciprocal_or_zero(torch.linalg.vector_norm(r[..., 0, :], dim=-1))


def factor_matrix(
    backend: Backend, a: Tensor, rule: RankRule | None = None, few: int = 0
) -> tuple[Factor, Tensor]:
    """A graded R with R^T R = A up to the detected rank, and whether A is definite but for zero rows.

    R is NaN where A is not near a symmetric positive semi-definite matrix. Up to `few` eigenvalues
    below the rule's `sure` level are noise.
    """
    rule, variances = rule or rank_rule(a.dtype, a.shape[-1]), diagonal(a)
    may_shed = a.dim() == 2 and len(a) >= SHED_FROM and a.is_cpu and backend.can_look(a)
    if may_shed and not variances.all() and 0 < len(live := live_variables(a)) < len(a):
        inner, definite = factor_matrix(backend, among(a, live), rule, few)
        r, pivots = (0 * inner.r[0, 0]).repeat(a.shape), inner.pivots.new_full([len(a)], -1)
        r[: len(live)].index_copy_(1, live, inner.r)
        pivots[: len(live)] = live[inner.pivots].where(inner.pivots >= 0, -1)
        return Factor(r, pivots), definite
    r, pivots = backend.checked_cholesky(
        a, Cutoff(rule.level, rule.faintest / rule.lift), rule.lift, rule.skew
    )
    definite = (r[..., -1, :].square() / rule.plain_pivot > variances.abs()).any(-1)
    least, largest = variances.aminmax(dim=-1)
    doubtful = (least < largest / rule.even) | ~definite
    look_again = functools.partial(_look_again, backend, rule, few)
    r, pivots, definite = backend.amend(doubtful, (r, pivots, definite), look_again, a, r, pivots, definite)
    return Factor(r, pivots), definite


def inverse_of(backend: Backend, factor: Factor) -> Tensor:
    return backend.solve(factor, identity(factor.r).expand_as(factor.r).contiguous())


def stays_definite(a: Tensor, among: Tensor, margin: float) -> Tensor:
    """Whether the variables `among` those of A are definite when their variances are lowered by a share."""
    lowered = symmetric_part(a.double()).mul_(outer(among))
    diagonal(lowered).mul_(1 - margin).add_(~among)
    failed: Tensor = interruptible(torch.linalg.cholesky_ex, a.numel() * a.shape[-1] // 8, lowered.mT).info
    return failed == 0


def _look_again(
    backend: Backend, rule: RankRule, few: int, a: Tensor, r: Tensor, pivots: Tensor, definite: Tensor
) -> Sequence[Tensor]:
    refused, variances = r[..., 0, 0].isnan(), diagonal(a).double()
    largest = variances.amax(-1, keepdim=True)
    is_live = variances > rule.faintest * largest

    def test(a: Tensor, is_live: Tensor, pivots: Tensor) -> Sequence[Tensor]:
        # Noise takes either sign and a ridge only one, so this tells them apart where no pivot's size can.
        found = [stays_definite(a, is_live, rule.sure)]
        return (
            found
            if rule.sure == rule.margin
            else backend.amend(~found[0], found, is_ridge, a, is_live, pivots)
        )

    def is_ridge(a: Tensor, is_live: Tensor, pivots: Tensor) -> list[Tensor]:
        """A few faint eigenvalues may all be positive by chance. As many variables fewer would lose them."""
        is_early = torch.arange(a.shape[-1], device=a.device) < is_live.sum(-1, keepdim=True) - few
        others = Factor(a, pivots.masked_fill(~is_early, -1)).is_pivot
        has_few = (others.sum(-1) == is_early.sum(-1)) & stays_definite(a, others, rule.sure)
        return [~has_few & stays_definite(a, is_live, rule.margin)]

    def regrade(a: Tensor, r: Tensor, pivots: Tensor, definite: Tensor, rank: Tensor) -> Sequence[Tensor]:
        beyond = torch.arange(a.shape[-1], device=a.device) >= rank[..., None]
        r, pivots = r * ~beyond[..., None], pivots.masked_fill(beyond, -1)
        cleaned = torch.where(
            definite[..., None, None], symmetric_part(a.double()), product(backend, r.mT, r)
        )
        graded = backend.cholesky(cleaned, Cutoff(rule.regraded, rule.faintest))
        agrees = (graded.rank == rank)[..., None]
        return torch.where(agrees[..., None], graded.r, r), torch.where(agrees, graded.pivots, pivots)

    live, count = is_live.sum(-1), Factor(r, pivots).rank
    # A variable that is no pivot, and that the pivots explain to within the margin, settles it.
    explained = is_live & (r.square().sum(-2) > (1 - rule.margin / 2) * variances)
    unsettled = ~definite & ~refused & (explained.sum(-1) <= count)
    (definite,) = backend.amend(unsettled, [definite], test, a, is_live, pivots)
    rank = torch.where(definite, live, count.minimum(live - 1))
    uneven = (is_live & (variances < largest / rule.even)).any(-1)
    is_rough = (uneven | (count != rank)) & ~refused
    graded = backend.amend(is_rough, (r, pivots), regrade, a, r, pivots, definite, rank)
    found = Factor(*backend.amend(refused, graded, functools.partial(_nearest, backend, rule), a))
    # Rounding in a large dependent variable would tie it to small ones, and tilt the range towards them.
    noise = STRAY[a.dtype] * deviations(a) * ~found.is_pivot
    return found.r.masked_fill(found.r.abs() < noise[..., None, :], 0), found.pivots, definite


def _nearest(backend: Backend, rule: RankRule, a: Tensor) -> Factor:
    """The factor of the nearest semi-definite matrix, (A + sign(A) A) / 2, or NaN if that is not near."""
    a = a.double()
    symmetric, norm = symmetric_part(a), frobenius(a)
    sign = backend.resolved_polar(symmetric, a.new_full(a.shape[:-2], a.shape[-1]), SIGN_FLOOR)
    nearest = symmetric_part(symmetric + product(backend, sign, symmetric)) / 2
    skew, negative = frobenius(a - symmetric) / norm, frobenius(symmetric - nearest) / norm
    if backend.can_look(a):
        _warn(skew, negative)
    r, pivots = backend.cholesky(nearest, Cutoff(rule.level, SIGN_FLOOR))
    return Factor(torch.where((skew <= SKEW) & (negative <= NEGATIVE), r, torch.nan), pivots)


def _warn(skew: Tensor, negative: Tensor) -> None:
    """A matrix that holds a NaN or inf is neither. The text has no figures, so Python shows it once."""
    causes = []
    if (skew > SKEW).any():
        causes.append(f"is not symmetric (its skew part is over {SKEW:g} of its norm)")
    if (negative > NEGATIVE).any():
        causes.append(f"is not positive semi-definite (its negative part is over {NEGATIVE:g} of its norm)")
    if causes:
        warnings.warn(
            f"bures_ops gives NaN for a matrix that {' or '.join(causes)}", RuntimeWarning, stacklevel=1
        )
