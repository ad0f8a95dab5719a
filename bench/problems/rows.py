"""Problems on two batches of rows."""

import dataclasses
import math
from functools import partial
from typing import Literal

import torch
from torch import Tensor

import bures_ops

from .. import bounds, cases, oracle
from ..baselines import rows
from ..bounds import Standard
from ..cases import Case
from .base import BackendName, Problem, Route, spectrum_label


@dataclasses.dataclass(frozen=True)
class OnRows(Problem):
    """Gaussian rows whose covariance has the given condition, or without one, discriminator features."""

    case: Case
    condition: float | None = None
    _: dataclasses.KW_ONLY
    real_rows: int | None = None  # where the two batches differ
    pairs: bool = False

    @property
    def shape(self) -> str:
        if self.pairs:
            return f"pairs of {self.case}"
        return str(self.case) if self.real_rows is None else f"{self.real_rows} and {self.case}"

    def inputs(self) -> tuple[Tensor, ...]:
        n, m = self.real_rows or self.case.rows, self.case.rows
        case = self.case._replace(rows=max(n, m))
        real, fake = cases.features(case) if self.condition is None else cases.gaussian(case, self.condition)
        real, fake = (batch.to(self.dtype, copy=True) for batch in (real[..., :n, :], fake[..., :m, :]))
        return real[:, None] if self.pairs else real, fake

    def _spreads(self) -> dict[str, tuple[rows.Spread, torch.dtype]]:
        found: dict[str, tuple[rows.Spread, torch.dtype]] = {
            f"svdvals {label}": (rows.svdvals, dtype) for label, dtype in self._dtypes().items()
        }
        routes = {"eigh": rows.by_gram}
        if (self.real_rows or self.case.rows) > self.case.features:
            routes["Cholesky"] = rows.by_cholesky
        for name, route in routes.items():
            for label, (products, solver) in self._precisions().items():
                found[f"{name} {label}"] = partial(rows.hand_written, partial(route, solver=solver)), products
        for label, dtype in self._dtypes().items() if self._with_polar else ():
            found[f"polar {label}"] = partial(rows.hand_written, rows.by_polar), dtype
        return found

    def _standard(self, inputs: tuple[Tensor, ...], *, normalize: bool, frechet: bool) -> Standard:
        real, fake = inputs[0].double(), inputs[1].double().detach().requires_grad_(self.backward)
        (n, d), m = real.shape[-2:], fake.shape[-2]
        divisors = (n - 1, m - 1) if frechet else (math.sqrt(n / m), math.sqrt(m / n))
        x, y = (
            _at_most_square(oracle.prepared(batch, normalize=normalize)) / math.sqrt(divisor)
            for batch, divisor in zip((real, fake), divisors, strict=True)
        )
        singular = torch.linalg.svdvals(x @ y.mT)[..., : min(n - 1, m - 1, d)]
        traces = x.square().sum((-2, -1)) + y.square().sum((-2, -1))
        value = traces - 2 * singular.sum(-1)
        if frechet:
            value = value + (real.mean(-2) - fake.mean(-2)).square().sum(-1)
        gradient = torch.autograd.grad(value.sum(), fake)[0] if self.backward else None

        value, traces = value.detach(), traces.detach()
        (x_norm, x_condition), (y_norm, y_condition) = _norm_and_condition(x, n), _norm_and_condition(y, m)
        separated = bool((singular[..., -1] >= 1e-3 * x_norm * y_norm).all())
        bound: Tensor | float = bounds.training_loss(self.dtype)
        if not normalize:
            bound = bounds.measured_rows(self.dtype, max(x_condition, y_condition), value / traces)
        return Standard(value, gradient, bound, bounds.gradient(self.dtype, separated), traces)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distance(OnRows):
    normalize: bool = True
    interface: Literal["distance", "BuresLoss", "ops.distance"] = "distance"

    @property
    def name(self) -> str:
        function = self.interface if self.normalize else f"{self.interface} raw"
        return self._named(function, self.shape, spectrum_label(self.condition))

    def ours(self, backend: BackendName) -> Route:
        if self.interface == "BuresLoss":
            return bures_ops.BuresLoss(normalize=self.normalize, backend=backend)
        function = bures_ops.distance if self.interface == "distance" else torch.ops.bures.distance
        return partial(function, normalize=self.normalize, backend=backend)

    def rivals(self) -> dict[str, Route]:
        return {
            name: partial(rows.distance, *spread, normalize=self.normalize)
            for name, spread in self._spreads().items()
        }

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        return self._standard(inputs, normalize=self.normalize, frechet=False)


class Frechet(OnRows):
    @property
    def name(self) -> str:
        return self._named("frechet_distance", self.shape, spectrum_label(self.condition))

    def ours(self, backend: BackendName) -> Route:
        return partial(bures_ops.frechet_distance, backend=backend)

    def rivals(self) -> dict[str, Route]:
        return {name: partial(rows.frechet, *spread) for name, spread in self._spreads().items()}

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        return self._standard(inputs, normalize=False, frechet=True)


def _at_most_square(x: Tensor) -> Tensor:
    """Exact for the gradient too: a rotation onto the column space, held fixed."""
    if x.requires_grad and x.shape[-2] > x.shape[-1]:
        return torch.linalg.qr(x.detach()).Q.mT @ x
    return rows.reduced(x)


def _norm_and_condition(x: Tensor, row_count: int) -> tuple[Tensor, float]:
    """Each batch's largest singular value, and the worst condition of a covariance over its range."""
    variances = torch.linalg.eigvalsh(x.detach() @ x.detach().mT)[..., -min(row_count - 1, x.shape[-1]) :]
    return variances[..., -1].sqrt(), float((variances[..., -1] / variances[..., 0].clamp_min(0)).max())
