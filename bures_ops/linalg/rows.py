"""The squared Bures distance between two batches, and its gradient.

With X and Y prepared and M = X Y^T, the paper's Tr (M M^T)^(1/2) is the nuclear norm |M|_* = <P, M>,
where P is the polar factor of M. P maximises <., M> over contractions, so it is held fixed when
differentiating: d|M|_*/dX = P Y and d|M|_*/dY = P^T X.

The kernel expression uses M as it stands. The feature expression first writes X = Qx Rx and Y = Qy Ry with
orthonormal Q, which leaves the singular values alone: M = Rx Ry^T, and d|M|_*/dX = Qx P Ry.

The training loss stops at a fixed floor. A call that `measures` goes on until the rank is resolved.
"""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import tolerances
from ..backends.interruptible import qr
from ..backends.operands import Batch, Factor, Polar, Preparation
from ..backends.plans import Problem, RowTerms
from ..backends.reference import Backend
from ..backends.schedule import polar_schedule
from ..tolerances import F32, F64, FAINTEST, Aim, measuring
from . import alignment
from .pairs import PairRoute, are_matched
from .route import Spec, Task, Tensors


class Options(NamedTuple):
    backend: str
    keeps: bool
    center: bool
    eps: float | None  # None: rows are not normalised
    covariance: str
    measures: bool
    means: bool  # add the squared distance between the column means
    features: bool = False  # the feature expression, and not the kernel one


class Statistics(NamedTuple):
    values: Tensor
    mean: Tensor
    norms: Tensor
    trace: Tensor


class CholeskySide(NamedTuple):
    values: Tensor
    mean: Tensor
    norms: Tensor
    trace: Tensor
    r: Tensor
    pivots: Tensor  # they give Q as X R^+


class QrSide(NamedTuple):
    values: Tensor
    mean: Tensor
    norms: Tensor
    trace: Tensor
    r: Tensor
    q: Tensor
    rank: Tensor


def preparations(n: int, m: int, options: Options) -> tuple[Preparation, Preparation]:
    if options.covariance == "sum":
        weight_x, weight_y = (m / n) ** 0.5, (n / m) ** 0.5
    else:
        lost = options.covariance == "unbiased"
        weight_x, weight_y = 1 / (n - lost), 1 / (m - lost)
    center, eps = options.center, options.eps
    return Preparation(center, eps, weight_x), Preparation(center, eps, weight_y)


_known_preparations = functools.lru_cache(maxsize=256)(preparations)


def _batches(x: Any, y: Any, options: Options) -> tuple[Batch, Batch]:
    how_x, how_y = _known_preparations(x.values.shape[-2], y.values.shape[-2], options)
    return Batch(x.values, x.mean, x.norms, x.trace, how_x), Batch(y.values, y.mean, y.norms, y.trace, how_y)


def _aim(dtype: torch.dtype, options: Options) -> Aim:
    return (
        measuring(dtype, FAINTEST if options.features else tolerances.KERNEL_FLOOR)
        if options.measures
        else tolerances.LOSS[dtype]
    )


def _between_means(x: Any, y: Any) -> Tensor:
    gap: Tensor = x.mean - y.mean
    return gap + (x.values[..., 0, :] - y.values[..., 0, :]) if x.values.dtype == F64 else gap


def by_fixed_schedule(task: Task, route: "RowsRoute", x: Any, y: Any) -> Tensors:
    """The training loss by the same Newton-Schulz steps whatever the data, so that nothing is ever read."""
    m = route.cross(task, x, y, x.values.dtype)
    p = task.backend.polar(m, polar_schedule(m.dtype, min(m.shape[-2:])))
    return task.backend.combine(*_batches(x, y, task.options), p, m), p, m


def by_polar_factor(task: Task, route: "RowsRoute", x: Any, y: Any) -> Tensors:
    def operands(*fields: Tensor) -> Tensors:
        return route.operands(task, route.Side(*fields[: len(x)]), route.Side(*fields[len(x) :]))

    options, dtype = task.options, x.values.dtype
    (first, second), aim = _batches(x, y, options), _aim(dtype, options)
    polar, *more = route.turn(task, x, y, aim)
    shift = _between_means(x, y).square().sum(-1) if options.means else torch.zeros_like(x.trace)
    terms = alignment.Terms(first.size, second.size, polar.overlap, shift)
    if options.measures:
        longest_sum = max(*x.values.shape[-2:], y.values.shape[-2])
        lazily = alignment.Operands(operands, (*x, *y), aim.floor, longest_sum)
        value = alignment.distance(task.backend, terms, polar, (x.values, y.values), lazily)
    else:
        value = terms.short_form
    return [t.to(dtype) for t in (value, polar.p, *more)]


class RowsRoute(PairRoute):
    """Its solvers take the route and two sides, and give the distance, P and, if they made it, M."""

    operator = "distance"

    @abstractmethod
    def sides(self, task: Task, x: Batch, y: Batch) -> tuple[Any, Any]:
        """Both sides, from batches with the same leading dimensions."""

    @abstractmethod
    def rank(self, task: Task, side: Any) -> Tensor: ...

    @abstractmethod
    def spread_slopes(self, task: Task, upstream: Tensor, x: Any, y: Any, *kept: Tensor) -> list[Tensor]:
        """`slopes`, without those of the means."""

    def most_rank(self, task: Task, x: Any, y: Any) -> Tensor:
        return self.rank(task, x).minimum(self.rank(task, y))

    def operands(self, task: Task, x: Any, y: Any) -> Tensors:
        """The X and Y of M = X Y^T, and the most rank that M can have."""
        return x.r, y.r, self.most_rank(task, x, y)

    def cross(self, task: Task, x: Any, y: Any, dtype: torch.dtype) -> Tensor:
        return task.backend.matmul(x.r, y.r.mT, dtype)

    def turn(self, task: Task, x: Any, y: Any, aim: Aim) -> tuple[Polar, Tensor] | tuple[Polar]:
        m, rank = self.cross(task, x, y, F64), self.most_rank(task, x, y)
        return task.backend.turn(m, rank, aim, task.options.keeps), m

    def problem(self, inputs: Sequence[Spec], options: Options) -> Problem:
        (x, dtype), (y, _) = inputs
        how, cutoff = (
            preparations(x[-2], y[-2], options),
            tolerances.rows_cutoff(dtype, x[-1], options.measures),
        )
        rule = tolerances.rank_rule(F64, x[-1])._replace(margin=tolerances.LANE_MARGIN[dtype])
        terms = RowTerms(options.features, how, options.means, cutoff, tolerances.LEAST_PIVOT[dtype])
        return Problem("rows", (x, y), dtype, rule, _aim(dtype, options), rows=terms)

    def fitting(self, inputs: Sequence[Spec]) -> list[Spec]:
        x, y = inputs
        return [x, Spec((*y.shape[:-1], x.shape[-1]), x.dtype)]

    def side_layout(self, values: Spec) -> list[Spec]:
        n, d = values.shape[-2:]
        return [values.wide(d), values.wide(n), values.wide()]

    def describe(self, task: Task, x: Tensor, y: Tensor) -> tuple[Any, Any]:
        how, prepare = _known_preparations(x.shape[-2], y.shape[-2], task.options), task.backend.prepare
        if are_matched(x, y):
            return self.sides(task, *prepare(x, y, *how))
        # Kernels take both sides in one launch, so each gets one of its own rows as a partner.
        first = self.sides(task, *prepare(x, x[..., :1, :].contiguous(), *how))[0]
        return first, self.sides(task, *prepare(y[..., :1, :].contiguous(), y, *how))[1]

    def meet(self, task: Task, x: Any, y: Any) -> Tensors:
        found: Tensors = task.solve(self, x, y)[: 1 + len(self.kept)]
        return found

    def slopes(self, task: Task, upstream: Tensor, x: Any, y: Any, *kept: Tensor) -> Tensors:
        slopes = self.spread_slopes(task, upstream, x, y, *kept)
        if task.options.means:
            for slope, (own, other) in zip(slopes, compress(((x, y), (y, x)), task.needs), strict=True):
                pull = _between_means(own, other) * upstream[..., None] * (2 / slope.shape[-2])
                slope += pull[..., None, :].to(slope.dtype)
        return slopes


class Kernel(RowsRoute):
    name, Side, kept = "kernel", Statistics, ("p", "m")

    def kept_shape(self, x: Spec, y: Spec) -> tuple[int, int]:
        return x.shape[-2], y.shape[-2]

    def sides(self, task: Task, x: Batch, y: Batch) -> tuple[Statistics, Statistics]:
        return Statistics(*x[:4]), Statistics(*y[:4])

    def rank(self, task: Task, side: Statistics) -> Tensor:
        n, d = side.values.shape[-2:]
        return torch.full_like(side.trace, min(n - task.options.center, d))

    def operands(self, task: Task, x: Any, y: Any) -> Tensors:
        rows = map(task.backend.unit_rows, _batches(x, y, task.options))
        return *rows, self.most_rank(task, x, y)

    def cross(self, task: Task, x: Any, y: Any, dtype: torch.dtype) -> Tensor:
        """The training loss needs no more digits than its input has."""
        m = task.backend.cross(
            *_batches(x, y, task.options), dtype if task.options.measures else x.values.dtype
        )
        return m if m.dtype is dtype else m.to(dtype)

    def spread_slopes(self, task: Task, upstream: Tensor, x: Any, y: Any, *kept: Tensor) -> list[Tensor]:
        return task.backend.kernel_gradients(
            *_batches(x, y, task.options), kept[0], kept[1], upstream, task.needs
        )


class Cholesky(RowsRoute):
    """For float32 input. A covariance squares the condition number, so it needs twice the input's digits."""

    name, Side = "cholesky", CholeskySide

    def fitting(self, inputs: Sequence[Spec]) -> list[Spec]:
        return [spec._replace(dtype=F32) for spec in super().fitting(inputs)]

    def side_layout(self, values: Spec) -> list[Spec]:
        d = values.shape[-1]
        return [*super().side_layout(values), values.wide(d, d), values.each(d, dtype=torch.int32)]

    def sides(self, task: Task, x: Batch, y: Batch) -> tuple[CholeskySide, CholeskySide]:
        cutoff = tolerances.rows_cutoff(x.values.dtype, x.values.shape[-1], task.options.measures)
        factor_x, factor_y = task.backend.factor(x, y, cutoff)
        return CholeskySide(*x[:4], *factor_x), CholeskySide(*y[:4], *factor_y)

    def rank(self, task: Task, side: CholeskySide) -> Tensor:
        return Factor(side.r, side.pivots).rank

    def turn(self, task: Task, x: Any, y: Any, aim: Aim) -> tuple[Polar]:
        return (task.backend.meet(Factor(x.r, x.pivots), Factor(y.r, y.pivots), aim, task.options.keeps),)

    def spread_slopes(self, task: Task, upstream: Tensor, x: Any, y: Any, *kept: Tensor) -> list[Tensor]:
        batches, factors = _batches(x, y, task.options), (Factor(x.r, x.pivots), Factor(y.r, y.pivots))
        return task.backend.feature_gradients(*batches, kept[0], factors, upstream, task.needs)


class Qr(RowsRoute):
    """For float64 input, whose covariance would have too few digits."""

    name, Side = "qr", QrSide

    def fitting(self, inputs: Sequence[Spec]) -> list[Spec]:
        return [spec._replace(dtype=F64) for spec in super().fitting(inputs)]

    def side_layout(self, values: Spec) -> list[Spec]:
        (n, d), k = values.shape[-2:], _short_side(values)
        own = values.each(k, d), values.each(n, k), values.each(dtype=torch.int64)
        return [*super().side_layout(values), *own]

    def kept_shape(self, x: Spec, y: Spec) -> tuple[int, int]:
        return _short_side(x), _short_side(y)

    def sides(self, task: Task, x: Batch, y: Batch) -> tuple[QrSide, QrSide]:
        return _by_qr(task.backend, x), _by_qr(task.backend, y)

    def rank(self, task: Task, side: QrSide) -> Tensor:
        return side.rank

    def spread_slopes(self, task: Task, upstream: Tensor, x: Any, y: Any, *kept: Tensor) -> list[Tensor]:
        backend, (p,), (batch_x, batch_y) = task.backend, kept, _batches(x, y, task.options)
        sides = ((batch_x, batch_y, x.q, p, y.r), (batch_y, batch_x, y.q, p.mT, x.r))
        return [
            backend.pull_back(own, other, backend.matmul(q, backend.matmul(turn, r, F64), F64), upstream)
            for own, other, q, turn, r in compress(sides, task.needs)
        ]


def _short_side(spec: Spec) -> int:
    return cast(int, torch.sym_min(*spec.shape[-2:]))


def _by_qr(backend: Backend, x: Batch) -> QrSide:
    rows = backend.unit_rows(x)
    # Householder keeps each column's own accuracy, and taking the longest first grades R.
    lengths = torch.linalg.vector_norm(rows, dim=-2, keepdim=True)
    lengths, order = lengths.sort(dim=-1, descending=True, stable=True)
    q, r = qr(rows.gather(-1, order.expand_as(rows)))
    rank = (r.abs() > tolerances.QR_NOISE * lengths).any(-1).sum(-1)
    return QrSide(*x[:4], r.new_empty(r.shape).scatter_(-1, order.expand_as(r), r), q.contiguous(), rank)


KERNEL, CHOLESKY, QR = Kernel(), Cholesky(), Qr()
