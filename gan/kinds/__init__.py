"""Points and images behind one interface: how each is loaded, drawn and scored."""

from __future__ import annotations

from typing import Any

from gan.config import Config
from gan.data.points import MIXTURES
from gan.kinds.base import Kind
from gan.kinds.images import Images, StackedDigits
from gan.kinds.points import MixturePoints, OwnPoints
from gan.system.runtime import Runtime

_SPECIAL: dict[str, type[Kind]] = {**dict.fromkeys(MIXTURES, MixturePoints), "stacked-mnist": StackedDigits}
_GENERAL: dict[str, type[Kind]] = {"points": OwnPoints, "images": Images}


def kind_of(config: Config, runtime: Runtime, state: dict[str, Any] | None = None) -> Kind:
    """`state` is a checkpoint's. No data is read until it is needed."""
    return _SPECIAL.get(config.data, _GENERAL[config.kind])(config, runtime, (state or {}).get("frame", {}))
