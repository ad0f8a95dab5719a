"""`torch.ops.bures.covariance_distance`, and its two halves for callers that keep a factor."""

import torch
from torch import Tensor

from ..backends import select
from ..backends.operands import wide_dtype
from ..linalg import covariance as maths
from ..linalg.factor import factor_matrix
from . import checks
from .dispatch import Kernel
from .registration import Differentiable


def _covariance_distance(kernel: Kernel, a: Tensor, b: Tensor, *, backend: str = "auto") -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    a, b = checks.matrix("a", a), checks.matrix("b", b)
    dims = len(checks.pair("a and b", a, b)) + 2
    # Not expanded: the kernel factors each matrix once, however many pairs it is in.
    return kernel([t[(None,) * (dims - t.dim())] for t in (a, b)], backend)[0]


def _forward(inputs: list[Tensor], backend: str) -> list[Tensor]:
    a, b = inputs
    return maths.forward(select(backend, a.device), a, b)


def _backward(
    upstream: Tensor, inputs: list[Tensor], saved: list[Tensor], needs: list[bool], backend: str
) -> list[Tensor]:
    return maths.backward(select(backend, upstream.device), upstream, saved, needs)


def _fake(inputs: list[Tensor], backend: str) -> list[Tensor]:
    a, b = inputs
    pairs = torch.broadcast_shapes(a.shape, b.shape)
    outputs = [a.new_empty(pairs[:-2])]
    for t in inputs:
        outputs += [
            t.new_empty(t.shape, dtype=wide_dtype(t.device)),
            t.new_empty(t.shape[:-1], dtype=torch.int32),
        ]
    return [*outputs, a.new_empty(pairs)]


Differentiable("covariance_distance", "str backend", _forward, _fake, _backward).publish(
    'covariance_distance(Tensor a, Tensor b, *, str backend="auto") -> Tensor', _covariance_distance
)


@torch.library.custom_op("bures::_factor", mutates_args=())
def factor(a: Tensor, backend: str) -> Tensor:
    """The wide R with R^T R = A, or NaN. Not differentiable."""
    return factor_matrix(select(backend, a.device), a.contiguous()).r


@torch.library.custom_op("bures::_factor_distance", mutates_args=())
def factor_distance(ra: Tensor, rb: Tensor, backend: str) -> Tensor:
    """The distance between the covariances of two results of `factor`. Not differentiable."""
    return maths.from_factors(select(backend, ra.device), ra, rb, ra.dtype)[0]


factor.register_fake(lambda a, backend: a.new_empty(a.shape, dtype=wide_dtype(a.device)))
factor_distance.register_fake(lambda ra, rb, backend: ra.new_empty(ra.shape[:-2]))
