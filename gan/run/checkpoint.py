"""The checkpoint file: tensors and plain values only, with a format version."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from gan.config import Config
from gan.run.folder import RunFolder
from gan.system.console import warn
from gan.system.errors import Damaged, UserError
from gan.system.files import read_tensors, write_tensors

FORMAT_VERSION = 4  # it only adds keys to version 3


class Saved(NamedTuple):
    path: Path
    config: Config
    state: dict[str, Any]


def save(path: Path, config: Config, state: dict[str, Any], keep_as: Path | None = None) -> None:
    write_tensors(path, {**state, "format_version": FORMAT_VERSION, "config": asdict(config)}, keep_as)


def load(path: Path) -> Saved:
    """A checkpoint file, or the latest whole checkpoint of a run folder."""
    if path.is_file():
        return _read(path)
    run = RunFolder(path)
    if not run.started:
        raise UserError(f"There is no run in {path}: it has no {run.checkpoint.name}.")
    try:
        return _read(run.checkpoint)
    except (Damaged, FileNotFoundError) as error:
        if not run.previous.is_file():
            raise
        saved = _read(run.previous)
        cause = error if isinstance(error, Damaged) else f"{run.checkpoint} is missing."
        warn(f"{cause} Taking {run.previous}, of step {saved.state['step']:,}.")
        return saved


def _read(path: Path) -> Saved:
    state = read_tensors(path)
    if not isinstance(state, dict) or not isinstance(version := state.get("format_version"), int):
        raise UserError(f"{path} is not a checkpoint of gan.train.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade bures-ops."
        )
    try:
        for migrate in (_from_version_1, _from_version_2)[version - 1 :]:
            migrate(state)
        return Saved(path, Config(**state["config"]), state)
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path} is not a checkpoint of gan.train: its settings do not fit ({error})."
        ) from None


def _from_version_1(state: dict[str, Any]) -> None:
    """Version 1's weight multiplies the diversity term beside half of G's loss, so lambda is twice it."""
    settings = state["config"]
    if settings["method"] in ("bures", "frobenius", "gdpp"):
        settings["weight"] = 2 * (1.0 if settings["weight"] is None else settings["weight"])


def _from_version_2(state: dict[str, Any]) -> None:
    """Version 2 has two fixed options, where None is the default of that time, and no grey images."""
    settings = state["config"]
    stored = {name: settings.pop(name, None) for name in ("weight", "critic_steps")}
    defaults = {"weight": 10.0, "critic_steps": 5} if settings["method"] == "wgan-gp" else {}
    settings["options"] = defaults | {name: value for name, value in stored.items() if value is not None}
    settings["channels"] = 2 if settings["image_size"] is None else 3
    state["data_count"] = state.pop("images", None)
