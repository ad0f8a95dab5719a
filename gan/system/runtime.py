"""Choices about where and how a command runs, which are no part of the experiment."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gan.system.errors import UserError
from gan.system.files import cache_folder

STANDARD_EXTRACTOR = "inception-2015"


@dataclass(frozen=True)
class Runtime:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    data_root: Path = field(default_factory=cache_folder)
    compile: bool = False
    save_every: int | None = None
    score: bool = True
    extractor: str = STANDARD_EXTRACTOR
    extractor_weights: Path | None = None
    network: str | None = None  # --network as typed: the only name that is ever imported

    @property
    def extractor_is_chosen(self) -> bool:
        return self.extractor != STANDARD_EXTRACTOR or self.extractor_weights is not None

    def network_flag(self) -> list[str]:
        return ["--network", self.network] if self.network and ":" in self.network else []

    def flags(self) -> list[str]:
        """The options that no checkpoint remembers."""
        avoids_gpu = self.device.type == "cpu" and torch.cuda.is_available()
        flags = (
            ["--device", "cpu"] * avoids_gpu
            + ["--compile"] * self.compile
            + ["--no-score"] * (not self.score)
        )
        flags += self.network_flag()
        return flags + (["--save-every", str(self.save_every)] if self.save_every else [])

    def setup(self) -> dict[str, str | None]:
        """What a checkpoint remembers, so that resuming and scoring need only the run folder."""
        weights = str(self.extractor_weights.resolve()) if self.extractor_weights else None
        return {"data_root": str(self.data_root.resolve()), "extractor": self.extractor, "weights": weights}


def choose_runtime(
    device: torch.device,
    data_root: Path | None,
    extractor: str | None,
    extractor_weights: Path | None,
    setup: dict[str, Any] | None = None,
) -> Runtime:
    """The user's choices, else a checkpoint's `setup`, else the defaults."""
    setup = setup or {}
    if extractor is None:
        extractor = setup.get("extractor", STANDARD_EXTRACTOR)
        if extractor_weights is None and setup.get("weights"):
            extractor_weights = Path(setup["weights"])
    if data_root is None and os.path.exists(setup.get("data_root") or ""):
        data_root = Path(setup["data_root"])
    root = (data_root or cache_folder()).expanduser()
    return Runtime(device, root, extractor=extractor, extractor_weights=extractor_weights)


def choose_device(name: str) -> torch.device:
    """`auto` is the GPU if there is one. Under torchrun each rank takes the GPU of its own number."""
    kind, _, number = name.partition(":")
    if name not in ("auto", "cpu", "cuda") and not (kind == "cuda" and number.isdecimal()):
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not '{name}'.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(f"There is no GPU number {index}: torch sees {torch.cuda.device_count()}.")
    torch.cuda.set_device(index)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", index)
