"""Problems on singular covariances whose rank nobody is told. They are values alone."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import bounds, cases, oracle
from ..baselines import covariances, roots
from ..bounds import Standard
from .base import Route
from .matrices import CovarianceDistance, OnMatrices, Root

SOURCES: dict[str, Callable[[int, int], Tensor]] = {
    "ReLU": cases.relu_covariance,
    "bfloat16": cases.bfloat16_covariance,
    "sensors": cases.sensor_covariance,
    "MNIST": cases.digit_covariance,
}


@dataclasses.dataclass(frozen=True)
class OnData(OnMatrices):
    condition: float = float("nan")  # the data decides it
    _: dataclasses.KW_ONLY
    source: str
    backward: bool = False

    @property
    def spectrum(self) -> str:
        return self.source

    def _matrices(self, seed: int) -> Tensor:
        return SOURCES[self.source](self.d, seed).to(self.dtype)


@dataclasses.dataclass(frozen=True)
class DataRoot(OnData, Root):
    """In float32. A root is that of the nearest semi-definite matrix, and an inverse root must whiten."""

    def rivals(self) -> dict[str, Route]:
        rtol = bounds.FLOAT32_NOISE if self.inverse else 0
        functions: dict[str, Callable[..., Tensor]] = {
            "eigh": partial(roots.eigh, inverse=self.inverse, rtol=rtol),
            "eigh live": partial(roots.on_live, inverse=self.inverse, rtol=rtol),
        }
        if self.inverse:
            functions["unit eigh"] = partial(roots.whitening, cut=rtol, by_svd=False)
            functions["unit svd"] = partial(roots.whitening, cut=rtol, by_svd=True)
        return self._in_each_dtype(functions)

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        a, no_gradient = inputs[0].double(), 0
        if self.inverse:
            return bounds.Whitening(a, None, bounds.PROJECTOR, no_gradient)
        bound = bounds.root(self.dtype, self.condition, self.d, inverse=False, singular=True)
        return Standard(oracle.root(a), None, bound, no_gradient)


@dataclasses.dataclass(frozen=True)
class DataDistance(OnData, CovarianceDistance):
    """In float64, where the data's least eigenvalues stand clear of the rounding."""

    dtype: torch.dtype = dataclasses.field(default=torch.float64, kw_only=True)

    def _factor(self, a: Tensor) -> Tensor:
        return covariances.cut_factor(a, self.d * torch.finfo(self.dtype).eps)

    def rivals(self) -> dict[str, Route]:
        return {
            "eigh live f64": partial(covariances.eigvalsh, factorise=self._factor),
            "svdvals live f64": partial(covariances.svdvals, factorise=self._factor),
        }

    def standard(self, inputs: tuple[Tensor, ...]) -> Standard:
        spectra = [self._factor(a).square().sum(0) for a in inputs]
        return self._standard(inputs, max(float(values[-1] / values[0]) for values in spectra))
