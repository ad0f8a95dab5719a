"""Problems on `Moments`, `FrechetLoss` and `fid`."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import bures_ops

from .. import bounds, cases
from ..baselines import familiar, rows, statistics
from ..bounds import Standard
from ..cases import Case
from .base import BackendName, Kept, Problem, Route, spectrum_label
from .matrices import CovarianceDistance
from .rows import Frechet


class AgainstMoments(Frechet):
    """The Fréchet loss. Every route keeps what it likes of the real rows."""

    @property
    def name(self) -> str:
        return self._named("frechet_distance", f"Moments, {self.case}", spectrum_label(self.condition))

    def ours(self, backend: BackendName) -> Route:
        def prepare(real: Tensor, _: Tensor) -> statistics.Loss:
            return partial(bures_ops.frechet_distance, bures_ops.Moments().update(real), backend=backend)

        return Kept(prepare)

    def rivals(self) -> dict[str, Route]:
        found: dict[str, Route] = {}

        def add(name: str, route: rows.NormRoute, keep: Callable[..., Tensor], *dtypes: torch.dtype) -> None:
            products, kept = dtypes
            found[name] = Kept(partial(statistics.hand_written, route, lambda r: keep(r).to(kept), products))

        for label, (products, solver) in self._precisions().items():
            if self.case.rows > self.case.features:
                add(f"Cholesky {label}", rows.by_factor, torch.t, products, solver)
            else:
                add(f"eigh {label}", partial(rows.by_gram, solver=solver), torch.clone, products, products)
        for label, dtype in self._dtypes().items():
            found[f"svdvals {label}"] = Kept(partial(statistics.autograd, statistics.svdvals, dtype))
            if self._with_polar:
                add(f"polar {label}", rows.by_polar, torch.clone, dtype, dtype)
            if self.case.rows <= self.case.features:
                add(f"eigh YCY {label}", rows.by_covariance, lambda r: r.mT @ r, dtype, dtype)
        return found

    def familiar(self) -> dict[str, Route]:
        if self.case.rows > self.case.features:
            return {}
        return {"eigvalsh(R C R)": Kept(partial(statistics.autograd, familiar.sandwich, self.dtype))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BetweenMoments(Frechet):
    """Two sets of statistics that have been scored before, so every route has both factors."""

    dtype: torch.dtype = torch.float64
    backward: bool = False

    @property
    def name(self) -> str:
        return self._named(
            "frechet_distance", f"2 Moments, {self.case.features}", spectrum_label(self.condition)
        )

    def ours(self, backend: BackendName) -> Route:
        def prepare(*batches: Tensor) -> statistics.Loss:
            x, y = (bures_ops.Moments().update(batch) for batch in batches)
            return lambda _: bures_ops.frechet_distance(x, y, backend=backend)

        return Kept(prepare)

    def rivals(self) -> dict[str, Route]:
        return {
            "eigh f64": Kept(partial(statistics.between, False)),
            "svdvals f64": Kept(partial(statistics.between, True)),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class FewSamples(Frechet):
    """A score from fewer samples than features."""

    dtype: torch.dtype = torch.float64
    backward: bool = False

    def familiar(self) -> dict[str, Route]:
        from ..baselines import libraries  # noqa: F401  (before the clock starts)

        return {"np.cov, SciPy": statistics.scipy_from_features}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FidCall(CovarianceDistance):
    """`fid` on NumPy arrays."""

    dtype: torch.dtype = torch.float64
    backward: bool = False
    capturable = False

    @property
    def name(self) -> str:
        return self._named("fid", self.shape, self.spectrum)

    def ours(self, backend: BackendName) -> Route:
        def score(a: Tensor, b: Tensor) -> Tensor:
            first, second = (t.numpy() if t.is_cpu else t for t in (a, b))
            return a.new_tensor(bures_ops.fid(first[0], first, first[0], second, backend=backend))

        return score


@dataclasses.dataclass(frozen=True)
class LossStep(Problem):
    """A step of `FrechetLoss` whose average has full rank. Without a condition, on discriminator features."""

    case: Case
    condition: float | None = None
    capturable = False
    DECAY = 0.99

    @property
    def name(self) -> str:
        return self._named("FrechetLoss", self.case, spectrum_label(self.condition))

    def inputs(self) -> tuple[Tensor, ...]:
        n, d, _ = self.case
        whole = Case(3 * d + n, d)
        real, fake = (
            cases.features(whole) if self.condition is None else cases.gaussian(whole, self.condition)
        )
        return tuple(rows.to(self.dtype, copy=True) for rows in (real, fake[n:], fake[:n]))

    def ours(self, backend: BackendName) -> Route:
        def prepare(real: Tensor, past: Tensor, _: Tensor) -> statistics.Loss:
            loss = bures_ops.FrechetLoss(bures_ops.Moments().update(real), decay=self.DECAY, backend=backend)
            loss(past)
            average = [t.clone() for t in loss._state.average]

            def step(y: Tensor) -> Tensor:
                for held, before in zip(loss._state.average, average, strict=True):
                    held.copy_(before)  # so that each call is the same step. It counts against us
                value: Tensor = loss(y)
                return value

            return step

        return Kept(prepare)

    def _route(self, step: statistics.StepRoute) -> Route:
        return Kept(partial(statistics.averaged, step, self.DECAY))

    def rivals(self) -> dict[str, Route]:
        return {
            "eigh low-rank f64": self._route(statistics.step_by_low_rank),
            "svdvals f64": self._route(statistics.step_by_svdvals),
        }

    def familiar(self) -> dict[str, Route]:
        return {"eigvalsh(R C R) f64": self._route(statistics.step_by_sandwich)}

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        wide = tuple(t.double() for t in inputs)
        value, gradient = self.call(self._route(statistics.step_by_svdvals), wide)()
        traces = wide[0].var(0).sum() + torch.cat(wide[1:]).var(0).sum()
        return Standard(
            value, gradient, bounds.training_loss(self.dtype), bounds.gradient(self.dtype), traces
        )


@dataclasses.dataclass(frozen=True)
class Update(Problem):
    """A whole stream and then its covariance, so that work which a route puts off is timed too."""

    case: Case
    backward: bool = dataclasses.field(default=False, kw_only=True)
    capturable = False

    @property
    def name(self) -> str:
        return self._named("Moments.update", self.case, "")

    def inputs(self) -> tuple[Tensor, ...]:
        return (cases.gaussian(self.case, condition=1e2)[0].to(self.dtype),)

    def ours(self, backend: BackendName) -> Route:
        def stream(batches: Tensor) -> Tensor:
            moments = bures_ops.Moments()
            for batch in batches:
                moments.update(batch)
            return moments.covariance

        return stream

    def rivals(self) -> dict[str, Route]:
        return {"addmm_ f64": statistics.running_sums}

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        covariance = inputs[0].double().flatten(0, 1).mT.cov()
        return Standard(covariance, None, bounds.COVARIANCE, bounds.gradient(self.dtype))
