"""What `bench.gpu` times. A route is a call by name, eager or with GRAPHED after its name."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import bures_ops
from bures_ops.linalg.schedule import polar_schedule
from bures_ops.selection.table import select

from .. import baselines, cases, oracle
from ..cases import Case
from ..contests import CONTESTS, OURS, Call, Contest, Entries
from ..timing import forward_backward

GRAPHED = ", graphed"
PAPER, COMPILED, ITERATION, TORCH = "paper", "paper, compiled", "plain-torch iteration", "torch backend"
DISTANCE_RIVALS = (
    PAPER,
    "svdvals",
    "eigvalsh float64",
    *(name + GRAPHED for name in (ITERATION, TORCH, COMPILED)),
    "triton backend",
    "triton backend" + GRAPHED,
)
TARGET_SHAPES = (Case(256, 4096), Case(256, 128))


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


def _distance(case: Case, device: torch.device) -> Entries:
    real, fake = cases.features(case, device)
    on_card = device.type == "cuda"
    ours = select("auto" if on_card else "cupy", device).name
    torch.compiler.reset()  # each shape is compiled for itself, and there are more than torch keeps
    functions: dict[str, Callable[..., Tensor]] = {
        OURS: functools.partial(bures_ops.distance, backend="auto" if on_card else "cupy"),
        "triton backend": functools.partial(bures_ops.distance, backend="triton"),
        TORCH: functools.partial(bures_ops.distance, backend="torch"),
        ITERATION: plain_iteration,
        PAPER: baselines.paper,
        COMPILED: torch.compile(
            baselines.paper, dynamic=False, backend="inductor" if on_card else "aot_eager"
        ),
        "svdvals": baselines.svdvals,
        "eigvalsh float64": baselines.eigvalsh,
    }
    calls: dict[str, Call] = {name: forward_backward(f, real, fake) for name, f in functions.items()}
    real, fake = real.cpu(), fake.cpu().double()  # the oracle owes nothing to the card
    value, gradient = forward_backward(lambda y: torch.sub(*oracle.terms(real, y)), fake)()
    scale = float(oracle.terms(real, fake)[0].norm())
    return Entries(calls, (value.to(device), gradient.to(device)), ours, scale)


def _covariance_distance(d: int, device: torch.device) -> Entries:
    a, b = (cases.covariances(d, seed=seed)[0].to(device) for seed in (0, 1))

    def by_cholesky(a: Tensor, b: Tensor) -> Tensor:
        r = torch.linalg.cholesky(a)
        return (a + b).trace() - 2 * torch.linalg.eigvalsh(r.mT @ b @ r).clamp_min(1e-30).sqrt().sum()

    functions: dict[str, Callable[..., Tensor]] = {
        OURS: bures_ops.covariance_distance,
        "cholesky + eigvalsh": by_cholesky,
    }
    calls: dict[str, Call] = {name: forward_backward(f, a, b) for name, f in functions.items()}
    # The gradient is I less the optimal transport map from B to A.
    root = oracle.root(a)
    transport = root @ oracle.root(root @ b @ root, -0.5) @ root
    value = (a + b).trace() - 2 * (transport * b).sum()
    expected = value, torch.eye(d, dtype=a.dtype, device=device) - transport
    return Entries(calls, expected, select("auto", device).name, float((a + b).trace()))


def contests(rehearsal: bool) -> list[Contest]:
    others = [shape for shape in cases.PAPER_SHAPES if shape not in TARGET_SHAPES]
    shapes = [*TARGET_SHAPES, *others, Case(1024, 2048), Case(4096, 256), cases.TINY_PROBLEMS]
    shared = [c for c in CONTESTS if c.topic == "sqrtm" or c.problem.startswith("loss")]
    if rehearsal:
        shapes = [Case(24, 8), Case(8, 40, problems=2)]
        shared = [c for c in shared if c.problem == "64x64"]
    d = 16 if rehearsal else 2048
    return [
        *(Contest("distance", str(s), DISTANCE_RIVALS, functools.partial(_distance, s)) for s in shapes),
        *(c._replace(rivals=tuple(name for name in c.rivals if "SciPy" not in name)) for c in shared),
        Contest(
            "covariance_distance",
            f"{d}x{d} float64",
            ("cholesky + eigvalsh",),
            functools.partial(_covariance_distance, d),
        ),
    ]
