"""`distance` as a module, and the Fréchet loss of a moving average."""

import math
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .distributed import global_batch, has_ranks
from .functional import BackendName, Covariance, Expression, distance
from .ops import checks, compat
from .ops.distance import check_options
from .statistics import arrays
from .statistics.arrays import Array
from .statistics.moments import Moments
from .statistics.stored import Conversion, Stored, destination, float64_home
from .tolerances import ORTHOGONAL


class BuresLoss(nn.Module):
    """The squared Bures distance between real and fake features, reduced over leading dimensions.

    Args:
        reduction: "mean", "sum" or "none".
        distributed: Take the loss of the global batch. Every rank gets the same value, and gradients
            averaged over the ranks, as DDP does, equal one process's. Nothing communicates without this,
            or without a process group.
        process_group: The ranks that share a batch; all of them by default.

    The other arguments are those of `distance`.
    """

    squared = True  # for a pickled module that has no such attribute

    def __init__(
        self,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
        distributed: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        center: bool = True,
        normalize: bool = True,
        covariance: Covariance = "sum",
        eps: float = 1e-6,
        expression: Expression = "auto",
        squared: bool = True,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__()
        checks.one_of("reduction", reduction, ("mean", "sum", "none"))
        check_options(covariance, eps, expression, backend)
        _check_group(distributed, process_group)
        self.reduction, self.distributed, self.process_group = reduction, distributed, process_group
        self.center, self.normalize, self.eps, self.squared = center, normalize, eps, squared
        self.covariance, self.expression, self.backend = covariance, expression, backend

    def forward(self, phi_real: Array, phi_fake: Array) -> Tensor:
        phi_real = _batches("phi_real", phi_real, phi_fake)
        phi_fake = _batches("phi_fake", phi_fake, phi_real)
        if self.distributed and has_ranks():
            phi_real = global_batch("phi_real", phi_real, self.process_group)
            phi_fake = global_batch("phi_fake", phi_fake, self.process_group)
        values = distance(
            phi_real,
            phi_fake,
            center=self.center,
            normalize=self.normalize,
            covariance=self.covariance,
            eps=self.eps,
            expression=self.expression,
            squared=self.squared,
            backend=self.backend,
        )
        if self.reduction == "none" or values.dim() == 0:
            return values
        return values.mean() if self.reduction == "mean" else values.sum()

    def extra_repr(self) -> str:
        shown = (
            "reduction",
            "distributed",
            "center",
            "normalize",
            "covariance",
            "eps",
            "expression",
            "squared",
            "backend",
        )
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


class _State(NamedTuple):
    """A target and a moving average, whose covariance C is held as its trace and as R C R^T.

    A batch of n rows arrives with the weight n - 1, which shrinks by `decay` at every later step.
    """

    target_mean: Tensor
    target_trace: Tensor
    target_factor: Tensor  # R, with as many rows as its rank. They are orthogonal
    weight: Tensor  # of all batches; in a pause, minus the steps that are left
    mean: Tensor
    trace: Tensor
    gram: Tensor
    # What speaks against an average: its jitter, or in a pause the variance that batches have yet to take.
    doubt: Tensor = torch.zeros((), device="cpu")  # for a pickle that has none

    @staticmethod
    def shapes(k: int, d: int) -> list[tuple[int, ...]]:
        return [(d,), (), (k, d), (), (d,), (), (k, k), ()]

    @property
    def average(self) -> tuple[Tensor, ...]:
        return self[3:]

    def copied(self, device: torch.device) -> "_State":
        home = float64_home(device)
        with torch.inference_mode(False):  # training writes the copy in place
            if self.mean.is_meta:  # as after `to_empty`, until a checkpoint is loaded
                return _State(
                    *(torch.full_like(t, torch.nan, dtype=torch.float64, device=home) for t in self)
                )
            return _State(*(t.to(home, torch.float64, copy=True).contiguous() for t in self))

    def in_eigenbasis(self) -> "_State":
        """A stored state may have any factor R. Turning R and R C R^T together changes no value."""
        r = self.target_factor.double()
        products = r @ r.mT
        if r.is_meta or not products.triu(1).abs().max() > ORTHOGONAL * products.max():
            return self
        u = torch.linalg.svd(r, full_matrices=False).U
        return self._replace(target_factor=u.mT @ r, gram=u.mT @ self.gram.double() @ u).copied(r.device)


class FrechetLoss(Stored):
    """The squared Fréchet distance from a moving average of generated features to fixed statistics.

    One small batch is nearest to a full covariance when it has too little variance, so training on batches
    alone shrinks a generator. An average over many steps does not (Yang et al. 2026, "Representation Fréchet
    Loss for Visual Generation"). The first call gives `frechet_distance(target, features)`.

    An average lags, which would make training swing. So the mean's gradient is the batch's own, the
    covariance's is corrected by what the batch says has changed, and an average that a batch contradicts is
    dropped. So is one under which the generator jitters by more than single batches would shrink it. The
    gradient's size does not depend on `decay`. Each batch is centred on itself, so that a moving mean never
    counts as variance. A batch that is suddenly far too large gets a gradient of zero.

    In eval mode a call scores its features alone. It leaves the average as it was, and so does a batch with a
    NaN or inf.

    Args:
        target: The statistics to approach, as they are now. The loss keeps its own copy.
        decay: What a step multiplies the weights of earlier batches by. 0 keeps nothing.
        distributed: Take the global batch. Every rank gets the same value and keeps the same average, and
            gradients averaged over the ranks, as DDP does, equal one process's.
        process_group: The ranks that share a batch; all of them by default.
        backend: "auto" takes the fastest that works on the device.
    """

    ENTRIES = _State._fields

    def __init__(
        self,
        target: Moments,
        *,
        decay: float = 0.99,
        distributed: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(target, Moments):
            raise TypeError(
                f"target must be Moments, got {type(target).__name__}: make them with "
                "Moments().update(features), Moments.load(path) or Moments.from_statistics(mean, covariance)"
            )
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, got {decay}")
        checks.one_of("backend", backend, checks.BACKENDS)
        _check_group(distributed, process_group)
        self.decay, self.backend = decay, backend
        self.distributed, self.process_group = distributed, process_group
        device = target.tally.origin.device
        mean, factor = target.mean, target.factored(device)
        r = factor.r[: max(int(factor.rank), 1)]
        zeros = (r.new_zeros(shape) for shape in _State.shapes(*r.shape)[3:])
        self._state = _State(mean, r.square().sum(), r, *zeros).copied(device).in_eigenbasis()

    def forward(self, features: Array) -> Tensor:
        """Features of shape (n, d) give a scalar on their device: float64 for float64, else float32."""
        if self.training and compat.is_in_backward():
            raise RuntimeError(
                "FrechetLoss would count this batch twice: call it outside torch.utils.checkpoint"
            )
        d, is_array = self._state.mean.shape[0], not isinstance(features, Tensor)
        features = arrays.squeezed(arrays.as_tensor("features", features))
        if is_array:
            features = features.to(self._state.mean.device)
        if self.distributed and has_ranks():
            features = global_batch("features", features, self.process_group)
        if arrays.as_rows("features", features, d).shape[1] != d:
            raise ValueError(f"features must have shape (rows, {d}), got {tuple(features.shape)}")
        checks.batch("features", features, least_rows=2)
        home = float64_home(features.device)
        if self._state.mean.device != home:
            self._follow(home)
        state, options = self._state, (self.backend, float(self.decay), self.training)
        given = state.target_factor, state.target_mean, state.mean, state.gram, state.target_trace
        value, *average = torch.ops.bures._frechet_step.default(
            features.to(home), [*given, state.weight, state.trace, state.doubt], *options
        )
        if self.training:
            # Through views, because torch 2.11 compiles away a write to a float64 scalar.
            compat.copy_each([t[None] for t in state.average], [t[None] for t in average])
        return value.to(features.device)

    def reset(self) -> None:
        """Forget all earlier batches."""
        for held in self._state.average:
            held.zero_()

    def extra_repr(self) -> str:
        return f"decay={self.decay}, distributed={self.distributed}, backend={self.backend!r}"

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        doubt = self._state.doubt.to(self._state.weight, copy=True)
        self._state = self._state._replace(doubt=doubt).in_eigenbasis()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "weight" in state_dict:  # format 1 has no doubt
            state_dict.setdefault(prefix + "doubt", torch.zeros(()))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @compat.not_compiled
    def _follow(self, device: torch.device) -> None:
        """Not compiled, because no graph may own the state."""
        with compat.outside_transforms():
            self._state = self._state.copied(device)

    def _entries(self) -> tuple[Tensor, ...]:
        return tuple(t.clone() for t in self._state)

    def _restore(self, *entries: Tensor) -> None:
        state, shapes = _State(*entries), [tuple(t.shape) for t in entries]
        expected = _State.shapes(math.isqrt(state.gram.numel()), len(self._state.mean))
        if shapes != expected:
            raise ValueError(f"their shapes must be {expected}, got {shapes}")
        if not all(t.is_meta or t.isfinite().all() for t in entries):
            raise ValueError("they hold NaN or infinite values")
        self._state = state.in_eigenbasis().copied(self._state.mean.device)

    def _move(self, convert: Conversion) -> None:
        device = float64_home(destination(convert, self._state.mean.device))
        if device != self._state.mean.device:
            self._state = self._state.copied(device)


def _check_group(distributed: bool, process_group: "dist.ProcessGroup | None") -> None:
    if process_group is not None and not distributed:
        raise ValueError("process_group has no effect without distributed=True")


def _batches(name: str, phi: Array, other: Array) -> Tensor:
    """An array takes the device and precision of a tensor on the other side."""
    if not isinstance(phi, Tensor):
        phi = arrays.as_tensor(name, phi)
        if isinstance(other, Tensor):
            phi = phi.to(other.device, torch.promote_types(other.dtype, torch.float32))
    phi = arrays.squeezed(phi)
    if phi.dim() > 3:  # read as a stack of tiny problems, they would give a plausible and meaningless loss
        raise ValueError(
            f"{name} has shape {tuple(phi.shape)}, which looks like feature maps: flatten them with "
            f"{name}.flatten(1). For stacks of problems in 4 or more dimensions, call bures_ops.distance"
        )
    return phi
