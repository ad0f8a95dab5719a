"""Everything that decides a run's result: a preset, the user's choices and their checks."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gan.presets import NAMED_DATA, OWN_IMAGES, PRESETS, Preset
from gan.system.errors import UserError

_LIMITS = {
    "steps": (1, 10**9),
    "batch_size": (2, 65_536),
    "image_size": (8, 256),
    "seed": (0, 2**32 - 1),
    "weight": (0, math.inf),
    "critic_steps": (1, 1_000),
    "learning_rate": (0, math.inf),
    "log_every": (1, 10**9),
    "score_samples": (2, 10**6),
    "score_every": (0, 10**9),
}


def flag(field: str) -> str:
    """The command-line spelling of a field."""
    return "--" + field.removeprefix("score_" if field == "score_samples" else "").replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Config(Preset):
    """Stored in every checkpoint, so a new field needs a default that keeps the old behaviour."""

    data: str
    network: str
    method: str = "bures"
    weight: float | None = None  # None: the method's own lambda
    critic_steps: int | None = None  # None: the method's own
    seed: int = 0
    amp: bool = False

    def __post_init__(self) -> None:
        for field, (low, high) in _LIMITS.items():
            value = getattr(self, field)
            if value is not None and not (low <= value <= high and math.isfinite(value)):
                wanted = f"finite and at least {low}" if high == math.inf else f"from {low} to {high:,}"
                raise UserError(f"{flag(field)} must be {wanted}, not {value}.")

    @property
    def is_points(self) -> bool:
        return self.image_size is None

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (2,) if self.image_size is None else (3, self.image_size, self.image_size)

    @property
    def name(self) -> str:
        return f"{Path(self.data).stem}-{self.network}-{self.method}-seed{self.seed}"


def locate_data(data: str) -> str:
    """A data set's name as it is; a path made absolute, so that the run works from any directory."""
    if data in NAMED_DATA:
        return data
    path = Path(data).expanduser()
    if not data or not path.exists():
        raise UserError(
            f"--data '{data}' is neither an existing folder or file nor one of {', '.join(NAMED_DATA)}."
        )
    return str(path.resolve())


def configure(data: str = "grid", network: str | None = None, **choices: Any) -> Config:
    """The preset for `data` and `network`, overridden by `choices`."""
    data = locate_data(data)
    row = data if data in NAMED_DATA else OWN_IMAGES
    networks = [name for preset_data, name in PRESETS if preset_data == row]
    network = network or networks[0]
    if network not in networks:
        raise UserError(f"--network for {row} must be one of {', '.join(networks)}, not '{network}'.")
    preset = PRESETS[row, network]
    resized = choices.get("image_size", preset.image_size) != preset.image_size
    if resized and row in ("ring", "grid", "stacked-mnist"):
        raise UserError(f"--image-size does not apply to {row}.")
    return Config(data=data, network=network, **{**asdict(preset), **choices})
