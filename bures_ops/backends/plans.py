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


class Problem(NamedTuple):
    """All of a call but its numbers. Leading dimensions may broadcast.

    "maps" has only `backward`, which gives the first input the transport maps, weighted by the upstream.
    A CPU's kernels take that kind, and a GPU's take "transport_map" and "cross_term".
    """

    kind: Literal["rows", "covariances", "maps", "roots", "transport_map", "cross_term"]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    rule: RankRule
    aim: Aim | None = None
    reach: Reach | None = None
    rows: RowTerms | None = None
    only_definite: bool = False
    state_size: int = 0  # float64 numbers for each problem; 0 where nothing is kept for backward
    is_table: bool = False  # a stack meets itself, so `forward` need fill only the upper triangle

    @property
    def operator(self) -> str:
        if self.reach is not None:
            return "inv_sqrtm" if self.reach.inverse else "sqrtm"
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
        """It skips a problem whose state begins with 1. With no state, a refused one's gradients are NaN."""
