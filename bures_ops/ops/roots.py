"""`torch.ops.bures.sqrtm` and `torch.ops.bures.inv_sqrtm`."""

from typing import Any

from torch import Tensor

from ..backends import select
from ..linalg import roots as maths
from . import checks
from .dispatch import Kernel
from .registration import Differentiable


def _sqrtm(kernel: Kernel, a: Tensor, *, backend: str = "auto") -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    return kernel([checks.matrix("a", a)], backend, False, None)[0]


def _inv_sqrtm(kernel: Kernel, a: Tensor, *, rtol: float | None = None, backend: str = "auto") -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    if rtol is not None and not 0 <= rtol < 1:
        raise ValueError(f"rtol must be at least 0 and below 1, got {rtol}")
    return kernel([checks.matrix("a", a)], backend, True, rtol)[0]


def _forward(inputs: list[Tensor], backend: str, inverse: bool, rtol: float | None) -> list[Tensor]:
    return maths.forward(select(backend, inputs[0].device), inputs[0], inverse, rtol)


def _backward(
    upstream: Tensor,
    inputs: list[Tensor],
    saved: list[Tensor],
    needs: Any,
    backend: str,
    inverse: bool,
    _: Any,
) -> list[Tensor]:
    return [maths.backward(select(backend, upstream.device), upstream, saved, inverse)]


def _fake(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    (a,) = inputs
    return [a.new_empty(a.shape), a.new_empty(a.shape), a.new_empty(a.shape[:-1])]


ROOT = Differentiable(
    "root", "str backend, bool inverse, float? rtol", _forward, _fake, _backward, saves_result=True
)
ROOT.publish('sqrtm(Tensor a, *, str backend="auto") -> Tensor', _sqrtm)
ROOT.publish('inv_sqrtm(Tensor a, *, float? rtol=None, str backend="auto") -> Tensor', _inv_sqrtm)
