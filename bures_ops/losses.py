"""`distance` as a module."""

from typing import Literal

import torch.distributed as dist
from torch import Tensor, nn

from .distributed import global_batch
from .functional import BackendName, Covariance, Expression, distance
from .ops import checks
from .ops.distance import check_options


class BuresLoss(nn.Module):
    """The squared Bures distance between real and fake features, reduced over leading dimensions.

    Args:
        reduction: "mean", "sum" or "none".
        distributed: Take the loss of the global batch. Every rank gets the same value, and gradients
            averaged over the ranks, as DDP does, equal one process's. Nothing communicates without this.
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
        if process_group is not None and not distributed:
            raise ValueError("process_group has no effect without distributed=True")
        self.reduction, self.distributed, self.process_group = reduction, distributed, process_group
        self.center, self.normalize, self.eps, self.squared = center, normalize, eps, squared
        self.covariance, self.expression, self.backend = covariance, expression, backend

    def forward(self, phi_real: Tensor, phi_fake: Tensor) -> Tensor:
        _refuse_feature_maps("phi_real", phi_real)
        _refuse_feature_maps("phi_fake", phi_fake)
        if self.distributed:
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


def _refuse_feature_maps(name: str, phi: Tensor) -> None:
    """Read as a stack of tiny problems, they would give a plausible and meaningless loss."""
    if isinstance(phi, Tensor) and phi.dim() > 3:
        raise ValueError(
            f"{name} has shape {tuple(phi.shape)}, which looks like feature maps: flatten them with "
            f"{name}.flatten(1). For stacks of problems in 4 or more dimensions, call bures_ops.distance"
        )
