"""The Fréchet distance as a torchmetrics `Metric`. Only this module needs torchmetrics."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .frechet import frechet_distance
from .functional import BackendName
from .ops import checks
from .statistics import tally
from .statistics.moments import Moments
from .statistics.stored import Conversion, destination, float64_home

try:
    from torchmetrics import Metric
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("bures_ops.metrics needs torchmetrics: pip install torchmetrics") from error

SIDES = ("real", "fake")


class FrechetDistance(Metric):
    """The squared Fréchet distance between all real and all fake features seen, on all ranks.

    The state is two float64 d x d matrices, however many samples or ranks there are, and no cast narrows it.

    Args:
        extractor: Turns a batch into features of shape (n, d). Without one, batches are features. A module
            runs in eval mode and moves with the metric, but is not among its parameters or its state.
        real: The real side's statistics, or the path of their file. They are copied, count once on any number
            of ranks, and last through `reset`. The metric then takes fake batches only.
        reset_real_features: False keeps the real statistics through `reset`, so that one pass serves.
        backend: "auto" takes the fastest that works on the device.
        **kwargs: Those of `torchmetrics.Metric`.
    """

    is_differentiable, higher_is_better, full_state_update = False, False, False
    plot_lower_bound = 0.0
    # The sums of each side, as `tally.packed` lays them out.
    real: Tensor
    fake: Tensor
    _given: tuple[Moments, ...] = ()  # the statistics of `real=`, if any

    def __init__(
        self,
        extractor: Callable[[Any], Any] | None = None,
        *,
        real: Moments | str | os.PathLike[str] | None = None,
        reset_real_features: bool = True,
        backend: BackendName = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dist_sync_fn": _all_reduced, **kwargs})
        if extractor is not None and not callable(extractor):
            raise TypeError(f"extractor must be a module, a function or None, got {extractor!r}")
        checks.one_of("backend", backend, checks.BACKENDS)
        # In a tuple it is no submodule, whose parameters DDP would wait for and an optimizer would take.
        self._extractor = (extractor,)
        self.reset_real_features, self.backend = reset_real_features, backend
        for side in SIDES:
            self.add_state(side, tally.packed(tally.zeros(0, "cpu")), dist_reduce_fx=_merged)
        self._keep_apart()
        if isinstance(real, Moments | str | os.PathLike):
            self._given = (copy.copy(real) if isinstance(real, Moments) else Moments.load(real),)
            _ = self._given[0].covariance  # statistics of too few rows raise now, not after an epoch
        elif real is not None:
            raise TypeError(f"real must be Moments or a path, got {type(real).__name__}")

    @property
    def extractor(self) -> Callable[[Any], Any] | None:
        return self._extractor[0]

    def update(self, batch: Any, real: bool) -> None:
        """Add a batch to the real or to the fake side."""
        if real and self._given:
            raise ValueError("this metric was given its real statistics, so it takes fake batches only")
        side = "real" if real else "fake"
        block = getattr(self, side)
        before = tally.unpacked(block)
        after = Moments.holding(before).update(self._features(batch)).tally
        if after.scatter is not before.scatter:
            setattr(self, side, tally.packed(after))
        else:
            with torch.inference_mode():  # the one mode that may write a tensor whichever mode made it
                block[0] = after.rows

    def forward(self, batch: Any, real: bool) -> None:
        """The same as `update`. A batch is of one side, so it has no distance of its own to return."""
        side = "real" if real else "fake"
        # A collection calls every member of a compute group, though they share one state.
        setattr(self, side, getattr(self, side).clone())
        self.update(batch, real)

    def compute(self) -> Tensor:
        """A float64 scalar."""
        try:
            real, fake = (Moments.holding(tally.unpacked(getattr(self, side))) for side in SIDES)
            real = self._given[0] if self._given else real
            if {real.count, fake.count} & {0, 1}:
                raise ValueError(
                    f"each side needs 2 samples, and there are {real.count} real, {fake.count} fake"
                )
            return frechet_distance(fake, real, backend=self.backend)
        except ValueError:
            if self._is_synced:  # or each rank would go on from the sum of all
                self.unsync()
            raise

    def merge_state(self, incoming_state: "dict[str, Any] | Metric") -> None:
        """Add what another `FrechetDistance`, or its `metric_state`, has seen."""
        other: Any = incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        self.real, self.fake = (_merged([getattr(self, side), other[side]]) for side in SIDES)
        self._computed = None

    def sync(self, dist_sync_fn: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> None:
        super().sync(dist_sync_fn or self.dist_sync_fn, *args, **kwargs)

    def reset(self) -> None:
        real = self.real
        super().reset()
        if not self.reset_real_features:
            self.real = real

    def persistent(self, mode: bool = False) -> None:
        super().persistent(mode)
        self._persistent["apart"] = False

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        self._keep_apart()

    def _keep_apart(self) -> None:
        """A collection merges metrics whose states agree after one batch, whatever their extractors will make
        of the next. NaN agrees with nothing.
        """
        self.add_state("apart", torch.tensor(torch.nan), dist_reduce_fx="sum")

    def _features(self, batch: Any) -> Any:
        extractor = self.extractor
        training = [m for m in extractor.modules() if m.training] if isinstance(extractor, nn.Module) else []
        try:
            for module in training:
                module.training = False
            return batch if extractor is None else extractor(batch)
        finally:
            for module in training:
                module.training = True

    def _apply(self, fn: Conversion, exclude_state: Sequence[str] = "") -> nn.Module:
        before, device = self.device, destination(fn, self.device)
        computed, self._computed = self._computed, None
        super()._apply(fn, exclude_state=SIDES)
        self._computed = computed if device == before else None
        if isinstance(self.extractor, nn.Module) and device != before:
            self.extractor.to(device)
        self.real, self.fake = (t.to(float64_home(destination(fn, t.device))) for t in (self.real, self.fake))
        return self


def _all_reduced(block: Tensor, group: Any = None) -> list[Tensor]:
    """In place of gathering every rank's block, which would need memory for each and equal shapes."""
    return [tally.packed(tally.all_reduced(tally.unpacked(block), group)) if block.dim() else block]


def _merged(blocks: Iterable[Tensor]) -> Tensor:
    first, *others = map(tally.unpacked, blocks)
    for other in others:
        first = tally.merged(first, other, "the other metric")
    return tally.packed(first)
