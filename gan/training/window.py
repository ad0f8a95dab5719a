"""Loss sums since the last log row. They stay on the device, so a step never waits for it."""

from typing import Any

import torch

from gan.methods.base import Losses
from gan.system import ranks


class LossWindow:
    def __init__(self, device: torch.device) -> None:
        self.names: list[str] = []
        self.sums = torch.zeros((), dtype=torch.float64, device=device)
        self.count = 0

    def add(self, losses: Losses) -> None:
        self.names = self.names or list(losses)  # restored sums keep their own order
        self.sums = self.sums + torch.stack([losses[name] for name in self.names]).double()
        self.count += 1

    def means(self) -> dict[str, float]:
        """The means over the window's steps and over ranks. Every rank must call this."""
        if not self.count:
            return {}
        self.sums = ranks.mean(self.sums)
        return dict(zip(self.names, (self.sums / self.count).tolist(), strict=True))

    def clear(self) -> None:
        self.sums, self.count = torch.zeros_like(self.sums), 0

    def state_dict(self) -> dict[str, Any]:
        return {"names": self.names, "sums": self.sums, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.names, self.sums, self.count = state["names"], state["sums"].to(self.sums.device), state["count"]
