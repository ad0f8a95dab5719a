"""Modules whose state is neither a parameter nor a buffer, so that no cast narrows it and DDP leaves it be.

torch has no public hook for `Module.to`, so this overrides the methods that its own subclasses do.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

Conversion = Callable[[Tensor], Tensor]


def destination(convert: Conversion, device: torch.device) -> torch.device:
    """Where `Module.to` or one of its kin would take a tensor that is on `device`."""
    return convert(torch.empty(0, dtype=torch.float32, device=device)).device


def float64_home(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device


class Stored(nn.Module):
    # The state's names in `state_dict`.
    ENTRIES: ClassVar[tuple[str, ...]]

    def _entries(self) -> tuple[Tensor, ...]:
        """Copies of the state."""
        raise NotImplementedError

    def _restore(self, *entries: Tensor) -> None:
        """Takes copies, or raises a ValueError and changes nothing."""
        raise NotImplementedError

    def _move(self, convert: Conversion) -> None:
        raise NotImplementedError

    def _may_be_absent(self, metadata: Mapping[str, Any]) -> bool:
        """Whether a `state_dict` with this metadata for the module, and none of its entries, is whole."""
        return False

    def __getattr__(self, name: str) -> Any:
        """torch.distributed.checkpoint looks up each key of a `state_dict` as an attribute."""
        return (
            self._entries()[self.ENTRIES.index(name)] if name in self.ENTRIES else super().__getattr__(name)
        )

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Under DDP or `compile`, it restores only what a module lists as its own. DDP itself never asks."""
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if not recurse:
            stem = f"{prefix}." if prefix else ""
            yield from zip((stem + name for name in self.ENTRIES), self._entries(), strict=True)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        self._move(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(zip((prefix + name for name in self.ENTRIES), self._entries(), strict=True))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + name for name in self.ENTRIES]
        found = {key: state_dict.pop(key) for key in keys if key in state_dict}
        if len(found) == len(keys):
            try:
                self._restore(*(torch.as_tensor(entry).detach() for entry in found.values()))
            except ValueError as error:
                error_msgs.append(f"{', '.join(keys)} do not fit: {error}")
        elif found or not self._may_be_absent(local_metadata):
            missing_keys += [key for key in keys if key not in found]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
