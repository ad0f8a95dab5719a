"""`distance` as a module, and the Fréchet loss of a moving average."""

import math
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .backends.operands import wide_dtype
from .distributed import global_batch, has_ranks
from .functional import BackendName, Covariance, Expression, distance
from .ops import checks, compat
from .ops.distance import check_options
from .statistics.moments import Moments
from .statistics.stored import Conversion, Stored, destination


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

    def forward(self, phi_real: Tensor, phi_fake: Tensor) -> Tensor:
        _refuse_feature_maps("phi_real", phi_real)
        _refuse_feature_maps("phi_fake", phi_fake)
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
    target_factor: Tensor  # R, with as many rows as its rank
    weight: Tensor  # of all batches
    mean: Tensor
    trace: Tensor
    gram: Tensor

    @staticmethod
    def shapes(k: int, d: int) -> list[tuple[int, ...]]:
        return [(d,), (), (k, d), (), (d,), (), (k, k)]

    @property
    def average(self) -> tuple[Tensor, ...]:
        return self[3:]

    def copied(self, device: torch.device) -> "_State":
        wide = wide_dtype(device)
        with torch.inference_mode(False):  # training writes the copy in place
            if self.mean.is_meta:  # as after `to_empty`, until a checkpoint is loaded
                return _State(*(torch.full(t.shape, torch.nan, dtype=wide, device=device) for t in self))
            return _State(*(t.to(wide).to(device, copy=True).contiguous() for t in self))


class FrechetLoss(Stored):
    """The squared Fréchet distance from a moving average of generated features to fixed statistics.

    One small batch is nearest to a full covariance when it has too little variance, so training on batches
    alone shrinks a generator. An average over many steps does not (Yang et al. 2026, "Representation Fréchet
    Loss for Visual Generation"). The first call gives `frechet_distance(target, features)`.

    The covariance's gradient passes through the current batch alone, and is divided by that batch's share
    of the average, so that its size does not depend on `decay`. The mean's gradient is the batch's own, since
    a mean that lags makes training swing. Each batch is centred on itself, so that a moving mean never counts
    as variance.

    In eval mode a call leaves the average as it was, and so does a batch with a NaN or inf.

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
        mean, factor = target.factored(torch.float64, device)
        r = factor.r[: max(int(factor.rank), 1)]
        zeros = (r.new_zeros(shape) for shape in _State.shapes(*r.shape)[3:])
        self._state = _State(mean, r.square().sum(), r, *zeros).copied(device)

    def forward(self, features: Tensor) -> Tensor:
        """Features of shape (n, d) give a scalar on their device: float64 for float64, else float32."""
        if self.training and compat.is_in_backward():
            raise RuntimeError(
                "FrechetLoss would count this batch twice: call it outside torch.utils.checkpoint"
            )
        features = checks.computable("features", features)
        if self.distributed and has_ranks():
            features = global_batch("features", features, self.process_group)
        d = self._state.mean.shape[0]
        if features.dim() != 2 or features.shape[1] != d:
            hint = ". Flatten feature maps with features.flatten(1)" if features.dim() > 2 else ""
            raise ValueError(f"features must have shape (rows, {d}), got {tuple(features.shape)}{hint}")
        n = checks.batch("features", features, least_rows=2).shape[0]
        if self._state.mean.device != features.device:
            self._follow(features.device)
        old = self._state

        (before,) = (
            torch.ops.bures._snapshot.default([old.weight])
            if torch.compiler.is_dynamo_compiling()
            else [old.weight]
        )
        weight, rows = self.decay * before + (n - 1), features.to(old.mean.dtype)
        share, own_mean = (n - 1) / weight, rows.mean(0)
        rows = (rows - own_mean) * weight.rsqrt()
        growth = rows.square().sum()
        cross, gram = torch.ops.bures._running_root_trace.default(
            rows, (1 - share) * old.gram, old.target_factor, features.dtype == torch.float64, self.backend
        )
        mean, trace = old.mean.lerp(own_mean.detach(), share), (1 - share) * old.trace + growth.detach()
        spread = (old.target_trace + trace - 2 * cross.detach()).clamp_min(0)
        value = (mean - old.target_mean).square().sum() + spread
        if self.training:
            for held, new in zip(old.average, (weight, mean, trace, gram), strict=True):
                held.copy_(torch.where(value.to(features.dtype).isfinite(), new, held))

        # By chance alone a batch's mean adds its trace / n, which would reward a smaller variance. The
        # average's mean adds only `share` of that, so the rest is taken off.
        chance = (1 - share) * growth / (share * n)
        steering = (own_mean - old.target_mean).square().sum() - chance + (growth - 2 * cross) / share
        return (value + (steering - steering.detach())).to(features.dtype)

    def reset(self) -> None:
        """Forget all earlier batches."""
        for held in self._state.average:
            held.zero_()

    def extra_repr(self) -> str:
        return f"decay={self.decay}, distributed={self.distributed}, backend={self.backend!r}"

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
        self._state = state.copied(self._state.mean.device)

    def _move(self, convert: Conversion) -> None:
        device = destination(convert, self._state.mean.device)
        if device != self._state.mean.device:
            self._state = self._state.copied(device)


def _check_group(distributed: bool, process_group: "dist.ProcessGroup | None") -> None:
    if process_group is not None and not distributed:
        raise ValueError("process_group has no effect without distributed=True")


def _refuse_feature_maps(name: str, phi: Tensor) -> None:
    """Read as a stack of tiny problems, they would give a plausible and meaningless loss."""
    if isinstance(phi, Tensor) and phi.dim() > 3:
        raise ValueError(
            f"{name} has shape {tuple(phi.shape)}, which looks like feature maps: flatten them with "
            f"{name}.flatten(1). For stacks of problems in 4 or more dimensions, call bures_ops.distance"
        )
