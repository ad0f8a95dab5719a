"""What `bench.gpu` adds to the table of contests. A route is eager, or has GRAPHED after its name."""

from collections.abc import Callable

import torch
from torch import Tensor

from bures_ops.backends.schedule import polar_schedule

from .. import oracle
from ..baselines import familiar
from ..cases import Case
from ..contests import CONTESTS, OURS, PAPER_GROUP, Contest
from ..problems.base import Kept, Route
from ..problems.geometry import Geodesic, Pairwise, TransportMap
from ..problems.matrices import CovarianceDistance, Root
from ..problems.rows import Distance
from ..problems.statistics import AgainstMoments, Update
from ..referee import PAPER

GRAPHED = ", graphed"
COMPILED, ITERATION = "paper, compiled", "plain-torch iteration"
TORCH, TRITON = "torch backend", "triton backend"
# These must meet the bounds, and are no rivals.
OUR_ROUTES = (OURS, TORCH, TRITON)
TARGETS = tuple(Distance(shape) for shape in (Case(256, 4096), Case(256, 128)))
# Stacks that fill a card, with their gradients, at each size of program. The first runs early.
STACKS = (
    CovarianceDistance(22, 1e2, count=1024),
    Root(22, 1e2, count=1024),
    Root(22, 1e2, count=1024, inverse=True),
    TransportMap(22, 1e2, count=1024),
    Geodesic(12, 1e2, count=4096),
    Root(64, 1e4, count=256, inverse=True),
    TransportMap(64, 1e4, count=256, dtype=torch.float64),
    Pairwise(64, 1e2, count=100),
)
REHEARSED_LOSSES = (Distance(Case(24, 8)), Distance(Case(8, 40, problems=2)))
REHEARSED = (
    *REHEARSED_LOSSES,
    Root(6, 1e2),
    CovarianceDistance(2, 1e2, count=3, backward=False),
    AgainstMoments(Case(5, 8), 1e2, real_rows=40),
    Update(Case(4, 6, problems=3)),
)


def plain_iteration(real: Tensor, fake: Tensor) -> Tensor:
    """Our method as well as plain torch can do it: float32 products, fused epilogues, P held fixed."""
    x, y = oracle.prepared(real), oracle.prepared(fake)
    traces = x.square().sum((-2, -1)) + y.square().sum((-2, -1))
    if x.shape[-2] > 2 * x.shape[-1]:  # below that, a QR costs more than the smaller products save
        x = torch.linalg.qr(x, mode="r").R
    m = x @ y.mT
    with torch.no_grad():
        p = (m / torch.linalg.matrix_norm(m, keepdim=True)).reshape(-1, *m.shape[-2:])
        for a, b, c in polar_schedule(p.dtype, p.shape[-2]):
            g = p @ p.mT
            p = torch.baddbmm(p, torch.baddbmm(g, g, g, beta=b, alpha=c) if c else b * g, p, beta=a)
    return traces - 2 * (p.view_as(m) * m).sum((-2, -1))


def _compiled_paper(real: Tensor, _: Tensor) -> Callable[[Tensor], Tensor]:
    torch.compiler.reset()  # each shape is compiled for itself, and there are more than torch keeps
    compiled = torch.compile(
        familiar.paper, dynamic=False, backend="inductor" if real.is_cuda else "aot_eager"
    )
    return lambda fake: compiled(real, fake)


def contests(rehearsal: bool) -> list[Contest]:
    """The most important first."""
    if rehearsal:
        return [Contest(problem, headline=True) for problem in REHEARSED]
    stacks = [Contest(problem, headline=problem is STACKS[0]) for problem in STACKS]
    return sorted(
        [*CONTESTS, *stacks], key=lambda contest: (contest.problem not in TARGETS, not contest.headline)
    )


def routes(contest: Contest) -> dict[str, Route]:
    problem = contest.problem
    # Without a card, `auto` would take the C++ kernels and rehearse nothing.
    ours = problem.ours("cupy" if problem in REHEARSED_LOSSES else "auto")
    found = {OURS: ours, **({OURS + GRAPHED: ours} if problem.capturable else {})}
    found |= {TORCH: problem.ours("torch"), **problem.rivals()}
    if contest.group == PAPER_GROUP or problem in REHEARSED_LOSSES:
        found |= {
            PAPER: familiar.paper,
            ITERATION + GRAPHED: plain_iteration,
            TORCH + GRAPHED: found[TORCH],
            COMPILED + GRAPHED: Kept(_compiled_paper),
            TRITON: problem.ours("triton"),
            TRITON + GRAPHED: problem.ours("triton"),
        }
    return found
