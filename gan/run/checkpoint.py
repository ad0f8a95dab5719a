"""The checkpoint file: tensors and plain values only, with a format version."""

from __future__ import annotations

import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from gan.config import Config
from gan.system.errors import UserError
from gan.system.files import replacing

FORMAT_VERSION = 2


def save(path: Path, config: Config, state: dict[str, Any]) -> None:
    # Through memory, because torch reports a full disk as a RuntimeError that does not say so.
    content = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, "config": asdict(config), **state}, content)
    with replacing(path) as stream:
        stream.write(content.getbuffer())


def read_tensors(path: Path) -> Any:
    """The content of a torch file, read without running any code from it."""
    with path.open("rb") as stream:
        try:
            return torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file fails in the zip reader or the unpickler, in many ways
            raise UserError(f"{path} is damaged, or holds more than tensors and plain values.") from error


def load(path: Path) -> tuple[Config, dict[str, Any]]:
    if not path.is_file():
        raise UserError(f"There is no run in {path.parent}: it has no {path.name}.")
    state = read_tensors(path)
    if not isinstance(state, dict) or not isinstance(state.get("format_version"), int):
        raise UserError(f"{path} is not a checkpoint of gan.train.")
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {state['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade bures-ops."
        )
    try:
        settings = _from_version_1(state["config"]) if state["format_version"] == 1 else state["config"]
        return Config(**settings), state
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path} is not a checkpoint of gan.train: its settings do not fit ({error})."
        ) from None


def first_version(state: dict[str, Any]) -> int:
    """The format version that the run began in, which outlasts its later saves."""
    return int(state.get("first_format_version", state["format_version"]))


def method_has_changed(config: Config, state: dict[str, Any]) -> bool:
    """Whether the same settings would train differently now: version 1 moved MDGAN's networks at once."""
    return first_version(state) == 1 and config.method in ("mdgan-v1", "mdgan-v2")


def _from_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 1's weight multiplies the diversity term beside half of G's loss, so lambda is twice it."""
    if settings["method"] not in ("bures", "frobenius", "gdpp"):
        return settings
    return settings | {"weight": 2 * (1.0 if settings["weight"] is None else settings["weight"])}
