"""Gaussian transport by POT and pyRiemann, which take tensors or arrays. They are slow to import."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import ot
import torch
from pyriemann.geometry import base, distance, geodesic, mean
from torch import Tensor


def on_arrays(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def call(*tensors: Tensor) -> Tensor:
        return torch.from_numpy(function(*(t.cpu().numpy() for t in tensors))).to(tensors[0].device)

    return call


def pot_map(a: Any, b: Any) -> Any:
    origin = a.reshape(-1)[: a.shape[-1]]  # the means do not enter the matrix
    return ot.gaussian.bures_wasserstein_mapping(origin, origin, a, b)[0]


def pyriemann_map(a: Any, b: Any) -> Any:
    """It has no map of its own, so this is the formula on its roots."""
    root, inverse = base.sqrtm(a), base.invsqrtm(a)
    return inverse @ base.sqrtm(root @ b @ root) @ inverse


def pot_geodesic(a: Any, b: Any, t: float) -> Any:
    """It has no geodesic of its own, so this is the formula on its map."""
    cross = a @ pot_map(a, b)
    return (1 - t) ** 2 * a + t**2 * b + t * (1 - t) * (cross + cross.swapaxes(-1, -2))


def pyriemann_geodesic(a: Any, b: Any, t: float) -> Any:
    return geodesic.geodesic_wasserstein(a, b, t)


def pot_barycenter(covariances: Any, steps: int) -> Any:
    return ot.gaussian.bures_barycenter_gradient_descent(covariances, num_iter=steps, eps=0)


def pot_barycenter_by_roots(covariances: Any, change: float) -> Any:
    return ot.gaussian.bures_barycenter_fixpoint(covariances, num_iter=200, eps=change)


def pyriemann_barycenter(covariances: Any, steps: int) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Convergence not reached")
        return mean.mean_wasserstein(covariances, tol=0, maxiter=steps)


def pot_pairwise(a: Any) -> Any:
    """All p x p pairs, which takes each matrix's root once."""
    return ot.gaussian.bures_distance(a, a) ** 2


def pyriemann_pairwise(a: Any) -> Any:
    """Half the pairs, a row at a time, with one root a row. Its `pairwise_distance` loops over the pairs."""
    table = a.new_zeros(len(a), len(a)) if isinstance(a, Tensor) else np.zeros((len(a), len(a)), a.dtype)
    for i in range(1, len(a)):
        table[i, :i] = distance.distance_wasserstein(a[:i], a[i], squared=True)
    return table + table.T
