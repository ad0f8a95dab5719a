"""`distance` as a module, and the Fréchet loss of a moving average."""

from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .backends.operands import wide_dtype
from .distributed import global_batch, has_ranks
from .functional import BackendName, Covariance, Expression, distance
from .ops import checks, compat, running  # noqa: F401  (`running` registers an operator)
from .ops.distance import check_options
from .statistics.moments import Moments
from .statistics.stored import Conversion, Stored, destination
from .statistics.tally import joined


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


class _Average(NamedTuple):
    """Each row has a weight, which is 1 on arrival and shrinks by `decay` at every later step."""

    weights: Tensor  # their sum, and the sum of their squares
    mean: Tensor
    covariance: Tensor  # unbiased for these weights

    @classmethod
    def empty(cls, d: int, device: torch.device) -> "_Average":
        return cls(*(torch.zeros(shape, dtype=wide_dtype(device), device=device) for shape in (2, d, (d, d))))

    def copied(self, device: torch.device) -> "_Average":
        if self.mean.is_meta:
            return self.empty(len(self.mean), device)
        with torch.inference_mode(False):  # training writes the copy in place
            return _Average(*(t.to(device, wide_dtype(device), copy=True).contiguous() for t in self))


def _degrees_of_freedom(weights: Tensor) -> Tensor:
    """What a scatter is divided by: n - 1 for equal weights, and 0 for none."""
    return weights[0] - weights[1] / weights[0].clamp_min(1)


class FrechetLoss(Stored):
    """The squared Fréchet distance from a moving average of generated features to fixed statistics.

    One small batch is nearest to a full covariance when it has too little variance, so training on batches
    alone shrinks a generator. An average over many steps does not (Yang et al. 2026, "Representation Fréchet
    Loss for Visual Generation"). The first call gives `frechet_distance(target, features)`.

    The gradient passes through the current batch alone, and is divided by that batch's share of the
    average, so that its size does not depend on `decay`. In eval mode a call leaves the average as it was,
    and so does a batch with a NaN or inf.

    Args:
        target: The statistics to approach.
        decay: What a step multiplies the weights of earlier rows by. 0 keeps nothing.
        distributed: Take the global batch. Every rank gets the same value and keeps the same average, and
            gradients averaged over the ranks, as DDP does, equal one process's.
        process_group: The ranks that share a batch; all of them by default.
        backend: "auto" takes the fastest that works on the device.
    """

    ENTRIES = _Average._fields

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
        self.target, self.decay, self.backend = target, decay, backend
        self.distributed, self.process_group = distributed, process_group
        self._start(len(target.tally.origin), target.tally.origin.device)

    def forward(self, features: Tensor) -> Tensor:
        """Features of shape (n, d) give a scalar on their device: float64 for float64, else float32."""
        features = checks.computable("features", features)
        if self.distributed and has_ranks():
            features = global_batch("features", features, self.process_group)
        d, device = self.target.features, features.device
        if features.dim() != 2 or features.shape[1] != d:
            hint = ". Flatten feature maps with features.flatten(1)" if features.dim() > 2 else ""
            raise ValueError(f"features must have shape (rows, {d}), got {tuple(features.shape)}{hint}")
        n = checks.batch("features", features, least_rows=2).shape[0]
        if self._average.mean.shape[0] != d or self._average.mean.device != device:
            self._fit(d, device)
        old, wide = self._average, wide_dtype(device)
        target_mean, factor = self.target.factored(wide, device, self.backend)

        weights = torch.stack([old.weights[0] * self.decay, old.weights[1] * self.decay**2]) + n
        share, freedom = n / weights[0], _degrees_of_freedom(weights)
        rows, mean = joined(features.to(wide), old.mean, share)
        past = old.covariance * (self.decay * _degrees_of_freedom(old.weights) / freedom)
        spread, covariance = torch.ops.bures._running_distance.default(
            rows * freedom.rsqrt(), past, *factor, features.dtype == torch.float64, self.backend
        )
        value = spread + (mean - target_mean).square().sum()
        if self.training:
            is_finite = value.detach().isfinite()
            for kept, new in zip(old, (weights, mean.detach(), covariance), strict=True):
                kept.copy_(torch.where(is_finite, new, kept))
        return (value.detach() + (value - value.detach()) / share).to(features.dtype)

    def reset(self) -> None:
        """Forget all earlier batches."""
        self._start(len(self._average.mean), self._average.mean.device)

    def extra_repr(self) -> str:
        return f"decay={self.decay}, distributed={self.distributed}, backend={self.backend!r}"

    def _start(self, d: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._average = _Average.empty(d, device)

    @compat.not_compiled
    def _fit(self, d: int, device: torch.device) -> None:
        """For a target that was filled late, or a module that was not moved. No graph may own the result."""
        width = len(self._average.mean)
        if width not in (0, d):
            raise ValueError(f"the target now has {d} features, and the average has {width}")
        with compat.outside_transforms():
            self._average = self._average.copied(device) if width else _Average.empty(d, device)

    def _entries(self) -> tuple[Tensor, ...]:
        return tuple(t.clone() for t in self._average)

    def _restore(self, *entries: Tensor) -> None:
        d, shapes = entries[1].numel(), [tuple(t.shape) for t in entries]
        if shapes != [(2,), (d,), (d, d)]:
            raise ValueError(f"their shapes must be (2,), (d,) and (d, d), got {shapes}")
        if not all(t.is_meta or t.isfinite().all() for t in entries):
            raise ValueError("they hold NaN or infinite values")
        self._average = _Average(*entries).copied(self._average.mean.device)

    def _move(self, convert: Conversion) -> None:
        device = destination(convert, self._average.mean.device)
        if device != self._average.mean.device:
            self._average = self._average.copied(device)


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
