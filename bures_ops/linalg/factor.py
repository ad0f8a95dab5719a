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

from ..backends.interruptible import interruptible
from ..backends.operands import Cutoff, Factor, wide_dtype
from ..backends.plans import NEGATIVE, RankRule
from ..backends.reference import Backend
from ..backends.scaling import frobenius
from .polar import resolved_polar
from .symmetric import diagonal, symmetric_part

# A matrix whose skew part is a larger share of its norm gives NaN.
SKEW = 1e-4
# A variance below this share of the largest counts as zero.
FAINTEST = 1e-32
# Balancing stops this far short of unit diagonal, so that size and not rounding picks among equal pivots.
LIFT = 1e-8
# Variances within this ratio need no grading.
EVEN = {torch.float32: 256, torch.float64: 2e4}


def noise_level(dtype: torch.dtype, d: int) -> float:
    """In a singular matrix, pivots below this share of their diagonal entry are the input's own rounding."""
    return 4e-6 if dtype == torch.float32 else max(d, 48) * 2e-16


def definite_margin(dtype: torch.dtype, d: int, inverse: bool) -> float:
    """At unit diagonal, rounding alone does not lift every eigenvalue of a singular matrix above this.

    The smallest matrices have few entries to round. An inverse magnifies a mistake, so it takes no risk.
    """
    if dtype == torch.float64:
        return 8 * torch.finfo(dtype).eps
    return (4 if inverse else min(max(d - 2, 1), 4)) * torch.finfo(dtype).eps


def rank_rule(dtype: torch.dtype, d: int, inverse: bool = False) -> RankRule:
    return RankRule(
        noise_level(dtype, d), definite_margin(dtype, d, inverse), FAINTEST, LIFT, SKEW, EVEN[dtype]
    )


def shortest_row(r: Tensor) -> Tensor:
    """The least length of a factor's non-zero rows, which is about its least non-zero singular value."""
    lengths = torch.linalg.vector_norm(r, dim=-1)
    return torch.where(lengths > 0, lengths, lengths[..., :1]).amin(-1)


def factor_matrix(backend: Backend, a: Tensor, inverse: bool = False) -> tuple[Factor, Tensor]:
    """A graded R with R^T R = A up to the detected rank, and whether A is definite but for zero rows.

    R is NaN where A is not near a symmetric positive semi-definite matrix.
    """
    d = a.shape[-1]
    level, margin = noise_level(a.dtype, d), definite_margin(a.dtype, d, inverse)
    r, pivots = backend.checked_cholesky(a, Cutoff(level, FAINTEST / LIFT), LIFT, SKEW)
    variances = diagonal(a)
    # The last pivot is at most about d times the least eigenvalue.
    definite = (r[..., -1, :].square() / (4 * d * margin) > variances.abs()).any(-1)
    least, largest = variances.aminmax(dim=-1)
    doubtful = (least < largest / EVEN[a.dtype]) | ~definite
    look_again = functools.partial(_look_again, backend, level, margin)
    r, pivots, definite = backend.amend(doubtful, (r, pivots, definite), look_again, a, r, pivots, definite)
    return Factor(r, pivots), definite


def _look_again(
    backend: Backend, level: float, margin: float, a: Tensor, r: Tensor, pivots: Tensor, definite: Tensor
) -> Sequence[Tensor]:
    wide, refused, variances = r.dtype, r[..., 0, 0].isnan(), diagonal(a).to(r.dtype)
    largest = variances.amax(-1, keepdim=True)
    is_live = variances > FAINTEST * largest

    def test(a: Tensor, is_live: Tensor) -> list[Tensor]:
        # Noise takes either sign and a ridge only one, so this tells them apart where no pivot's size can.
        lowered = symmetric_part(a.to(wide)).mul_(is_live[..., :, None] & is_live[..., None, :])
        diagonal(lowered).mul_(1 - margin).add_(~is_live)
        return [interruptible(torch.linalg.cholesky_ex, a.numel() * a.shape[-1] // 8, lowered.mT).info == 0]

    def regrade(a: Tensor, r: Tensor, pivots: Tensor, definite: Tensor, rank: Tensor) -> Sequence[Tensor]:
        beyond = torch.arange(a.shape[-1], device=a.device) >= rank[..., None]
        r, pivots = r * ~beyond[..., None], pivots.masked_fill(beyond, -1)
        cleaned = torch.where(
            definite[..., None, None], symmetric_part(a.to(wide)), backend.matmul(r.mT, r, wide)
        )
        # What remains is float64's rounding, and a definite matrix has no pivot below its margin.
        graded = backend.cholesky(cleaned, Cutoff(min(1e-11, margin / 2), FAINTEST))
        agrees = (graded.rank == rank)[..., None]
        return torch.where(agrees[..., None], graded.r, r), torch.where(agrees, graded.pivots, pivots)

    live, found = is_live.sum(-1), Factor(r, pivots).rank
    # A variable that is no pivot, and that the pivots explain to within the margin, settles it.
    explained = is_live & (r.square().sum(-2) > (1 - margin / 2) * variances)
    (definite,) = backend.amend(
        ~definite & ~refused & (explained.sum(-1) <= found), [definite], test, a, is_live
    )
    rank = torch.where(definite, live, found.minimum(live - 1))
    uneven = (is_live & (variances < largest / EVEN[a.dtype])).any(-1)
    graded = backend.amend(
        (uneven | (found != rank)) & ~refused, (r, pivots), regrade, a, r, pivots, definite, rank
    )
    return *backend.amend(refused, graded, functools.partial(_nearest, backend, level), a), definite


def _nearest(backend: Backend, level: float, a: Tensor) -> Factor:
    """The factor of the nearest semi-definite matrix, (A + sign(A) A) / 2, or NaN if that is not near."""
    a = a.to(wide_dtype(a.device))
    symmetric, norm = symmetric_part(a), frobenius(a)
    rank = a.new_full(a.shape[:-2], a.shape[-1])
    sign = resolved_polar(backend, symmetric, rank, 1e-10)
    nearest = symmetric_part(symmetric + backend.matmul(sign, symmetric, a.dtype)) / 2
    skew, negative = frobenius(a - symmetric) / norm, frobenius(symmetric - nearest) / norm
    if backend.can_look(a):
        _warn(skew, negative)
    r, pivots = backend.cholesky(nearest, Cutoff(level, 1e-10))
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
