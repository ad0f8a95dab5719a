"""Points and images behind one interface: how each is loaded, drawn and scored."""

from typing import Any

from gan.config import Config
from gan.data.points import MIXTURES
from gan.data.reading import Reading
from gan.kinds.base import Kind
from gan.kinds.images import Images, StackedDigits
from gan.kinds.points import MixturePoints, OwnPoints
from gan.system.runtime import Runtime

_SPECIAL: dict[str, type[Kind]] = {**dict.fromkeys(MIXTURES, MixturePoints), "stacked-mnist": StackedDigits}
_GENERAL: dict[str, type[Kind]] = {"points": OwnPoints, "images": Images}


def kind_of(
    config: Config, runtime: Runtime, state: dict[str, Any] | None = None, reading: Reading | None = None
) -> Kind:
    """`state` is a checkpoint's, and `reading` is for other data than the run's. No data is read yet."""
    kind = _SPECIAL.get(config.data, _GENERAL[config.kind])
    return kind(config, runtime, (state or {}).get("frame", {}), reading or config.reading)
