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
        backend: BackendName = "auto",
    ) -> None:
        super().__init__()
        checks.one_of("reduction", reduction, ("mean", "sum", "none"))
        check_options(covariance, eps, expression, backend)
        if process_group is not None and not distributed:
            raise ValueError("process_group has no effect without distributed=True")
        self.reduction, self.distributed, self.process_group = reduction, distributed, process_group
        self.center, self.normalize, self.eps = center, normalize, eps
        self.covariance, self.expression, self.backend = covariance, expression, backend

    def forward(self, phi_real: Tensor, phi_fake: Tensor) -> Tensor:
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
            "backend",
        )
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
