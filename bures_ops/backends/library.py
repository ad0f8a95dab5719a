"""The `torch` backend: the reference primitives, with the library wherever a value may be read."""

from torch import Tensor

from ..tolerances import Cutoff
from .cholesky import panel_cholesky
from .operands import Batch, Factor
from .reference import Backend

_BLIND = Backend()


class LibraryBackend(Backend):
    most_iterated = 0

    def cholesky(self, a: Tensor, cutoff: Cutoff) -> Factor:
        return panel_cholesky(a, cutoff) if self.can_look(a) else super().cholesky(a, cutoff)

    def factor(self, x: Batch, y: Batch, cutoff: Cutoff) -> tuple[Factor, Factor]:
        """The training loss comes here, and on a card that never waits."""
        return super().factor(x, y, cutoff) if x.values.is_cpu else _BLIND.factor(x, y, cutoff)
