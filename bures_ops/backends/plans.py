"""How a backend takes over a whole operator: it is shown the problem once, and answers with a plan."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .operands import Aim, Cutoff, Preparation

# A matrix whose negative part is a larger share of its norm gives NaN.
NEGATIVE = 1e-2


class RankRule(NamedTuple):
    """When a matrix input is definite, singular or refused. `linalg/factor.py` explains each number."""

    level: float
    margin: float
    faintest: float
    lift: float
    skew: float
    even: float


class RootTerms(NamedTuple):
    inverse: bool
    # The shares of the largest eigenvalue up to which the inverse drops them.
    definite_cut: float
    singular_cut: float
    left_out: float  # what a singular matrix's factor may miss, as a share of its least kept eigenvalue
    # Eigenvalues down to 4^-deepest of the largest are resolved. Down to 4^-18 each has five digits.
    deepest: int = 18


class RowTerms(NamedTuple):
    features: bool  # the feature expression, and not the kernel one
    how: tuple[Preparation, Preparation]
    means: bool
    cutoff: Cutoff
    least_pivot: float  # a covariance with a pivot below this share of its variance has too few digits


class Problem(NamedTuple):
    """All of a call but its numbers. Leading dimensions may broadcast."""

    kind: Literal["rows", "covariances", "roots"]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    rule: RankRule
    aim: Aim | None = None
    root: RootTerms | None = None
    rows: RowTerms | None = None
    state_size: int = 0  # wide numbers for each problem; 0 where nothing is kept for backward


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
