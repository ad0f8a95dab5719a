"""The Fréchet distance as a torchmetrics `Metric`. Only this module needs torchmetrics."""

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
        reset_real_features: False keeps the real statistics through `reset`, so that one pass serves.
        backend: "auto" takes the fastest that works on the device.
        **kwargs: Those of `torchmetrics.Metric`.
    """

    is_differentiable, higher_is_better, full_state_update = False, False, False
    plot_lower_bound = 0.0
    # The sums of each side, as `tally.packed` lays them out.
    real: Tensor
    fake: Tensor

    def __init__(
        self,
        extractor: Callable[[Any], Any] | None = None,
        *,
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

    @property
    def extractor(self) -> Callable[[Any], Any] | None:
        return self._extractor[0]

    def update(self, batch: Any, real: bool) -> None:
        """Add a batch to the real or to the fake side."""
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
        self.update(batch, real)

    def compute(self) -> Tensor:
        """A float64 scalar."""
        try:
            real, fake = (Moments.holding(tally.unpacked(getattr(self, side))) for side in SIDES)
            if min(real.count or 0, fake.count or 0) < 2:
                raise ValueError(
                    f"each side needs 2 samples, and there are {real.count} real, {fake.count} fake"
                )
            return frechet_distance(real, fake, backend=self.backend)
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
    return [tally.packed(tally.all_reduced(tally.unpacked(block), group))]


def _merged(blocks: Iterable[Tensor]) -> Tensor:
    first, *others = map(tally.unpacked, blocks)
    for other in others:
        first = tally.merged(first, other, "the other metric")
    return tally.packed(first)
