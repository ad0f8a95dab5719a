"""Problems with sizes on both sides of every tile edge, each with its answer by float64 decomposition."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from bench import oracle
from bures_ops.backends.operands import Factor
from bures_ops.backends.reference import Backend
from bures_ops.backends.schedule import minimax_schedule, polar_schedule
from bures_ops.linalg import rows as routes
from bures_ops.tolerances import Cutoff

from ..subject import task_of

F32, F64 = torch.float32, torch.float64
LOSS = routes.Options(
    "auto", keeps=True, center=True, eps=1e-6, covariance="sum", measures=False, means=False
)
# The contract's bound for gradients, and a tighter one where no ill-conditioning excuses an error.
GRADIENT = {F32: 3e-4, F64: 1e-8}
PLAIN = {F32: 1e-5, F64: 1e-12}


class Edge(NamedTuple):
    name: str
    inputs: Callable  # () -> tensors
    compute: Callable  # (backend, *inputs) -> tensors
    answer: Callable  # (*inputs as float64) -> tensors
    tolerance: float
    slow: bool = False


def gaussian(*shape, dtype=F64, seed=0):
    return torch.randn(*shape, dtype=F64, generator=torch.Generator().manual_seed(sum(shape) + seed)).to(
        dtype
    )


def with_spectrum(entries, height, width, smallest, symmetric=False):
    u, _, vh = torch.linalg.svd(gaussian(entries, height, width), full_matrices=False)
    values = smallest ** torch.linspace(0, 1, min(height, width), dtype=F64)
    return u * values @ (u.mT if symmetric else vh)


def polar(height, width, dtype, entries=2, slow=False):
    def answer(m):
        u, _, vh = torch.linalg.svd(m, full_matrices=False)
        return [u @ vh]

    scales = torch.tensor([1e-30, 1e30], dtype=F64)[:entries, None, None]
    return Edge(
        f"polar-{height}x{width}-{dtype}",
        lambda: [(with_spectrum(entries, height, width, 0.1) * scales).to(dtype)],
        lambda backend, m: [backend.polar(m, polar_schedule(dtype, min(height, width)))],
        answer,
        PLAIN[dtype],
        slow,
    )


def product(n, k, m, flips, dtype=F32):
    def compute(backend, a, b):
        a, b = (t.mT.contiguous().mT if flip else t for t, flip in zip((a, b), flips, strict=True))
        return [backend.matmul(a, b, F32)]

    return Edge(
        f"matmul-{n}x{k}x{m}-{flips[0]:d}{flips[1]:d}-{dtype}",
        lambda: [gaussian(2, n, k, dtype=dtype) * 1e20, gaussian(2, k, m, dtype=dtype, seed=1) * 1e-25],
        compute,
        lambda a, b: [a @ b],
        1e-6,
    )


def factor_and_solve(d, rank, dtype, slow=False):
    """R, its pivots and W. The answer is the plain-torch factor, and `test_edges` checks R^T R against A."""

    def inputs():
        rows = with_spectrum(2, rank, d, 0.01)
        return [rows.mT @ rows, gaussian(2, d, d, dtype=dtype)]

    def compute(backend, a, b):
        r, pivots = backend.cholesky(a, Cutoff(1e-10, 1e-12))
        return [r.mT @ r, r, pivots.double(), backend.solve(Factor(r, pivots), b)]

    def answer(a, b):
        return [a, *compute(Backend(), a, b)[1:]]

    return Edge(f"cholesky-{d}-rank{rank}-{dtype}", inputs, compute, answer, 1e-10, slow)


def checked(d, dtype, slow=False):
    """Five matrices: of rank 3 with uneven columns, just indefinite, just skew, with a NaN, and zero."""

    def inputs():
        rows = gaussian(3, d) * torch.logspace(0, -2, d, dtype=F64) * 1e15
        a = (rows.mT @ rows).repeat(5, 1, 1)
        a[1, -1, -1] -= 2e-4 * a[0].norm() + a[0, -1, -1]
        a[2, -1, 0] += 3e-4 * a[0].norm()
        a[3, 0, -1], a[4] = torch.nan, 0
        return [a.to(dtype)]

    def compute(backend, a):
        r, pivots = backend.checked_cholesky(a, Cutoff(4e-6, 1e-9), 1e-4, 1e-4)
        return [r.isnan().double().mean((1, 2)), r[::4], pivots[::4].double()]

    def answer(a):
        return [torch.tensor([0, 1, 1, 1, 0], dtype=F64), *compute(Backend(), a)[1:]]

    return Edge(f"checked-{d}-{dtype}", inputs, compute, answer, 1e-12, slow)


def sylvester(d, dtype, slow=False, entries=2):
    def inputs():
        s, g = with_spectrum(entries, d, d, 0.3, symmetric=True), gaussian(entries, d, d)
        return [(1e10 * (s + s.mT)).to(dtype), (1e-10 * (g + g.mT)).to(dtype)]

    def answer(s, g):
        values, vectors = torch.linalg.eigh(s)
        return [
            vectors @ (vectors.mT @ g @ vectors / (values[..., None] + values[..., None, :])) @ vectors.mT
        ]

    schedule = minimax_schedule(0.03, PLAIN[dtype] / 100, 3)
    name = f"sylvester-{d}-{dtype}"
    return Edge(
        name, inputs, lambda backend, s, g: [backend.sylvester(s, g, schedule)], answer, PLAIN[dtype], slow
    )


def route_of(expression, dtype, measures):
    route = routes.KERNEL if expression == "kernel" else routes.CHOLESKY if dtype == F32 else routes.QR
    return route, LOSS._replace(measures=measures, features=expression == "feature")


def loss(n, m, d, expression, dtype=F32, needs=(True, True), entries=1, slow=False, measures=False):
    def inputs():
        x, y = gaussian(entries, n, d), gaussian(entries, m, d, seed=1)
        y[:, : min(n, m)] += 2 * x[:, : min(n, m)]  # X Y^T stays well-conditioned
        return [(x + 3).to(dtype), (y - 5).to(dtype), torch.linspace(2, 3, entries, dtype=dtype)]

    def compute(backend, x, y, upstream):
        route, options = route_of(expression, dtype, measures)
        return route.with_gradients(
            task_of(route, backend, options, x, y)._replace(needs=needs), upstream, x, y
        )

    def answer(x, y, upstream):
        value = torch.sub(*oracle.terms(x.requires_grad_(needs[0]), y.requires_grad_(needs[1])))
        return [value, *torch.autograd.grad(value, [t for t in (x, y) if t.requires_grad], upstream)]

    return Edge(
        f"{expression}-{n}x{m}x{d}-{dtype}" + "-measured" * measures,
        inputs,
        compute,
        answer,
        GRADIENT[dtype],
        slow,
    )


def idle(d, dtype):
    """A matrix of zeros takes no step and gives zeros, beside one that is iterated."""

    def compute(backend, a):
        short = 1e-2, PLAIN[dtype] / 100
        return [
            backend.polar(a, minimax_schedule(*short, 5)),
            backend.sylvester(a, 2 * a, minimax_schedule(*short, 3)),
        ]

    def inputs():
        return [torch.stack([torch.zeros(d, d), 3 * torch.eye(d)]).to(dtype)]

    return Edge(f"idle-{d}-{dtype}", inputs, compute, lambda a: [a / 3, a / 3], PLAIN[dtype])


X_ONLY, Y_ONLY = (True, False), (False, True)
FLIPS = ((False, False), (False, True), (True, False))

# The cases that reach a kernel of bures_ops/cuda.
SMALL_POLAR = [
    polar(*shape, dtype) for dtype in (F32, F64) for shape in ((1, 1), (16, 15), (3, 17), (32, 32))
]
FACTORS = [
    *(
        factor_and_solve(d, rank, F32)
        for d, rank in ((1, 1), (16, 16), (17, 9), (32, 32), (33, 33), (128, 5))
    ),
    factor_and_solve(15, 4, F64),
    factor_and_solve(64, 20, F64),
    factor_and_solve(129, 3, F64),
    factor_and_solve(65, 65, F64, slow=True),
    factor_and_solve(128, 128, F32, slow=True),
    factor_and_solve(193, 193, F64, slow=True),
]
SMALL_FEATURES = [
    loss(16, 17, 3, "feature", entries=2),
    loss(65, 33, 16, "feature"),
    loss(32, 31, 17, "feature"),
    loss(64, 65, 32, "feature", needs=X_ONLY),
    loss(256, 257, 33, "feature", needs=Y_ONLY),
    loss(300, 140, 65, "feature", entries=2, slow=True),
    loss(270, 280, 129, "feature", slow=True),
]
EVERY_EDGE = [
    *SMALL_POLAR,
    *FACTORS,
    *SMALL_FEATURES,
    *(polar(*shape, dtype) for dtype in (F32, F64) for shape in ((33, 20), (64, 64))),
    *(polar(*shape, F32) for shape in ((65, 64), (128, 128), (129, 5))),
    polar(128, 129, F32, entries=1),
    polar(5, 65, F64),
    polar(3, 513, F32, entries=1),
    polar(129, 192, F32, slow=True),
    polar(256, 256, F32, entries=1, slow=True),
    polar(512, 128, F32, entries=1, slow=True),
    polar(257, 320, F32, entries=1, slow=True),
    polar(129, 65, F64, slow=True),
    *(product(*shape, flips) for flips in FLIPS for shape in ((32, 33, 31), (33, 32, 64), (65, 31, 129))),
    *(product(*shape, (False, True), F64) for shape in ((32, 32, 32), (33, 65, 31))),
    *(checked(d, dtype) for dtype in (F32, F64) for d in (32, 33)),
    checked(129, F32, slow=True),
    *(sylvester(d, dtype, slow=d > 64) for dtype in (F32, F64) for d in (16, 17, 32, 33, 65)),
    sylvester(64, F32),
    sylvester(260, F32, slow=True, entries=1),
    loss(32, 31, 32, "kernel", entries=2),
    loss(33, 32, 63, "kernel", entries=2),
    loss(64, 64, 256, "kernel", needs=X_ONLY),
    loss(65, 63, 257, "kernel", needs=Y_ONLY),
    loss(128, 68, 260, "kernel", needs=Y_ONLY),
    loss(4, 3, 2305, "kernel", needs=X_ONLY),
    loss(129, 7, 65, "kernel"),
    loss(257, 8, 36, "kernel", needs=X_ONLY),
    loss(32, 33, 257, "kernel", F64),
    loss(32, 33, 257, "kernel", measures=True),
    *(idle(d, dtype) for d, dtype in ((3, F32), (33, F32), (65, F64))),
    idle(129, F32)._replace(slow=True),
    loss(129, 4, 31, "kernel", F64, slow=True),
    loss(132, 129, 300, "kernel", entries=2, slow=True),
]
