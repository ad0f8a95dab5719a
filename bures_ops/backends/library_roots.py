"""The roots by one eigendecomposition, wherever that shows what the rank rule would find."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..tolerances import DROPPED_LEVELS, EIGENSOLVER_NOISE, F64, NEGATIVE, REDUCTION_NOISE
from . import lapack
from .lapack import half_gram, times
from .library_plans import LibraryPlan, add_twins, admitted, keep
from .plans import Problem
from .subsets import (
    FEW_ENTRIES,
    Either,
    Seen,
    among,
    every,
    hosted,
    live_variables,
    seen,
    sent,
    some,
    spread,
    without_refused,
)


class Roots(LibraryPlan):
    """It keeps the eigenvectors as rows, and the roots of the eigenvalues."""

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        super().__init__(problem, can_look)
        assert problem.reach is not None
        self.reach, self.d = problem.reach, problem.shapes[0][-1]

    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        return (self.d, self.d), (self.d,)

    def solve(self, inputs: Sequence[Tensor], result: Tensor, kept: Sequence[Tensor]) -> Seen:
        a, _, is_sound, variances, *_ = admitted(inputs[0], self.problem.rule.skew)
        if not some(is_sound):
            return is_sound
        is_single = a.dim() == 2 and not self.problem.only_definite
        if not is_single or min(sizes := variances.tolist()) > (faint := self.reach.least * max(sizes)):
            return is_sound & self._root(without_refused(a, is_sound), result, kept)
        if variances[variances <= faint].any():  # the eigenvalues span as much, and would be refused
            return np.False_
        # One matrix sheds its zero rows, which are no part of the rank rule.
        inner = among(a, live := live_variables(a))
        root, own = (
            torch.empty_like(inner, dtype=result.dtype),
            [torch.empty_like(t) for t in (inner, inner[0])],
        )
        is_sound = self._root(inner, root, own if kept else ())
        spread(root, live, result)
        if kept:
            spread(own[0], live, kept[0]).diagonal().add_(torch.ones_like(kept[1]).index_fill_(0, live, 0))
            kept[1].zero_()[live] = own[1]
        return is_sound

    def _root(self, a: Tensor, result: Tensor, kept: Sequence[Tensor]) -> Seen:
        reach, (on_device, vectors) = self.reach, lapack.eigenpairs(hosted(a, FEW_ENTRIES))
        # No variance is above the largest eigenvalue, so this bounds the correlations' eigenvalues too.
        values, share = seen(on_device), max(2 * self.problem.rule.sure, reach.least, reach.definite_cut)
        is_clear, used = values[..., 0][()] > share * values[..., -1][()], vectors
        if not (is_plain := every(is_clear)):
            values, is_clear = self._look_again(a, values, torch.as_tensor(vectors), bool(kept))
            if not some(is_clear):
                return is_clear
        roots = np.sqrt(values)
        weights = np.sqrt((values > 0) / (2 * roots + (values <= 0)) if reach.inverse else roots / 2)
        if not is_plain and a.dim() == 2:
            first = np.argmax(values > 0)
            used, weights = used[first:], weights[first:]
        if isinstance(used, Tensor):
            add_twins(half_gram(used.mT * sent(weights[..., None, :], a), doubled=True), result)
        else:
            add_twins((used := used * weights[..., None]).swapaxes(-2, -1) @ used, result)
        keep(kept, vectors, roots)
        return is_clear

    def _look_again(self, a: Tensor, values: Seen, vectors: Tensor, keeps: bool) -> tuple[Seen, Seen]:
        """The eigenvalues with zeros for any noise, and whether they are sure."""
        reach, rule, top = self.reach, self.problem.rule, values[..., -1]
        # Rounding mostly leaves a singular matrix with a plainly negative eigenvalue.
        is_definite = may_be_definite = values[..., 0] >= -EIGENSOLVER_NOISE * top
        if some(may_be_definite):
            is_definite = may_be_definite = lapack.stays_definite(a, rule.margin)
        if rule.sure > rule.margin and is_definite.any():
            is_definite = lapack.stays_definite(a, rule.sure)
        is_definite = is_definite & (values[..., 0] > max(reach.least, reach.definite_cut) * top)
        if self.problem.only_definite or may_be_definite.all():
            return values, is_definite
        # Over the variance that its vector meets, an eigenvalue is a Rayleigh quotient at unit diagonal.
        variances, squares = seen(a.diagonal(0, -2, -1)), vectors.square()
        quotients = values / seen(times(squares, a.diagonal(0, -2, -1)[..., None]))[..., 0]
        is_null, smallest = quotients <= rule.level, variances.min(-1)
        negative = np.sqrt((np.minimum(values, 0) ** 2).sum(-1) / (values**2).sum(-1))
        # A matrix that is surely refused by its factor is replaced by the nearest semi-definite one.
        noise = np.maximum(values, -values * (negative <= 2 * rule.skew)[..., None]) * is_null
        dropped = seen(times(sent(noise[..., None, :], a), squares))[..., 0, :]
        least = np.where(is_null, np.inf, values).min(-1)
        is_singular = (dropped <= DROPPED_LEVELS * rule.level * variances).all(-1)
        is_singular &= ~may_be_definite & (negative < NEGATIVE)
        # This sum bounds every quotient in the range, and the eigensolver must resolve the smallest variable.
        is_singular &= np.where(is_null, 0, rule.level / quotients).sum(-1) < 1
        is_singular &= (REDUCTION_NOISE * top <= rule.level * smallest) & (least > reach.least_singular * top)
        if keeps:
            is_singular &= variances.max(-1) <= rule.even * smallest
        if reach.inverse:
            cut, largest = reach.singular_cut * top, abs(values * is_null).max(-1)
            is_singular &= (least > cut) & (3 * largest <= cut) & (keeps * largest <= reach.left_out * least)
        return np.where(is_null & ~is_definite[..., None], 0, values), is_definite | is_singular

    def slopes(
        self,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        kept: Sequence[Tensor],
        room: Sequence[Tensor | None],
    ) -> None:
        """The table in linalg/roots.py."""
        vectors, roots, gradient = hosted(kept[0], FEW_ENTRIES), kept[1], room[0]
        assert gradient is not None
        if isinstance(vectors, Tensor):
            g = upstream.double()
        else:  # a copy, since a tensor that NumPy has seen can never be resized
            roots, g = seen(roots), seen(upstream.to(F64, copy=True))
        column, row, columns = roots[..., None], roots[..., None, :], vectors.swapaxes(-2, -1)
        divisors = column + row
        if self.reach.inverse:
            where: Callable[..., Either] = torch.where if isinstance(vectors, Tensor) else np.where
            both = column * row
            divisors *= where(both == 0, divisors * divisors, -both)
        divisors += divisors
        turned = times(times(vectors, g), columns)
        if isinstance(turned, Tensor):
            turned *= divisors.reciprocal_().nan_to_num_(0, 0, 0)
        else:
            turned /= np.where(divisors == 0, np.inf, divisors)
        add_twins(times(times(columns, turned), vectors), gradient)
