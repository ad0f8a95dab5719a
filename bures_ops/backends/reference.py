"""The primitives in plain torch, for any device. The other backends override those they speed up.

Tensors share their leading dimensions and are contiguous, or the `.mT` of a contiguous tensor where a
docstring allows it. Results are new contiguous tensors. No primitive writes an argument, or lets a NaN
cross from one batch entry to another. None waits for the device unless it `can_look`.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from ..tolerances import F64, POLAR_ROUNDING, Aim, Cutoff
from . import library_2x2, singular_values
from .cholesky import pivoted_cholesky, pivoted_solve
from .formulas import centred, frobenius, inner, reciprocal_or_zero, safe_norm, squared_distance
from .interruptible import interruptible
from .library_maps import Maps
from .library_plans import Covariances
from .library_roots import Roots
from .library_rows import FeatureRows, KernelRows
from .operands import Batch, Factor, Polar, Preparation, Schedule
from .plans import Plan, Problem
from .schedule import polar_rounds
from .subsets import Seen, only_where, seen

Kernel = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# While this holds, a call runs as it would under the capture of a graph.
REHEARSING = contextvars.ContextVar("rehearsing", default=False)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class Backend:
    name = "torch"
    # Whether one problem gets all of torch's threads.
    is_threaded = True
    # Whether `matmul` of float64 operands is quicker for a float32 result.
    gains_by_float32 = False
    # Up to this size `turn` iterates, which a card does on chip. Above it, it tries the library first.
    most_iterated = 64

    def decline(self, device: torch.device) -> str | None:
        """Why this backend cannot take tensors on `device`, or None if it can."""
        return None

    def obstacle(self, device: torch.device) -> str | None:
        """What is wrong with a GPU that this backend did not decline. It is asked once, and announced."""
        return None

    def describe(self) -> str:
        """A few words for `python -m bures_ops`."""
        return "plain torch, any device"

    def plan(self, kernel: str, problem: Problem) -> Plan | None:
        """The named kernel for a whole operator, unless it cannot index such a problem."""
        if kernel != "library":
            return self.own_plan(kernel, problem)
        if problem.kind == "maps":
            return Maps(problem, self.can_look)
        if problem.shapes[0][:-2] != problem.shapes[-1][:-2]:
            return None
        if problem.rows is not None:
            return (FeatureRows if problem.rows.features else KernelRows)(problem, self.can_look)
        if problem.shapes[0][-1] == 2 and not problem.state_size:
            closed = library_2x2.Roots if problem.kind == "roots" else library_2x2.Covariances
            return closed(problem, self.can_look)
        return (Roots if problem.kind == "roots" else Covariances)(problem, self.can_look)

    def own_plan(self, kernel: str, problem: Problem) -> Plan | None:
        """`plan` for any kernel but the library, which all backends share."""
        return None

    def repeated(self, kernel: Kernel) -> Kernel:
        """`kernel`, or a quicker equal, for many calls on contiguous tensors of like shapes and dtypes."""
        return kernel

    def can_look(self, t: Tensor) -> bool:
        """Whether a value of `t` may be read. That waits for a GPU, which the capture of a graph forbids."""
        return not REHEARSING.get() and (t.is_cpu or not (t.is_meta or is_capturing(t.device)))

    def amend(
        self,
        needed: Tensor,
        results: Sequence[Tensor],
        compute: Callable[..., Sequence[Tensor]],
        *inputs: Tensor,
    ) -> Sequence[Tensor]:
        """`results`, with those of `compute(*inputs)` for the problems where `needed` is true.

        It computes only those. If it cannot look, the rest are handed zeros, at which their iterations end.
        """

        def spread(t: Tensor) -> Tensor:
            return needed[(..., *[None] * (t.dim() - needed.dim()))]

        if not self.can_look(needed):
            amended = compute(*(torch.where(spread(t), t, t.new_zeros(())) for t in inputs))
            return [torch.where(spread(old), new, old) for new, old in zip(amended, results, strict=True)]
        return only_where(needed, results, compute, *inputs)

    def matmul(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """A B as `dtype`, to at least that precision. Either may be an `.mT`, and of either float dtype."""
        # float64 products are the only ones that neither autocast nor the TF32 switches can reach.
        return interruptible(torch.matmul, a.numel() * b.shape[-1] // 8, a.double(), b.double()).to(dtype)

    def prepare(self, x: Tensor, y: Tensor, how_x: Preparation, how_y: Preparation) -> tuple[Batch, Batch]:
        """The statistics of both batches. Equal rows centre to exactly zero."""
        return _prepare(x, how_x), _prepare(y, how_y)

    def unit_rows(self, x: Batch) -> Tensor:
        """X / |X|_F in float64."""
        scales = _row_scales(x) * reciprocal_or_zero(x.trace.sqrt())[..., None]
        return (centred(x.values)[0] if x.how.center else x.values) * scales[..., None]

    def cross(self, x: Batch, y: Batch, dtype: torch.dtype) -> Tensor:
        """X Y^T of the unit rows."""
        return self.matmul(self.unit_rows(x), self.unit_rows(y).mT, dtype)

    def factor(self, x: Batch, y: Batch, cutoff: Cutoff) -> tuple[Factor, Factor]:
        """Factors of X^T X and Y^T Y of the unit rows, accumulated in float64. Values are float32."""
        rows_x, rows_y = self.unit_rows(x), self.unit_rows(y)
        covariances = torch.stack([self.matmul(z.mT, z, z.dtype) for z in (rows_x, rows_y)])
        r, pivots = self.cholesky(covariances, cutoff)
        return Factor(r[0].clone(), pivots[0].clone()), Factor(r[1].clone(), pivots[1].clone())

    def cholesky(self, a: Tensor, cutoff: Cutoff) -> Factor:
        """The factor of a wide symmetric matrix."""
        return pivoted_cholesky(a, cutoff)

    def checked_cholesky(self, a: Tensor, cutoff: Cutoff, lift: float, limit: float) -> Factor:
        """The factor of (A + A^T) / 2; its R is all NaN unless |A - R^T R|_F <= limit |A|_F.

        Pivots and `cutoff` refer to A at about unit diagonal, which shows its rank best: each variable is
        divided by the root of its diagonal entry plus `lift` times the largest.
        """
        a = a.double()
        diagonal = a.diagonal(dim1=-2, dim2=-1).abs()[..., None, :]
        sizes = (diagonal + lift * diagonal.amax(-1, keepdim=True)).sqrt()
        shrink = reciprocal_or_zero(sizes)
        r, pivots = self.cholesky(torch.lerp(a, a.mT, 0.5).mul_(shrink).mul_(shrink.mT).contiguous(), cutoff)
        live = r[..., : int((pivots >= 0).sum(-1).max()), :] if self._takes_library(a) else r
        # In units of the largest entry no square overflows.
        unit = reciprocal_or_zero(a.amax((-2, -1), True).maximum(-a.amin((-2, -1), True)).sqrt())
        scaled, misfit = live.mul_(sizes) * unit, (a * unit).mul_(unit)
        size = torch.linalg.matrix_norm(misfit, keepdim=True)
        left = torch.linalg.matrix_norm(misfit.sub_(self.matmul(scaled.mT, scaled, a.dtype)), keepdim=True)
        return Factor(r.masked_fill_(~(left <= limit * size), torch.nan), pivots)

    def solve(self, factor: Factor, b: Tensor) -> Tensor:
        """The wide W that is zero outside the pivot rows and has R W = B in the rows up to the rank."""
        return pivoted_solve(factor, b)

    def polar(self, m: Tensor, schedule: Schedule) -> Tensor:
        """The polar factor U V^T of M = U S V^T by Newton-Schulz, for M of any scale. Zero gives zero."""
        is_tall = m.shape[-2] >= m.shape[-1]
        x = (m if is_tall else m.mT).double()
        x = x * reciprocal_or_zero(frobenius(x))
        for step, (a, b, c) in enumerate(schedule):
            g = self.matmul(x.mT, x, F64)
            if step == 0:  # |G|_F bounds the squared top singular value more tightly than |X|_F^2
                shrink = reciprocal_or_zero(frobenius(g))
                x, g = x * shrink.sqrt(), g * shrink
            x = a * x + self.matmul(x, b * g + c * self.matmul(g, g, F64), F64)
        return (x if is_tall else x.mT).to(m.dtype).contiguous()

    def resolved_polar(self, m: Tensor, rank: Tensor, floor: float) -> Tensor:
        """`polar` in rounds, until `rank` singular values are resolved. None begins below `floor` of M.

        A round multiplies the values that it leaves by about one over its own floor. So |P|_F^2 counts the
        resolved ones, and a round on P itself goes that much deeper. This reaches far below the rounding when
        M is graded, with rows and columns that fall in size: each entry of a product is then a sum of terms
        of its own size, and keeps its own digits.
        """

        def rounds(schedules: Sequence[Schedule], m: Tensor, rank: Tensor) -> Sequence[Tensor]:
            p = self.polar(m, schedules[0])
            if len(schedules) == 1:
                return [p]
            # A row at a time, since a long float32 sum would drift by more than is looked for.
            count = torch.linalg.vector_norm(p, dim=-1).double().square().sum(-1)
            unresolved = count / (1 - POLAR_ROUNDING[p.dtype]) < rank
            return self.amend(unresolved, [p], functools.partial(rounds, schedules[1:]), p, rank)

        return rounds(polar_rounds(m.dtype, floor), m, rank)[0]

    def turn(self, m: Tensor, rank: Tensor, aim: Aim, keeps: bool) -> Polar:
        """The polar factor of a float64 M with a norm of at most 1, by this backend's quickest means."""
        return self._turn(m, rank, aim, keeps)

    def meet(self, a: Factor, b: Factor, aim: Aim, keeps: bool) -> Polar:
        """`turn` of Ra Rb^T."""

        def pivots() -> Seen:
            return seen(_pivot_values(a) * _pivot_values(b))

        def inverse() -> Tensor:
            identity = torch.eye(d, dtype=F64, device=m.device).expand_as(m).contiguous()
            return self.matmul(self.solve(b, identity).mT, self.solve(a, identity), F64)

        d, rank = a.r.shape[-1], torch.minimum(a.rank, b.rank)
        if not self._takes_library(a.r):
            return self._turn(self.matmul(a.r, b.r.mT, F64), rank, aim, keeps)
        height, width, most = torch.stack([a.rank.max(), b.rank.max(), rank.max()]).clamp(min=1).tolist()
        m = self.matmul(a.r[..., :height, :].contiguous(), b.r[..., :width, :].contiguous().mT, F64)
        witnesses = singular_values.Witnesses(pivots, inverse) if most == d else None
        found = self._turn(m, rank, aim, keeps, witnesses)
        if not found.p.numel() or height == width == d:
            return found
        return found._replace(p=torch.nn.functional.pad(found.p, (0, d - width, 0, d - height)))

    def _takes_library(self, m: Tensor) -> bool:
        return min(m.shape[-2:]) > self.most_iterated and self.can_look(m)

    def _turn(
        self,
        m: Tensor,
        rank: Tensor,
        aim: Aim,
        keeps: bool,
        witnesses: singular_values.Witnesses | None = None,
    ) -> Polar:
        def iterated(m: Tensor, rank: Tensor) -> list[Tensor]:
            p = self.resolved_polar(m, rank, aim.floor)
            return [p if keeps or not has_library else p[..., :0, :0], inner(p, m)]

        if not (has_library := self._takes_library(m)):
            p, overlap = iterated(m, rank)
            return Polar(p, overlap, is_iterated=True)
        *found, is_left = singular_values.polar(m, rank, aim, keeps, witnesses)
        p, overlap = only_where(is_left, found, iterated, m, rank.expand(m.shape[:-2]))
        return Polar(p, overlap, is_iterated=False)

    def sylvester(self, s: Tensor, g: Tensor, schedule: Schedule) -> Tensor:
        """Z with S Z + Z S = G, for positive definite S, symmetric G and a cubic schedule.

        The sign of [[S, G], [0, -S]] is [[I, 2 Z], [0, -I]], and Newton-Schulz keeps that block form.
        Each step ends exactly symmetric: a skew part would grow by the factor `a` per step.
        """
        dtype = s.dtype
        shrink = reciprocal_or_zero(frobenius(s))
        x, e = s * shrink, g
        for a, b, _ in schedule:
            xe = self.matmul(x, e, dtype)
            half = self.matmul(x, (xe - 0.5 * xe.mT).contiguous(), dtype)  # X X E - X E X / 2
            cube = self.matmul(x, self.matmul(x, x, dtype), dtype)
            x, e = torch.add(0.5 * a * x, cube, alpha=0.5 * b), torch.add(0.5 * a * e, half, alpha=b)
            x, e = x + x.mT, e + e.mT
        return (e * (0.5 * shrink)).contiguous()

    def combine(self, x: Batch, y: Batch, p: Tensor, m: Tensor) -> Tensor:
        """The distance a^2 + b^2 - 2 a b <P, M>, at least 0, where a and b are sqrt(weight * trace)."""
        a, b = x.size, y.size
        return squared_distance(a * a + b * b, a * b * inner(p.double(), m)).clamp_min(0).to(x.values.dtype)

    def pull_back(self, own: Batch, other: Batch, h: Tensor, upstream: Tensor) -> Tensor:
        """`upstream` times the distance's gradient for `own.values`, given H = d<P, M> / d(own unit rows).

        A row that centres to exactly zero passes no gradient through its own normalisation.
        """
        unit = self.unit_rows(own)
        gain = (2 * own.how.weight**0.5 * upstream.to(unit.dtype))[..., None, None]
        g = gain * (own.size[..., None, None] * unit - other.size[..., None, None] * h)
        if own.how.eps is not None:
            rows = unit * own.trace.sqrt()[..., None, None]
            radial = (rows * g).sum(-1, keepdim=True) * (own.norms > own.how.eps)[..., None]
            g = (g - radial * rows) * _row_scales(own)[..., None]
        if own.how.center:
            g = g - g.mean(-2, keepdim=True)
        return g.to(own.values.dtype).contiguous()

    def feature_gradient(self, own: Batch, other: Batch, transport: Tensor, upstream: Tensor) -> Tensor:
        """`pull_back` of H = (own unit rows) T. T can be 1e8 times H, so the product needs float64."""
        rows = self.unit_rows(own)
        return self.pull_back(own, other, self.matmul(rows, transport, rows.dtype), upstream)

    def kernel_gradients(
        self, x: Batch, y: Batch, p: Tensor, m: Tensor, upstream: Tensor, needs: Sequence[bool]
    ) -> list[Tensor]:
        """For each side that `needs` asks for, `pull_back` of H = P (Y's unit rows) or P^T (X's).

        M lets a fused kernel know <H[i], own unit row i> = <P[i], M[i]> before it has formed H.
        """
        return [
            self.pull_back(own, other, self.matmul(turn, self.unit_rows(other), own.trace.dtype), upstream)
            for own, other, turn in compress(((x, y, p), (y, x, p.mT)), needs)
        ]

    def feature_gradients(
        self,
        x: Batch,
        y: Batch,
        p: Tensor,
        factors: Sequence[Factor],
        upstream: Tensor,
        needs: Sequence[bool],
    ) -> list[Tensor]:
        """Likewise `feature_gradient`, with T = Rx^+ P Ry for x and Ry^+ P^T Rx for y."""
        sides = ((x, y, p, factors), (y, x, p.mT, factors[::-1]))
        gradients = []
        for own, other, turn, (factor, partner) in compress(sides, needs):
            transport = self.solve(factor, self.matmul(turn, partner.r, p.dtype))
            gradients.append(self.feature_gradient(own, other, transport, upstream))
        return gradients


def _pivot_values(factor: Factor) -> Tensor:
    places = factor.pivots.long().clamp(0, factor.r.shape[-1] - 1)
    return factor.r.gather(-1, places[..., None])[..., 0]


def _prepare(values: Tensor, how: Preparation) -> Batch:
    rows, mean = centred(values) if how.center else (values.double(), None)
    if mean is None:
        mean = torch.zeros_like(rows[..., 0, :])
    elif values.dtype != F64:
        mean = values[..., 0, :] + mean
    norms = safe_norm(rows, (-1,))[..., 0]
    lengths = norms if how.eps is None else norms / norms.clamp_min(how.eps)
    return Batch(values, mean.contiguous(), norms, lengths.square().sum(-1), how)


def _row_scales(x: Batch) -> Tensor:
    if x.how.eps is None:
        return torch.ones_like(x.norms)
    return torch.where(x.norms == 0, 0, x.norms.clamp_min(x.how.eps).reciprocal())
