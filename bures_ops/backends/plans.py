"""How a backend takes over a whole operator: it is shown the problem once, and answers with a plan."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from ..tolerances import Aim, Cutoff, RankRule, Reach
from .operands import Preparation


class RowTerms(NamedTuple):
    features: bool  # the feature expression, and not the kernel one
    how: tuple[Preparation, Preparation]
    means: bool
    cutoff: Cutoff
    least_pivot: float  # a covariance with a pivot below this share of its variance has too few digits


class Weights(NamedTuple):
    """Of A, of B, and of the cross term A T + T A."""

    a: float = 0.0
    b: float = 0.0
    cross: float = 1.0

    @classmethod
    def at(cls, t: float | None) -> "Weights":
        """For a point of the geodesic, or else for the cross term alone."""
        return cls() if t is None else cls((1 - t) * (1 - t), t * t, t * (1 - t))

    def halved(self, half: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """From A T or its transpose, which it overwrites, a matrix whose twins add up to the sum."""
        if self == (0, 0, 1):
            return half
        return half.mul_(self.cross).add_(a, alpha=self.a / 2).add_(b, alpha=self.b / 2)


class Problem(NamedTuple):
    """All of a call but its numbers. Leading dimensions may broadcast.

    The state of "maps" comes as zeros: a flag, then a ridge for each variable of both sides.
    `geometry/definite.py` makes that plan for the C++ kernels, whose own "maps" has only `backward`.
    """

    kind: Literal["rows", "covariances", "maps", "roots"]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    rule: RankRule
    aim: Aim | None = None
    reach: Reach | None = None
    rows: RowTerms | None = None
    only_definite: bool = False
    state_size: int = 0  # float64 numbers for each problem; 0 where nothing is kept for backward
    is_table: bool = False  # a stack meets itself, so `forward` need fill only the upper triangle
    weights: Weights | None = None  # with these, "maps" gives that sum in place of the map T

    @property
    def operator(self) -> str:
        if self.reach is not None:
            return "inv_sqrtm" if self.reach.inverse else "sqrtm"
        if self.kind == "maps":
            return "transport_map" if self.weights is None else "cross_term"
        return "covariance_distance" if self.kind == "covariances" else self.kind


class Plan(Protocol):
    """Both methods fill contiguous tensors that they are given, and say whether they refused any problem."""

    # If not, `backward` works from the inputs alone when the state is empty.
    needs_state: bool

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        """A refused problem's result begins with NaN. Every other problem's state begins with 0."""

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        """It skips a problem whose state begins with 1. With no state, a refused one's gradients are NaN.

        For a distance, a card's kernel can take a third tensor, with a number for each wanted side and pair.
        If it refuses pairs, it marks those there with NaN, and leaves them out of the gradients.
        """
