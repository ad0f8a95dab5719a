"""Problems on covariance matrices."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import bures_ops

from .. import bounds, cases, oracle
from ..baselines import covariances, roots
from ..baselines.nuclear import trace
from ..bounds import Standard
from ..cases import Case
from ..timing import forward_backward
from .base import BackendName, Problem, Route, spectrum_label


@dataclasses.dataclass(frozen=True)
class OnMatrices(Problem):
    """d x d matrices with random axes. `condition` is over the non-zero eigenvalues."""

    d: int
    condition: float
    _: dataclasses.KW_ONLY
    count: int = 1
    rank: int | None = None

    @property
    def shape(self) -> Case:
        return Case(self.d, self.d, self.count)

    @property
    def spectrum(self) -> str:
        return spectrum_label(self.condition) if self.rank is None else f"rank {self.rank}"

    def _matrices(self, seed: int) -> Tensor:
        stack = cases.covariances(self.d, self.count, self.condition, seed, self.rank)
        return stack.squeeze(0).to(self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CovarianceDistance(OnMatrices):
    pairs: bool = False

    @property
    def name(self) -> str:
        if self.pairs:
            return self._named("covariance_distance", f"pairs of {self.shape}", "")
        return self._named("covariance_distance", self.shape, self.spectrum)

    def inputs(self) -> tuple[Tensor, ...]:
        # At one scale a long stack holds nearly equal pairs, whose tighter bound would bar the quick rivals.
        a, b = self._matrices(0), 2 * self._matrices(1)
        return a[:, None] if self.pairs else a, b

    def ours(self, backend: BackendName) -> Route:
        return partial(bures_ops.covariance_distance, backend=backend)

    def rivals(self) -> dict[str, Route]:
        functions: dict[str, Callable[..., Tensor]] = {
            "Cholesky": covariances.eigvalsh,
            "svdvals": covariances.svdvals,
        }
        if self.rank is not None:
            factorise = partial(covariances.eigh_factor, rank=self.rank)
            functions = {
                "eigh": partial(covariances.eigvalsh, factorise=factorise),
                "svdvals": partial(covariances.svdvals, factorise=factorise),
            }
        elif self._with_polar:
            functions["polar"] = covariances.polar
        if self.d == 2:
            functions["closed form"] = covariances.closed_form
        return self._in_each_dtype(functions)

    def familiar(self) -> dict[str, Route]:
        from ..baselines import libraries

        return {"POT": libraries.pot} if self.pairs and not self.backward else {}

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        return self._standard(inputs, self.condition)

    def _factor(self, a: Tensor) -> Tensor:
        """The oracle's L with L L^T = A."""
        return torch.linalg.cholesky(a) if self.rank is None else oracle.root(a, rank=self.rank)

    def _standard(self, inputs: tuple[Tensor, ...], condition: float) -> Standard:
        def exact(a: Tensor, b: Tensor) -> Tensor:
            cross = self._factor(a).mT @ self._factor(b)
            return trace(a) + trace(b) - 2 * torch.linalg.svdvals(cross).sum(-1)

        a, b = (matrix.double() for matrix in inputs)
        value, gradient = self.call(exact, (a, b))()
        traces = trace(a) + trace(b)
        bound = bounds.covariance_distance(self.dtype, condition, self.d, value / traces)
        return Standard(value, gradient, bound, bounds.gradient(self.dtype), traces, symmetric=True)


@dataclasses.dataclass(frozen=True)
class Fid(CovarianceDistance):
    """The covariances of 3 d rows of discriminator features, with both factorisations timed."""

    condition: float = float("nan")  # the features decide it
    _: dataclasses.KW_ONLY
    dtype: torch.dtype = torch.float64
    backward: bool = False

    @property
    def spectrum(self) -> str:
        return "FID"

    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(batch.double().mT.cov() for batch in cases.features(Case(3 * self.d, self.d)))

    def familiar(self) -> dict[str, Route]:
        from ..baselines import libraries

        if self.backward:
            return {}
        return {
            "POT": libraries.pot,
            "torchmetrics": libraries.torchmetrics_fid,
            "SciPy": libraries.scipy_fid,
        }

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        values = torch.linalg.eigvalsh(torch.stack(inputs))
        return self._standard(inputs, float((values[:, -1] / values[:, 0].clamp_min(0)).max()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Root(OnMatrices):
    inverse: bool = False

    @property
    def name(self) -> str:
        return self._named("inv_sqrtm" if self.inverse else "sqrtm", self.shape, self.spectrum)

    @property
    def rtol(self) -> float:
        """The cut that a user who knows the matrices to be singular would give to a rival."""
        return 0 if self.rank is None else 100 * torch.finfo(self.dtype).eps

    def inputs(self) -> tuple[Tensor, ...]:
        return (self._matrices(0),)

    def upstream(self, last: Tensor) -> Tensor:
        return torch.randn(last.shape, generator=torch.Generator().manual_seed(2)).to(last)

    def ours(self, backend: BackendName) -> Route:
        return partial(bures_ops.inv_sqrtm if self.inverse else bures_ops.sqrtm, backend=backend)

    def rivals(self) -> dict[str, Route]:
        functions: dict[str, Callable[..., Tensor]] = {
            "eigh": partial(roots.eigh, inverse=self.inverse, rtol=self.rtol)
        }
        if not self.inverse and hasattr(torch.linalg, "matrix_sqrth"):
            functions["sqrth"] = torch.linalg.matrix_sqrth
        if self.d == 2:
            functions["closed form"] = partial(roots.closed_form, inverse=self.inverse)
        return self._in_each_dtype(functions)

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        a = inputs[0].double()
        value, gradient = oracle.root(a, -0.5 if self.inverse else 0.5, self.rank), None
        if self.backward:
            exact = partial(roots.eigh, inverse=self.inverse, rtol=self.rtol)
            gradient = forward_backward(exact, a, upstream=self.upstream(a))()[1]
        singular = self.rank is not None
        bound = bounds.root(self.dtype, self.condition, self.d, inverse=self.inverse, singular=singular)
        return Standard(value, gradient, bound, bounds.gradient(self.dtype), symmetric=True)
