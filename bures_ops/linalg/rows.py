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
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..backends.interruptible import qr
from ..backends.operands import Aim, Batch, Cutoff, Factor, Preparation
from ..backends.plans import Problem, RowTerms
from ..backends.reference import Backend
from . import gap
from .aims import LOSS, measuring
from .alignment import Turn, align, residual_operands
from .factor import FAINTEST, rank_rule
from .pairs import PairRoute, are_matched
from .polar import resolved_polar, shortened_polar
from .route import Spec
from .schedule import polar_schedule

# X Y^T is not graded, so below this share of its norm it holds only float64's rounding.
KERNEL_FLOOR = 1e-14
# A covariance serves float64 rows while its pivots keep this share of their variances. Others need a QR.
LEAST_PIVOT = {torch.float32: 0, torch.float64: 1e-12}
# The same for a backend that tests a tiny covariance for definiteness, and does not pivot.
LANE_MARGIN = {torch.float32: 1e-11, torch.float64: 1e-8}


class Options(NamedTuple):
    backend: str
    keeps: bool
    center: bool
    eps: float | None  # None: rows are not normalised
    covariance: str
    measures: bool
    means: bool  # add the squared distance between the column means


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


class TurnAndCross(NamedTuple):
    p: Tensor
    m: Tensor


def preparations(n: int, m: int, options: Options) -> tuple[Preparation, Preparation]:
    if options.covariance == "sum":
        weight_x, weight_y = (m / n) ** 0.5, (n / m) ** 0.5
    else:
        lost = options.covariance == "unbiased"
        weight_x, weight_y = 1 / (n - lost), 1 / (m - lost)
    return Preparation(options.center, options.eps, weight_x), Preparation(
        options.center, options.eps, weight_y
    )


_known_preparations = functools.lru_cache(maxsize=256)(preparations)


def _batches(x: Any, y: Any, options: Options) -> tuple[Batch, Batch]:
    how_x, how_y = _known_preparations(x.values.shape[-2], y.values.shape[-2], options)
    return Batch(x.values, x.mean, x.norms, x.trace, how_x), Batch(y.values, y.mean, y.norms, y.trace, how_y)


class RowsRoute(PairRoute):
    @abstractmethod
    def sides(self, backend: Backend, x: Batch, y: Batch, options: Options) -> tuple[Any, Any]:
        """Both sides, from batches with the same leading dimensions."""

    @abstractmethod
    def spread_slopes(
        self,
        backend: Backend,
        upstream: Tensor,
        x: Any,
        y: Any,
        meeting: Any,
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        """`slopes`, without those of the means."""

    def problem(self, inputs: Sequence[Spec], options: Options) -> Problem:
        (x, dtype), (y, _) = inputs
        features, least_pivot = isinstance(self, FeatureRoute), LEAST_PIVOT[dtype]
        how, cutoff = preparations(x[-2], y[-2], options), _cutoff(x[-1], dtype, options)
        rule = rank_rule(torch.float64, x[-1])._replace(margin=LANE_MARGIN[dtype])
        aim = _aim(dtype, FAINTEST if features else KERNEL_FLOOR, options)
        terms = RowTerms(features, how, options.means, cutoff, least_pivot)
        return Problem("rows", (x, y), dtype, rule, aim, rows=terms)

    def side_layout(self, values: Spec, wide: torch.dtype) -> list[Spec]:
        n, d = values.shape[-2:]
        return [values.each(*shape, dtype=wide) for shape in ((d,), (n,), ())]

    def describe(self, backend: Backend, x: Tensor, y: Tensor, options: Options) -> tuple[Any, Any]:
        how = _known_preparations(x.shape[-2], y.shape[-2], options)
        if are_matched(x, y):
            return self.sides(backend, *backend.prepare(x, y, *how), options)
        # Kernels take both sides in one launch, so each gets one of its own rows as a partner.
        first = self.sides(backend, *backend.prepare(x, x[..., :1, :].contiguous(), *how), options)[0]
        return first, self.sides(backend, *backend.prepare(y[..., :1, :].contiguous(), y, *how), options)[1]

    def slopes(
        self,
        backend: Backend,
        upstream: Tensor,
        x: Any,
        y: Any,
        meeting: Any,
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        slopes = self.spread_slopes(backend, upstream, x, y, meeting, needs, options)
        if options.means:
            for slope, (own, other) in zip(slopes, compress(((x, y), (y, x)), needs), strict=True):
                pull = (own.mean - other.mean) * upstream[..., None] * (2 / slope.shape[-2])
                slope += pull[..., None, :].to(slope.dtype)
        return slopes


def _aim(dtype: torch.dtype, floor: float, options: Options) -> Aim:
    return measuring(dtype, floor) if options.measures else LOSS[dtype]


def _cutoff(d: int, dtype: torch.dtype, options: Options) -> Cutoff:
    """For the float64 covariance of rows of `dtype`."""
    if dtype == torch.float64:
        return Cutoff(1e-15, FAINTEST)
    # Dropping a share s of a trace moves the distance by at most sqrt(s) of the traces: 2e-6 here.
    return Cutoff(1e-13, FAINTEST) if options.measures else Cutoff(1e-15, 4e-12 / d)


def _distance(
    backend: Backend,
    x: Batch,
    y: Batch,
    overlap: Tensor,
    options: Options,
    operands: Callable[..., tuple[Tensor, Tensor, Tensor]],
    *sources: Tensor,
) -> Tensor:
    shift = (x.mean - y.mean).square().sum(-1) if options.means else torch.zeros_like(x.trace)
    terms, dtype = gap.Terms(x.size, y.size, overlap, shift), x.values.dtype
    if not options.measures:
        return terms.short_form.to(dtype)
    longest_sum = max(*x.values.shape[-2:], y.values.shape[-2])
    trust = gap.trust_of(dtype, overlap.dtype, not backend.is_rational, longest_sum)
    return gap.distance(backend, terms, trust, (x.values, y.values), operands, *sources)


class Kernel(RowsRoute):
    Side, Meeting = Statistics, TurnAndCross

    def __init__(self, name: str, polar: Callable[[Backend, Tensor, Tensor, float], Tensor]) -> None:
        super().__init__()
        self.name, self.polar = name, polar

    def meeting_shape(self, x: Spec, y: Spec) -> tuple[int, int]:
        return x.shape[-2], y.shape[-2]

    def sides(self, backend: Backend, x: Batch, y: Batch, options: Options) -> tuple[Statistics, Statistics]:
        return Statistics(*x[:4]), Statistics(*y[:4])

    def meet(self, backend: Backend, x: Any, y: Any, options: Options) -> tuple[Tensor, TurnAndCross]:
        x, y = _batches(x, y, options)
        dtype = x.values.dtype
        k = min(x.norms.shape[-1], y.norms.shape[-1])
        if not (options.measures or backend.is_rational):
            value, p, m = backend.kernel_loss(x, y, polar_schedule(dtype, k))
            return value, TurnAndCross(p, m)
        m = backend.cross(x, y, x.trace.dtype if options.measures else dtype)
        rank = min(k - options.center, x.values.shape[-1])

        def iterated(m: Tensor) -> Tensor:
            return self.polar(backend, m, m.new_full(m.shape[:-2], rank), KERNEL_FLOOR)

        def operands(p: Tensor, m: Tensor, *fields: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            first, second = _batches(Statistics(*fields[:4]), Statistics(*fields[4:]), options)
            return (
                backend.unit_rows(first),
                backend.unit_rows(second),
                iterated(m) if backend.is_rational else p,
            )

        if backend.is_rational:
            p, overlap = backend.turn(m, rank, _aim(dtype, KERNEL_FLOOR, options), options.keeps)
        else:
            overlap = gap.overlap(p := iterated(m), m)
        value = _distance(backend, x, y, overlap, options, operands, p, m, *x[:4], *y[:4])
        return value, TurnAndCross(p.to(dtype), m.to(dtype))

    def spread_slopes(
        self,
        backend: Backend,
        upstream: Tensor,
        x: Any,
        y: Any,
        meeting: Any,
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        return backend.kernel_gradients(*_batches(x, y, options), meeting.p, meeting.m, upstream, needs)


class FeatureRoute(RowsRoute):
    Meeting = Turn

    @abstractmethod
    def rank(self, side: Any) -> Tensor: ...

    @abstractmethod
    def turn(self, backend: Backend, x: Any, y: Any, aim: Aim, keeps: bool) -> tuple[Tensor, Tensor]:
        """`Backend.turn` of Rx Ry^T."""

    def meet(self, backend: Backend, x: Any, y: Any, options: Options) -> tuple[Tensor, Turn]:
        batches, dtype = _batches(x, y, options), x.values.dtype
        if not (options.measures or backend.is_rational):
            m = backend.matmul(x.r, y.r.mT, dtype)
            value, p = backend.loss(*batches, m, polar_schedule(dtype, min(m.shape[-2:])))
            return value, Turn(p)
        rank = self.rank(x).minimum(self.rank(y))
        if backend.is_rational:
            p, overlap = self.turn(backend, x, y, _aim(dtype, FAINTEST, options), options.keeps)
        else:
            p, overlap = align(backend, x.r, y.r, rank)
        operands = functools.partial(residual_operands, backend)
        value = _distance(backend, *batches, overlap, options, operands, x.r, y.r, rank, p)
        return value, Turn(p.to(dtype))


class Cholesky(FeatureRoute):
    """For float32 input. A covariance squares the condition number, so it needs twice the input's digits."""

    name, Side = "cholesky", CholeskySide

    def fitting(self, inputs: Sequence[Spec], wide: torch.dtype) -> list[Spec]:
        return [spec._replace(dtype=torch.float32) for spec in super().fitting(inputs, wide)]

    def side_layout(self, values: Spec, wide: torch.dtype) -> list[Spec]:
        d = values.shape[-1]
        return [
            *super().side_layout(values, wide),
            values.each(d, d, dtype=wide),
            values.each(d, dtype=torch.int32),
        ]

    def meeting_shape(self, x: Spec, y: Spec) -> tuple[int, int]:
        return x.shape[-1], x.shape[-1]

    def rank(self, side: CholeskySide) -> Tensor:
        return Factor(side.r, side.pivots).rank

    def turn(self, backend: Backend, x: Any, y: Any, aim: Aim, keeps: bool) -> tuple[Tensor, Tensor]:
        return backend.meet(Factor(x.r, x.pivots), Factor(y.r, y.pivots), aim, keeps)

    def sides(
        self, backend: Backend, x: Batch, y: Batch, options: Options
    ) -> tuple[CholeskySide, CholeskySide]:
        factor_x, factor_y = backend.factor(x, y, _cutoff(x.values.shape[-1], x.values.dtype, options))
        return CholeskySide(*x[:4], *factor_x), CholeskySide(*y[:4], *factor_y)

    def spread_slopes(
        self,
        backend: Backend,
        upstream: Tensor,
        x: Any,
        y: Any,
        meeting: Any,
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        factors = Factor(x.r, x.pivots), Factor(y.r, y.pivots)
        return backend.feature_gradients(*_batches(x, y, options), meeting.p, factors, upstream, needs)


def _short_side(spec: Spec) -> int:
    return cast(int, torch.sym_min(*spec.shape[-2:]))


class Qr(FeatureRoute):
    """For input that is already as wide as the device computes."""

    name, Side = "qr", QrSide

    def fitting(self, inputs: Sequence[Spec], wide: torch.dtype) -> list[Spec]:
        return [spec._replace(dtype=wide) for spec in super().fitting(inputs, wide)]

    def side_layout(self, values: Spec, wide: torch.dtype) -> list[Spec]:
        n, d = values.shape[-2:]
        k = _short_side(values)
        return [
            *super().side_layout(values, wide),
            values.each(k, d),
            values.each(n, k),
            values.each(dtype=torch.int64),
        ]

    def meeting_shape(self, x: Spec, y: Spec) -> tuple[int, int]:
        return _short_side(x), _short_side(y)

    def rank(self, side: QrSide) -> Tensor:
        return side.rank

    def turn(self, backend: Backend, x: Any, y: Any, aim: Aim, keeps: bool) -> tuple[Tensor, Tensor]:
        rank = int(x.rank.minimum(y.rank).max())
        return backend.turn(backend.matmul(x.r, y.r.mT, x.r.dtype), rank, aim, keeps)

    def sides(self, backend: Backend, x: Batch, y: Batch, options: Options) -> tuple[QrSide, QrSide]:
        return self._side(backend, x), self._side(backend, y)

    def _side(self, backend: Backend, x: Batch) -> QrSide:
        rows = backend.unit_rows(x)
        # Householder keeps each column's own accuracy, and taking the longest first grades R.
        lengths, order = torch.linalg.vector_norm(rows, dim=-2, keepdim=True).sort(
            dim=-1, descending=True, stable=True
        )
        rows = rows.gather(-1, order.expand_as(rows))
        q, r = qr(rows)
        rank = (r.abs() > 1e-14 * lengths).any(-1).sum(-1)
        return QrSide(*x[:4], r.new_empty(r.shape).scatter_(-1, order.expand_as(r), r), q.contiguous(), rank)

    def spread_slopes(
        self,
        backend: Backend,
        upstream: Tensor,
        x: Any,
        y: Any,
        meeting: Any,
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        batch_x, batch_y = _batches(x, y, options)
        sides = ((batch_x, batch_y, x.q, meeting.p, y.r), (batch_y, batch_x, y.q, meeting.p.mT, x.r))
        return [
            backend.pull_back(own, other, backend.matmul(q, backend.matmul(p, r, p.dtype), p.dtype), upstream)
            for own, other, q, p, r in compress(sides, needs)
        ]


KERNEL, LONG_KERNEL = Kernel("kernel", resolved_polar), Kernel("long_kernel", shortened_polar)
CHOLESKY, QR = Cholesky(), Qr()
