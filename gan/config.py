"""Everything that decides a run's result: a preset, the user's choices and their checks."""

from __future__ import annotations

import math
import re
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from gan.data.own import holds_rows
from gan.data.reading import FLAGS, Reading
from gan.presets import NAMED_DATA, OWN_IMAGES, OWN_POINTS, PRESETS, Preset
from gan.system.errors import UserError

_LIMITS = {
    "steps": (1, 10**9),
    "batch_size": (2, 65_536),
    "image_size": (8, 256),
    "latent_size": (1, 65_536),
    "seed": (0, 2**32 - 1),
    "learning_rate": (0, math.inf),
    "ema": (0, 0.999_999),
    "log_every": (1, 10**9),
    "score_samples": (2, 10**6),
    "score_every": (0, 10**9),
}


def flag(name: str) -> str:
    """The command-line spelling of a setting."""
    return "--samples" if name == "score_samples" else "--" + name.replace("_", "-")


def require_within(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not (low <= value <= high and math.isfinite(value)):
        wanted = f"finite and at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise UserError(f"{flag(name)} must be {wanted}, not {value}.")


def is_own_network(network: str) -> bool:
    return ":" in network


@dataclass(frozen=True, kw_only=True)
class Config(Preset):
    """Stored in every checkpoint, so a new field needs a default that keeps the old behaviour."""

    data: str
    network: str
    method: str = "bures"
    seed: int = 0
    amp: bool = False
    array: str | None = None
    pixel_range: tuple[float, float] | None = None
    fourth_channel: str | None = None
    header: bool | None = None
    ema: float | None = None
    init: str | None = None
    options: dict[str, float] = field(default_factory=dict)  # the method's own

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            require_within(name, getattr(self, name), low, high)

    @property
    def kind(self) -> str:
        return "points" if self.image_size is None else "images"

    @property
    def sample_shape(self) -> tuple[int, ...]:
        sides = () if self.image_size is None else (self.image_size, self.image_size)
        return (self.channels or 3, *sides)

    @property
    def name(self) -> str:
        network = re.sub(r"\W", "_", self.network.rpartition(":")[2])
        return f"{Path(self.data).stem}-{network}-{self.method}-seed{self.seed}"

    @property
    def reading(self) -> Reading:
        return Reading(**{name: getattr(self, name) for name in FLAGS})

    def reading_of(self, data: str, given: Reading) -> Reading:
        """How to read data that this run is compared with. The run's flags hold only for its own data."""
        if data == self.data:
            return replace(given, **self.reading.flags() | given.flags())
        return replace(given, run_range=self.pixel_range)

    def settings(self) -> dict[str, Any]:
        """The fields, with the method's options among them."""
        return {name: value for name, value in asdict(self).items() if name != "options"} | self.options

    def changed(self, **choices: Any) -> Config:
        """With other values for some `settings`."""
        own = {item.name: choices.pop(item.name) for item in fields(self) if item.name in choices}
        return replace(self, **own, options=self.options | choices)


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
    """The preset for `data` and `network`, overridden by `choices`. An own network takes the default row."""
    data = locate_data(data)
    reading, row = Reading(**{name: choices[name] for name in FLAGS if name in choices}), data
    if data not in NAMED_DATA:
        row = OWN_POINTS if holds_rows(Path(data), reading) else OWN_IMAGES
    networks = [name for preset_data, name in PRESETS if preset_data == row]
    network = network or networks[0]
    if network not in networks and not is_own_network(network):
        raise UserError(
            f"--network for {row} must be one of {', '.join(networks)}, or package.module:Class, "
            f"not '{network}'."
        )
    preset = PRESETS[row, network if network in networks else networks[0]]
    resized = choices.get("image_size", preset.image_size) != preset.image_size
    if resized and (preset.image_size is None or row == "stacked-mnist"):
        hint = " An array of images has 3 or 4 dimensions, and this one has 2." * (row == OWN_POINTS)
        raise UserError(f"--image-size does not apply to {row}.{hint}")
    applying = {OWN_POINTS: {"array", "header"}, OWN_IMAGES: {"array", "pixel_range", "fourth_channel"}}
    if unused := reading.flags().keys() - applying.get(row, set()):
        raise UserError(f"{flag(min(unused))} does not apply to {row}.")
    return Config(data=data, network=network, **asdict(preset)).changed(**choices)
