"""What happens to any call: for each operator, its solvers in order, and when each is tried.

A solver takes the problems that it can vouch for, and hands the rest to the next one that applies. The
last takes anything. Each is right at any size, so a condition that is a matter of speed may be only a guess.

Some are kernels that run a whole operator in one call, and only the first of those that applies is tried.
"lanes" gives each problem one lane of a vector, "native" the CPU's cores, "threads" one thread of a GPU, and
"programs" one of its programs.
"library" is torch's own Cholesky and eigensolver, checked. It refuses everything while a graph is captured.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..backends.cpp_plans import LARGEST_IN_LANES, MOST_DIMENSIONS
from ..backends.reference import Backend
from ..geometry import mean, newton, transport
from ..kernels.common.tuning import LARGEST_IN_A_PROGRAM, THREAD_SIZES
from ..linalg import covariance, few_rows, roots, rows, running, running_library, spectral
from ..linalg.route import Route, Spec, Task
from ..tolerances import F32, F64

# A batch with more rows than this has work enough for whole vectors of its own.
MOST_ROWS_IN_LANES = 256
# Broadcast pairs whose copies hold up to this many elements are quicker as copies, which a kernel can take.
COPIED_ELEMENTS = 2**16
# By backend, the size from which an eigensolver beats the iteration on a CPU. Both work in float64.
ROOT_FROM = {"cpp": 56, "torch": 8}
INVERSE_ROOT_FROM = {"cpp": 24, "torch": 8}
# Without threads, the C++ kernels lose to a threaded LAPACK from about this size on. It is an estimate.
UNTHREADED_UP_TO = 512
# From this many features on, fewer rows than features are quicker against the triangle of a kept factor.
TRIANGLE_FROM = 512
# On a card, more problems than this hide one another's latency.
FEW_PAIRS = 16


class Call(NamedTuple):
    """All that is known of a call before its numbers are."""

    backend: str
    device: torch.device
    inputs: Sequence[Spec]
    options: Any
    is_threaded: bool = True

    @property
    def d(self) -> int:
        return self.inputs[0].shape[-1]

    @property
    def heights(self) -> tuple[int, int]:
        return self.inputs[0].shape[-2], self.inputs[-1].shape[-2]

    @property
    def broadcasts(self) -> bool:
        return self.inputs[0].shape[:-2] != self.inputs[-1].shape[:-2]

    @property
    def pairs(self) -> int:
        return math.prod(map(max, self.inputs[0].shape[:-2], self.inputs[-1].shape[:-2]))

    @property
    def is_cheap_to_copy(self) -> bool:
        return self.pairs * sum(self.heights) * self.d <= COPIED_ELEMENTS


class Solver(NamedTuple):
    name: str
    applies: Callable[[Call], bool]
    # A function, or a route with a state of its own. None stands for the backend's kernel of this name.
    run: Any = None


def _always(call: Call) -> bool:
    return True


def _on_cpp(call: Call) -> bool:
    return call.backend == "cpp"


def _is_tiny_on_cpp(call: Call) -> bool:
    return _on_cpp(call) and call.d <= LARGEST_IN_LANES


def _fits_lanes(call: Call, more_dimensions: int = 0) -> bool:
    """Factoring a tiny matrix again for each pair is quicker than fetching its factor. No other is."""
    dimensions = len(call.inputs[0].shape) - 2 + more_dimensions if call.broadcasts or more_dimensions else 0
    return _is_tiny_on_cpp(call) and dimensions <= MOST_DIMENSIONS


def _fits_threads(call: Call) -> bool:
    return call.backend in ("triton", "cupy") and call.d in THREAD_SIZES


def _fits_programs(call: Call) -> bool:
    return call.backend in ("triton", "cupy") and call.d <= LARGEST_IN_A_PROGRAM


def _rows_fit_lanes(call: Call) -> bool:
    is_tall = call.options.features and call.d < min(call.heights) and max(call.heights) <= MOST_ROWS_IN_LANES
    return _fits_lanes(call) and is_tall and not (call.broadcasts or call.options.keeps)


def _rows_fit_natively(call: Call) -> bool:
    return (
        _on_cpp(call) and not call.broadcasts and not (call.options.features and call.d > min(call.heights))
    )


def _on_torch_and_a_cpu(call: Call) -> bool:
    return call.backend == "torch" and call.device.type == "cpu"


def _suits_library(call: Call) -> bool:
    size = min(call.d, *call.heights)
    if _on_cpp(call):
        return not call.is_threaded and size > UNTHREADED_UP_TO
    return call.backend == "torch" or size > Backend.most_iterated


def _rows_suit_library(call: Call) -> bool:
    """On a card the training loss never waits."""
    may_wait = call.options.measures or _on_cpp(call) or _on_torch_and_a_cpu(call)
    is_flat = call.options.features and call.d + call.options.center > min(call.heights)
    return may_wait and _suits_library(call) and not (call.broadcasts or is_flat)


def _on_a_cpu_from(sizes: dict[str, int]) -> Callable[[Call], bool]:
    return lambda c: c.device.type == "cpu" and c.backend in sizes and c.d >= sizes[c.backend]


# Only the last keeps state. The others work it out again.
_KERNELS = (
    Solver("lanes", lambda c: _fits_lanes(c) and not c.options.keeps),
    Solver("threads", lambda c: _fits_threads(c) and not c.options.keeps),
    Solver("programs", lambda c: _fits_programs(c) and not c.options.keeps),
    Solver("library", lambda c: _suits_library(c) and not c.broadcasts),
    Solver("native", lambda c: _on_cpp(c) and not c.broadcasts),
)
_BETWEEN_FACTORS = (Solver("polar factor", _always, covariance.by_polar_factor),)

SOLVERS: dict[str, Sequence[Solver]] = {
    # Also frechet_distance. `expression` below has said whether M is d x d or n x m.
    "distance": (
        Solver("lanes", _rows_fit_lanes),
        Solver("library", _rows_suit_library),
        Solver("native", _rows_fit_natively),
        Solver(
            "eigenvalues", lambda c: _on_torch_and_a_cpu(c) and not c.options.measures, rows.by_polar_factor
        ),
        Solver("fixed schedule", lambda c: not (c.options.measures or _on_cpp(c)), rows.by_fixed_schedule),
        Solver("polar factor", _always, rows.by_polar_factor),
    ),
    "covariance_distance": (*_KERNELS, *_BETWEEN_FACTORS),
    "pairwise": (
        Solver("lanes", lambda c: _fits_lanes(c, more_dimensions=1)),
        Solver("threads", _fits_threads),
        Solver("programs", _fits_programs),
        *_BETWEEN_FACTORS,
    ),
    "sqrtm": (
        *_KERNELS,
        Solver("eigenvectors", _on_a_cpu_from(ROOT_FROM), spectral.ROOT),
        Solver("iteration", _always, roots.ROOT),
    ),
    "inv_sqrtm": (
        *_KERNELS,
        Solver("eigenvectors", _on_a_cpu_from(INVERSE_ROOT_FROM), spectral.INVERSE_ROOT),
        Solver("iteration", _always, roots.INVERSE_ROOT),
    ),
    # Also geodesic. A kernel factors a matrix again for each of its pairs.
    "transport_map": (
        Solver("lanes", _is_tiny_on_cpp),
        Solver("threads", _fits_threads),
        Solver("programs", _fits_programs),
        Solver("library", lambda c: _suits_library(c) and (not c.broadcasts or c.is_cheap_to_copy)),
        Solver("native", lambda c: _on_cpp(c) and (not c.broadcasts or c.is_cheap_to_copy)),
        Solver("any rank", _on_cpp, transport.by_kernel_at_rank),
        Solver("polar factor", _always, transport.by_factors),
    ),
    # These are kinds of step. Each goes on from where the one before it stalled.
    "barycenter": (
        Solver("newton", lambda c: c.d <= newton.LARGEST, mean.by_newton),
        Solver("lanes", _is_tiny_on_cpp),
        Solver("threads", _fits_threads),
        Solver("programs", _fits_programs),
        Solver("rational steps", _always, mean.by_quick_steps),
        Solver("iterated steps", _always, mean.by_exact_steps),
    ),
    # frechet_distance of Moments and one batch, where nothing traces the call. It hands on to "distance".
    "against_moments": (
        Solver(
            "triangle",
            lambda c: (_on_cpp(c) or _on_torch_and_a_cpu(c)) and c.heights[0] < c.d >= TRIANGLE_FROM,
            few_rows.by_triangle,
        ),
    ),
    "FrechetLoss": (
        Solver(
            "eigenvectors", lambda c: not _on_cpp(c) or _suits_library(c), running_library.by_eigenvectors
        ),
        Solver("inverse root", _on_cpp, running.by_inverse_root),
        Solver("polar factor", _always, running.by_polar_factor),
    ),
}


def task_for(
    operator: str, backend: Backend, device: torch.device, inputs: Sequence[Spec], options: Any
) -> Task:
    call = Call(backend.name, device, inputs, options, backend.is_threaded)
    chosen = [solver for solver in SOLVERS[operator] if solver.applies(call)]
    kernel = next((solver.name for solver in chosen if solver.run is None), None)
    return Task(backend, options, kernel, tuple(solver.run for solver in chosen if callable(solver.run)))


def route_for(operator: str, call: Call) -> Route:
    """The route of a root. The eigenvectors' own hands on to the iteration."""
    route: Route = next(s.run for s in SOLVERS[operator] if isinstance(s.run, Route) and s.applies(call))
    return route


def expression(call: Call, asked: str) -> str:
    """Whether a distance between batches takes the "feature" or the "kernel" expression."""
    (n, m), d, dtype, measures = call.heights, call.d, call.inputs[0].dtype, call.options.measures
    if measures and d <= min(n, m):  # only a factor holds columns whose units are far apart
        return "feature"
    if asked != "auto":
        return asked
    if torch.SymInt in map(type, (*call.inputs[0].shape, *call.inputs[1].shape)):
        # The full count of operations would tie a compiled graph to nearly these sizes.
        return "feature" if d < n and d < m else "kernel"
    if call.device.type == "cuda" and dtype == F32 and not measures:
        return quicker_expression(n, m, d, call.pairs)
    if _on_cpp(call) and dtype == F64 and d >= min(n, m):  # a singular covariance would need a QR
        return "kernel"
    return cheaper_expression(n, m, d)


def cheaper_expression(n: int, m: int, d: int) -> str:
    """By operation count."""
    if d < min(n, m):
        return "feature"
    kernel, feature = _operations(n, m, d)
    return "feature" if feature < kernel else "kernel"


def quicker_expression(n: int, m: int, d: int, pairs: int) -> str:
    """For the float32 training loss on a card, where a few small problems are bound by latency.

    The microseconds are estimates for an H100, from instruction counts. No card has tuned them.
    """

    def iteration(side: int) -> int:  # in one program, in strips, or in three launches a step
        return 15 if side <= 32 else 30 if side <= 64 else 70 if side <= 128 else 150 if side <= 256 else 170

    if pairs > FEW_PAIRS:
        return cheaper_expression(n, m, d)
    kernel, feature = (pairs * count / 1e8 for count in _operations(n, m, d))
    kernel += 35 + iteration(max(n, m))
    feature += 50 + iteration(d) + 1.9 * d  # the factor and its solve go one pivot after another
    return "feature" if feature < kernel else "kernel"


def _operations(n: int, m: int, d: int) -> tuple[int, int]:
    """Of the kernel and of the feature expression, whose float64 work counts twice."""

    def iteration(height: int, width: int) -> int:
        short = min(height, width)
        return 14 * short * short * (3 * max(height, width) + short)

    return 4 * n * m * d + iteration(n, m), 6 * (n + m) * d * d + 16 * d * d * d + iteration(d, d)
