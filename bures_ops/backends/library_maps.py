"""Transport maps between definite matrices and their gradients, in the terms of library_plans.py."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ..tolerances import MAP_GRADIENT_SPAN, MAP_SPAN_MARGIN, SKEW, measuring
from .lapack import back_substituted, times
from .library_plans import add_twins, admitted, halved_map, met
from .plans import Problem, Weights
from .subsets import only_where, sent


class Maps:
    needs_state = False

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        assert problem.aim is not None
        self.rule, self.weights, self.can_look = problem.rule, problem.weights, can_look
        self.aim = problem.aim._replace(last_span=MAP_SPAN_MARGIN * problem.aim.last_span)

    @np.errstate(all="ignore")
    @torch.inference_mode()  # which shortens each call
    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        meeting = None
        if self.can_look(result):
            b, a = admitted(inputs[0], self.rule.skew), admitted(inputs[1], self.rule.skew)
            meeting = met(a, b, self.rule.sure, self.aim, keeps=True, for_value=False)
        if meeting is None:
            result.fill_(torch.nan)
            return True
        ra, _, (values, left, _), is_sound = meeting
        gains, is_refused = np.sqrt(0.5 / values), not is_sound.all()
        half = halved_map(
            ra, left, sent(np.where(is_sound[..., None], gains, np.nan) if is_refused else gains, ra)
        )
        if self.weights is None:
            add_twins(half, result)
        else:
            self.finish(half + half.mT, inputs, result)
        return is_refused

    def finish(self, t: Tensor, inputs: Sequence[Tensor], result: Tensor) -> None:
        """Fills the result with the weighted sum."""
        assert self.weights is not None
        a = inputs[0].double()
        add_twins(self.weights.halved(self.times(t, a.lerp(a.mT, 0.5).contiguous()), *inputs), result)

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        needs, weights = [t is not None for t in gradients], self.weights or Weights()
        found = [torch.full_like(upstream, torch.nan, dtype=torch.float64)] * sum(needs)
        pull_back = functools.partial(self.pull_back, needs, self.weights is None)
        halves = only_where(state[..., 0] == 0, found, pull_back, upstream, *inputs)
        for half, gradient, own in zip(
            halves, compress(gradients, needs), compress(weights, needs), strict=True
        ):
            assert gradient is not None
            halved = half.mul_(weights.cross / 2)
            add_twins(halved.add_(upstream, alpha=own / 2) if own else halved, gradient)
        return bool(halves[0][..., 0, 0].isnan().any())

    def times(self, a: Tensor, b: Tensor) -> Tensor:
        return times(a, b)

    def pull_back(self, needs: Sequence[bool], is_map: bool, *operands: Tensor) -> Sequence[Tensor]:
        return _pull_back(needs, is_map, *operands)


@np.errstate(all="ignore")
def _pull_back(
    needs: Sequence[bool], is_map: bool, upstream: Tensor, a: Tensor, b: Tensor
) -> Sequence[Tensor]:
    """As in `geometry/definite.py`, whose root is U S U^T. With K = Ra^-1 U, T is K S K^T."""
    meeting = met(
        admitted(a, SKEW), admitted(b, SKEW), 0, measuring(torch.float64), keeps=True, for_value=False
    )
    if meeting is None:
        return [torch.full_like(a, torch.nan, dtype=torch.float64)] * sum(needs)
    ra, _, (values, left, _), is_sound = meeting
    is_sound = is_sound & (values[..., 0] ** 2 > MAP_GRADIENT_SPAN * values[..., -1] ** 2)
    s = sent(np.where(is_sound[..., None], values, np.nan)[..., None, :], a)
    k, k_inverse, g = back_substituted(ra, left.mT), times(left, ra), upstream.double()
    gk = times(g.lerp(g.mT, 0.5), k)
    half = times(k.mT if is_map else k_inverse, gk).div_(s + s.mT)
    z = half if is_map else half + half.mT

    def for_a() -> Tensor:
        ks = k * s
        moved = times(ks, z).neg_()
        return times(moved if is_map else moved.add_(gk, alpha=2), ks.mT)

    def for_b() -> Tensor:
        return times(times(k_inverse.mT, z), k_inverse)

    return [whole() for whole in compress((for_a, for_b), needs)]
