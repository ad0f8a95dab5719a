"""The polar factor P of M = X Y^T, and the distance |a X - b P Y|^2 for X and Y of unit norm.

That distance is a^2 + b^2 - 2 a b <P, M>, which needs no product but loses a small distance in the rounding
of the large terms. The residual itself keeps it: an error in P then counts against the distance's root, not
against the traces. Where P drops a direction, |b (Y - P^T P Y)|^2 makes up for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.formulas import squared_distance
from ..backends.operands import Polar
from ..backends.reference import Backend
from ..tolerances import DRIFT, FAINTEST, ITERATED_ERROR, VALUE_ERROR, near_share
from .route import Tensors


class Terms(NamedTuple):
    """The float64 numbers of one pair."""

    a: Tensor
    b: Tensor
    overlap: Tensor  # <P, M>
    shift: Tensor  # added to the distance

    @property
    def traces(self) -> Tensor:
        return self.a.square() + self.b.square()

    @property
    def short_form(self) -> Tensor:
        return squared_distance(self.traces, self.a * self.b * self.overlap).clamp_min(0)

    def is_near(self, dtype: torch.dtype, longest_sum: int) -> Tensor:
        """Whether the short form has too few digits for input of `dtype`."""
        return self.short_form < near_share(dtype, longest_sum) * self.traces


class Operands(NamedTuple):
    """`make(*sources)` gives X, Y and the most rank that M can have. Only a small distance asks for them."""

    make: Callable[..., Tensors]
    sources: Tensors
    floor: float = FAINTEST
    longest_sum: int = 0  # of terms, on the way to M


def distance(backend: Backend, terms: Terms, polar: Polar, inputs: Tensors, operands: Operands) -> Tensor:
    """The distance, in the dtype of the inputs and exactly 0 where they are equal."""
    dtype = inputs[0].dtype
    doubt = 5 * DRIFT * operands.longest_sum + (
        ITERATED_ERROR if polar.is_iterated else 2 * VALUE_ERROR[dtype]
    )

    def by_residual(p: Tensor, *tensors: Tensor) -> list[Tensor]:
        near, (x, y, rank) = Terms(*tensors[:4]), operands.make(*tensors[4:])
        if not polar.is_iterated:
            p = backend.resolved_polar(backend.matmul(x, y.mT, x.dtype), rank, operands.floor)
        turned = backend.matmul(p, y, y.dtype)
        dropped = y - backend.matmul(p.mT, turned, y.dtype)
        a, b, short = near.a[..., None, None], near.b[..., None, None], near.short_form
        residual = (a * x - b * turned).square().sum((-2, -1)) + (b * dropped).square().sum((-2, -1))
        # A direction that is only half resolved spoils the residual, and leaves the short form right.
        return [torch.where((residual - short).abs() <= doubt * near.traces, residual, short) + near.shift]

    def unless_equal(first: Tensor, second: Tensor, p: Tensor, *tensors: Tensor) -> Tensors:
        if first.shape != second.shape:
            return by_residual(p, *tensors)
        differ = (first != second).any((-2, -1))
        return backend.amend(differ, [torch.zeros_like(tensors[0])], by_residual, p, *tensors)

    near, given = terms.is_near(dtype, operands.longest_sum), (*inputs, polar.p, *terms, *operands.sources)
    return backend.amend(near, [terms.short_form + terms.shift], unless_equal, *given)[0].to(dtype)
