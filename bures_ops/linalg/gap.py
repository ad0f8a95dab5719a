"""The distance |a X - b P Y|^2 between two factors X and Y of unit norm, with sizes a and b.

With M = X Y^T and P its polar factor, that is a^2 + b^2 - 2 a b <P, M>, which needs no product but loses a
small distance in the rounding of the large terms. The residual itself keeps it: an error in P then counts
against the distance's root, not against the traces. Where P drops a direction, so that P^T P is not the
identity, |b (Y - P^T P Y)|^2 makes up for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.reference import Backend
from .aims import ROOT_ERROR, VALUE_ERROR


class Trust(NamedTuple):
    """How far the short form can be relied on, in shares of the traces."""

    near: float  # below this, the residual is taken
    doubt: float  # its greatest error


# By the dtype of P.
TRUST = {torch.float32: Trust(1e-2, 4e-6), torch.float64: Trust(1e-5, 1e-13)}
# In data of few distinct values the roundings of a long float64 sum share a sign, and add this much a term.
DRIFT = 1e-17


class Terms(NamedTuple):
    """The wide numbers of one pair."""

    a: Tensor
    b: Tensor
    overlap: Tensor  # <P, M>
    shift: Tensor  # added to the distance

    @property
    def traces(self) -> Tensor:
        return self.a.square() + self.b.square()

    @property
    def short_form(self) -> Tensor:
        return torch.addcmul(self.traces, self.a * self.b, self.overlap, value=-2).clamp_min(0)


def trust_of(dtype: torch.dtype, wide: torch.dtype, is_iterated: bool, longest_sum: int = 0) -> Trust:
    """For input of `dtype`. An overlap that is not iterated is only as accurate as that dtype needs."""
    near, doubt = TRUST[wide]
    drift = DRIFT * longest_sum
    near = max(near, (drift / (4 * ROOT_ERROR[dtype])) ** 2)
    return Trust(near, 5 * drift + (doubt if is_iterated else 2 * VALUE_ERROR[dtype]))


def overlap(p: Tensor, m: Tensor) -> Tensor:
    return (p * m).sum(-1).sum(-1)


def distance(
    backend: Backend,
    terms: Terms,
    trust: Trust,
    inputs: tuple[Tensor, Tensor],
    operands: Callable[..., tuple[Tensor, Tensor, Tensor]],
    *sources: Tensor,
) -> Tensor:
    """The distance, in the dtype of the inputs and exactly 0 where they are equal.

    Only a small distance asks `operands(*sources)` for X, Y and P.
    """

    def by_residual(*tensors: Tensor) -> list[Tensor]:
        near, (x, y, p) = Terms(*tensors[:4]), operands(*tensors[4:])
        turned = backend.matmul(p, y, y.dtype)
        dropped = y - backend.matmul(p.mT, turned, y.dtype)
        a, b, short = near.a[..., None, None], near.b[..., None, None], near.short_form
        residual = (a * x - b * turned).square().sum((-2, -1)) + (b * dropped).square().sum((-2, -1))
        # A direction that is only half resolved spoils the residual, and leaves the short form right.
        return [
            torch.where((residual - short).abs() <= trust.doubt * near.traces, residual, short) + near.shift
        ]

    def unless_equal(first: Tensor, second: Tensor, *tensors: Tensor) -> list[Tensor]:
        if first.shape != second.shape:
            return by_residual(*tensors)
        differ = (first != second).any((-2, -1))
        return list(backend.amend(differ, [torch.zeros_like(tensors[0])], by_residual, *tensors))

    short = terms.short_form
    near = short < trust.near * terms.traces
    (value,) = backend.amend(near, [short + terms.shift], unless_equal, *inputs, *terms, *sources)
    return value.to(inputs[0].dtype)
