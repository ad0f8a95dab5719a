"""Problems of Gaussian transport, against POT and pyRiemann on tensors and on NumPy arrays."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

import bures_ops

from .. import bounds, cases
from ..baselines import covariances
from ..baselines.nuclear import trace
from ..bounds import Standard
from .base import BackendName, Route
from .matrices import OnMatrices

# What docs/transport.md promises up to condition 1e4.
MAP_BOUND = {torch.float32: 1e-6, torch.float64: 1e-8}
BARYCENTER_BOUND = {torch.float32: 1e-6, torch.float64: 1e-11}
# Above this size NumPy starts threads, which would idle on the next route's cores.
LARGEST_RACED_ARRAY = 32

Functions = dict[str, Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class OnGaussians(OnMatrices):
    function: ClassVar[str]
    capturable = False

    @property
    def name(self) -> str:
        return self._named(self.function, self.shape, self.spectrum)

    @abc.abstractmethod
    def libraries(self, on_arrays: bool) -> Functions: ...

    def ours(self, backend: BackendName) -> Route:
        return partial(getattr(bures_ops, self.function), backend=backend)

    def rivals(self) -> dict[str, Route]:
        return self._in_each_dtype(self.libraries(False)) | self._on_arrays(self.d <= LARGEST_RACED_ARRAY)

    def familiar(self) -> dict[str, Route]:
        return self._on_arrays(self.d > LARGEST_RACED_ARRAY)

    def _on_arrays(self, wanted: bool) -> dict[str, Route]:
        from ..baselines.geometry import on_arrays

        functions = self.libraries(True) if wanted and not self.backward else {}
        return self._in_each_dtype({f"{name} np": on_arrays(f) for name, f in functions.items()})

    def _probe(self, *shape: int) -> Tensor:
        probe = torch.randn(shape, generator=torch.Generator().manual_seed(2))
        return probe + probe.mT


@dataclasses.dataclass(frozen=True)
class TransportMap(OnGaussians):
    function = "transport_map"

    def inputs(self) -> tuple[Tensor, ...]:
        return self._matrices(0), 2 * self._matrices(1)

    def upstream(self, last: Tensor) -> Tensor:
        return self._probe(*last.shape).to(last)

    def libraries(self, on_arrays: bool) -> Functions:
        from ..baselines import geometry

        return self._able({"POT": geometry.pot_map, "pyRiemann": geometry.pyriemann_map}, on_arrays)

    def _able(self, functions: Functions, on_arrays: bool) -> Functions:
        """POT's map takes a stack only of tensors."""
        return {
            name: f for name, f in functions.items() if not (name == "POT" and on_arrays and self.count > 1)
        }

    def exact(self, a: Tensor, b: Tensor) -> Tensor:
        lower = torch.linalg.cholesky(a)
        return torch.linalg.solve_triangular(
            lower.mT, facing(lower.mT, torch.linalg.cholesky(b).mT), upper=True
        )

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        value, gradient = self.call(self.exact, tuple(t.double() for t in inputs))()
        return Standard(value, gradient, MAP_BOUND[self.dtype], bounds.gradient(self.dtype), symmetric=True)


@dataclasses.dataclass(frozen=True)
class Geodesic(TransportMap):
    function = "geodesic"
    t: ClassVar[float] = 0.3

    def ours(self, backend: BackendName) -> Route:
        return partial(bures_ops.geodesic, t=self.t, backend=backend)

    def libraries(self, on_arrays: bool) -> Functions:
        from ..baselines import geometry

        functions = {"POT": geometry.pot_geodesic, "pyRiemann": geometry.pyriemann_geodesic}
        return self._able({name: partial(f, t=self.t) for name, f in functions.items()}, on_arrays)

    def exact(self, a: Tensor, b: Tensor) -> Tensor:
        ra, rb = (torch.linalg.cholesky(t).mT for t in (a, b))
        r = torch.lerp(ra, facing(ra, rb), self.t)
        return r.mT @ r


@dataclasses.dataclass(frozen=True)
class Barycenter(OnGaussians):
    """Of `count` matrices. The libraries share one iteration, and are told the fewest steps that suffice."""

    function = "barycenter"

    def inputs(self) -> tuple[Tensor, ...]:
        return (self._matrices(0),)

    def upstream(self, last: Tensor) -> Tensor:
        return self._probe(self.d, self.d).to(last)

    def libraries(self, on_arrays: bool) -> Functions:
        from ..baselines import geometry

        steps, norm = self._steps
        functions: Functions = {"pyRiemann": partial(geometry.pyriemann_barycenter, steps=steps)}
        if not self.backward:  # one of POT's routes reads the tensors as arrays, and the other works in place
            functions["POT"] = partial(geometry.pot_barycenter, steps=steps)
            change = BARYCENTER_BOUND[self.dtype] * norm / 4
            functions["POT roots"] = partial(geometry.pot_barycenter_by_roots, change=change)
        return functions

    def rivals(self) -> dict[str, Route]:
        """pyRiemann's weights are float64, which torch will not multiply with float32."""
        return {name: route for name, route in super().rivals().items() if name != "pyRiemann f32"}

    @functools.cached_property
    def _steps(self) -> tuple[int, float]:
        """How many reach the bound, and the barycentre's norm."""
        *path, end = iterates(self.inputs()[0].double())
        errors = [float((s - end).norm() / end.norm()) for s in path]
        return 1 + sum(error > 0.9 * BARYCENTER_BOUND[self.dtype] for error in errors), float(end.norm())

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        value, gradient = self.call(lambda c: iterates(c)[-1], (inputs[0].double(),))()
        bound = BARYCENTER_BOUND[self.dtype]
        return Standard(value, gradient, bound, bounds.gradient(self.dtype), symmetric=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pairwise(OnGaussians):
    function = "pairwise"
    one_flat: bool = False  # the middle matrix lacks a rank

    @property
    def spectrum(self) -> str:
        return "one flat" if self.one_flat else super().spectrum

    def inputs(self) -> tuple[Tensor, ...]:
        stack = self._matrices(0)
        if self.one_flat:
            stack[self.count // 2] = cases.covariances(self.d, 1, self.condition, 1, self.d - 1)[0]
        return (stack,)

    def _factors(self, a: Tensor) -> Tensor:
        rtol = 100 * torch.finfo(self.dtype).eps
        return covariances.cut_factor(a, rtol) if self.one_flat else torch.linalg.cholesky(a)

    def rivals(self) -> dict[str, Route]:
        table = partial(covariances.table, factorise=self._factors)
        by_hand: Functions = {"eigh": partial(table, by_svd=False), "svdvals": partial(table, by_svd=True)}
        return super().rivals() | self._in_each_dtype({} if self.backward else by_hand)

    def libraries(self, on_arrays: bool) -> Functions:
        from ..baselines import geometry

        if self.one_flat:  # pyRiemann refuses it, and POT takes the root of a negative rounding error
            return {}
        functions: Functions = {"pyRiemann": geometry.pyriemann_pairwise}
        # POT takes a root, whose slope on the diagonal is infinite.
        return functions if self.backward else functions | {"POT": geometry.pot_pairwise}

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        def exact(a: Tensor) -> Tensor:
            lower = self._factors(a)
            nuclear = torch.stack([torch.linalg.svdvals(row.mT @ lower).sum(-1) for row in lower])
            return trace(a)[:, None] + trace(a) - 2 * nuclear

        a = inputs[0].double()
        (value, gradient), traces = self.call(exact, (a,))(), trace(a)[:, None] + trace(a)
        bound = bounds.covariance_distance(self.dtype, self.condition, self.d, value / traces)
        bound.fill_diagonal_(torch.inf)  # a user can zero it for nothing
        return Standard(value, gradient, bound, bounds.gradient(self.dtype), traces, symmetric=True)


def facing(r: Tensor, other: Tensor) -> Tensor:
    """The rotation of `other` that is nearest to `r`, by an SVD."""
    u, _, vh = torch.linalg.svd(r @ other.mT)
    turned: Tensor = u @ vh @ other
    return turned


def iterates(stack: Tensor) -> list[Tensor]:
    """The plain iteration for the barycentre, from the mean until float64's rounding."""
    factors, r = (torch.linalg.cholesky(t).mT for t in (stack, stack.mean(0)))
    path: list[Tensor] = []
    while len(path) < 2 or (path[-1] - path[-2]).norm() > 5e-14 * path[-1].norm():
        r = facing(r, factors).mean(0)
        path.append(r.mT @ r)
    return path
