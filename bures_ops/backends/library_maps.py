"""Transport maps between definite matrices and their gradients, in the terms of library_plans.py."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ..tolerances import MAP_GRADIENT_SPAN, MAP_SPAN_MARGIN, SKEW, measuring
from .lapack import back_substituted, times
from .library_plans import add_twins, admitted, halved_map, met
from .plans import Problem
from .subsets import sent


class Maps:
    """The weighted sum of each first matrix's transport maps, which is asked for as a gradient."""

    needs_state = False

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        assert problem.aim is not None
        self.rule, self.can_look = problem.rule, can_look
        self.aim = problem.aim._replace(last_span=MAP_SPAN_MARGIN * problem.aim.last_span)

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        raise NotImplementedError("maps have only a backward pass")

    @np.errstate(all="ignore")
    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        total, meeting = gradients[0], None
        assert total is not None
        if self.can_look(total):
            b, a = admitted(inputs[0], self.rule.skew), admitted(inputs[1], self.rule.skew)
            meeting = met(a, b, self.rule.sure, self.aim, keeps=True, for_value=False)
        if meeting is None:
            total.fill_(torch.nan)
            return True
        ra, _, (values, left, _), is_sound = meeting
        weights = np.where(is_sound[..., None], 1 / np.sqrt(values), np.nan)
        maps = halved_map(ra, left, sent(weights, ra)).mul_(-0.5 * upstream[..., None, None])
        add_twins(maps.sum_to_size(total.shape), total)
        return not is_sound.all()


@np.errstate(all="ignore")
def pull_back(
    needs: Sequence[bool], is_map: bool, upstream: Tensor, a: Tensor, b: Tensor
) -> Sequence[Tensor]:
    """As `geometry.definite.pull_back`, whose root is U S U^T. With K = Ra^-1 U, T is K S K^T."""
    meeting = met(
        admitted(a, SKEW), admitted(b, SKEW), 0, measuring(torch.float64), keeps=True, for_value=False
    )
    if meeting is None:
        return [torch.full_like(a, torch.nan)] * sum(needs)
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

    gradients = [torch.empty_like(a) for _ in range(sum(needs))]
    for gradient, whole in zip(gradients, compress((for_a, for_b), needs), strict=True):
        add_twins(whole().mul_(0.5), gradient)
    return gradients
