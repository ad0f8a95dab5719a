"""What is timed: each contest is one problem, our route first, its rivals, and the oracle's answer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

import bures_ops

from . import baselines, cases, oracle, routes
from .timing import forward_backward

OURS = "bures_ops"
# A value, and its gradient unless the route is forward only.
Answer = tuple[Tensor, Tensor | None]
Call = Callable[[], Answer]


class Entries(NamedTuple):
    calls: dict[str, Call]
    expected: Answer
    route: str  # how ours computes it
    scale: float | None = None  # what a value's error is relative to; by default the value's own norm

    def errors(self, name: str) -> tuple[float, float | None]:
        (value, gradient), (true_value, true_gradient) = self.calls[name](), self.expected
        gap = (value.to(true_value) - true_value).norm() / (self.scale or true_value.norm())
        if gradient is None or true_gradient is None:
            return float(gap), None
        return float(gap), oracle.relative_error(gradient, true_gradient)


class Contest(NamedTuple):
    topic: str
    problem: str
    rivals: tuple[str, ...]
    build: Callable[[torch.device], Entries]


def _distance_rivals(case: cases.Case) -> dict[str, baselines.Distance]:
    rivals: dict[str, baselines.Distance] = {
        "svdvals": baselines.svdvals,
        "paper": baselines.paper,
        "eigvalsh float64": baselines.eigvalsh,
    }
    if case.problems == 1:
        rivals["paper, compiled"] = _compiled_paper
        if case.features <= 2048:  # POT works on d x d matrices
            rivals["POT"] = baselines.pot
    return rivals


def _compiled_paper(real: Tensor, fake: Tensor) -> Tensor:
    return _compile_once(baselines.paper)(real, fake)


@functools.cache
def _compile_once(function: baselines.Distance) -> baselines.Distance:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _distance(case: cases.Case, device: torch.device) -> Entries:
    real, fake = cases.features(case, device)
    functions = {OURS: bures_ops.distance, **_distance_rivals(case)}
    expected = forward_backward(lambda *pair: torch.sub(*oracle.terms(*pair)), real, fake.double())()
    calls: dict[str, Call] = {name: forward_backward(f, real, fake) for name, f in functions.items()}
    return Entries(calls, expected, routes.of_distance(real, fake), float(oracle.terms(real, fake)[0].norm()))


def _fid(device: torch.device) -> Entries:
    import ot
    from torchmetrics.image.fid import _compute_fid

    x, y = (t.double() for t in cases.features(cases.Case(6000, 2048), device))
    mean_x, a, mean_y, b = x.mean(0), x.mT.cov(), y.mean(0), y.mT.cov()
    shift = (mean_x - mean_y).square().sum()

    def by_scipy() -> Tensor:
        first, second = a.cpu().numpy(), b.cpu().numpy()
        return shift + np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)

    def by_cholesky() -> Tensor:
        m = torch.linalg.cholesky(a).mT @ torch.linalg.cholesky(b)
        return shift + (a + b).trace() - 2 * torch.linalg.eigvalsh(m @ m.mT).clamp_min(0).sqrt().sum()

    values: dict[str, Callable[[], Tensor]] = {
        OURS: lambda: shift + bures_ops.covariance_distance(a, b),
        "SciPy sqrtm": by_scipy,
        "torchmetrics": lambda: _compute_fid(mean_x, a, mean_y, b),
        "POT": lambda: ot.gaussian.bures_wasserstein_distance(mean_x, mean_y, a, b) ** 2,
        "cholesky + eigvalsh": by_cholesky,
    }
    calls = {name: _forward_only(value) for name, value in values.items()}
    return Entries(calls, (shift + oracle.covariance_distance(a, b), None), routes.of_covariance_distance(a))


def _frechet_loss(device: torch.device) -> Entries:
    real, fake = cases.features(cases.Case(6000, 2048), device)
    fake, fixed = fake[:256].clone(), bures_ops.Moments().update(real)
    mean, root = fixed.mean, oracle.root(fixed.covariance)

    def loss(
        mean: Tensor, root: Tensor, nuclear: Callable[[Tensor, Tensor], Tensor]
    ) -> Callable[[Tensor], Tensor]:
        trace = root.square().sum()

        def of(y: Tensor) -> Tensor:
            y = y.to(root.dtype)
            rows = (y - y.mean(0)) / (len(y) - 1) ** 0.5
            return (y.mean(0) - mean).square().sum() + trace + rows.square().sum() - 2 * nuclear(root, rows)

        return of

    def usual(root: Tensor, rows: Tensor) -> Tensor:
        return torch.linalg.eigvalsh(root @ (rows.mT @ rows) @ root).clamp_min(1e-30).sqrt().sum()

    def singular(root: Tensor, rows: Tensor) -> Tensor:
        return torch.linalg.svdvals(rows @ root).sum()

    functions: dict[str, Callable[[Tensor], Tensor]] = {
        OURS: functools.partial(bures_ops.frechet_distance, fixed),
        "eigvalsh(R C R)": loss(mean.float(), root.float(), usual),
        "svdvals": loss(mean.float(), root.float(), singular),
    }
    calls: dict[str, Call] = {name: forward_backward(f, fake) for name, f in functions.items()}
    expected = forward_backward(loss(mean, root, singular), fake.double())()
    return Entries(calls, expected, routes.of_distance(root.float(), fake))


def _all_pairs(device: torch.device) -> Entries:
    import ot

    a, b = (cases.covariances(32, count=64, condition=100, seed=seed).to(device) for seed in (0, 1))
    expected = oracle.covariance_distance(a[:, None], b[None])
    a, b = a.float(), b.float()
    calls = {
        OURS: _forward_only(lambda: bures_ops.covariance_distance(a[:, None], b[None])),
        "POT": _forward_only(lambda: ot.gaussian.bures_distance(a, b) ** 2),
    }
    return Entries(calls, (expected, None), routes.of_covariance_distance(a))


def _root(d: int, count: int, device: torch.device) -> Entries:
    a = cases.covariances(d, count).to(device, torch.float32)
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        OURS: bures_ops.sqrtm,
        "eigh float64": baselines.eigh_root,
        "eigh float32": functools.partial(baselines.eigh_root, dtype=torch.float32),
    }
    calls: dict[str, Call] = {name: forward_backward(f, a) for name, f in functions.items()}
    calls["SciPy, forward only"] = _forward_only(lambda: scipy.linalg.sqrtm(a.double().cpu().numpy()).real)
    return Entries(calls, forward_backward(baselines.eigh_root, a.double())(), routes.of_sqrtm(a))


def _forward_only(value: Callable[[], Any]) -> Call:
    return lambda: (torch.as_tensor(value()), None)


CONTESTS = (
    *(
        Contest("distance", str(case), tuple(_distance_rivals(case)), functools.partial(_distance, case))
        for case in (*cases.PAPER_SHAPES, cases.TINY_PROBLEMS)
    ),
    Contest(
        "frechet",
        "FID from 2048x2048 statistics",
        ("SciPy sqrtm", "torchmetrics", "POT", "cholesky + eigvalsh"),
        _fid,
    ),
    Contest(
        "frechet", "loss, 256x2048 against fixed statistics", ("eigvalsh(R C R)", "svdvals"), _frechet_loss
    ),
    Contest("frechet", "all pairs of 64 and 64 covariances, 32x32", ("POT",), _all_pairs),
    *(
        Contest(
            "sqrtm",
            str(cases.Case(d, d, count)),
            ("eigh float64", "eigh float32", "SciPy, forward only"),
            functools.partial(_root, d, count),
        )
        for d, count in [(16, 4096), *((2**power, 1) for power in range(6, 12))]
    ),
)
