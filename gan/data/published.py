"""MNIST, CIFAR and STL-10 through torchvision: found under the data root, or downloaded to it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gan.system import ranks
from gan.system.errors import UserError

T = TypeVar("T")


def _open(name: str, root: Path, **options: Any) -> Any:
    from torchvision import datasets  # slow to import, and Ring and Grid do without it

    kind = getattr(datasets, name)
    try:
        return kind(str(root), download=True, **options)
    except Exception as error:  # the network, the disk, the md5 check and the unpacker each raise their own
        if name == "MNIST":
            folder, urls = root / "MNIST" / "raw", [kind.mirrors[0] + file for file, _ in kind.resources]
        else:
            folder, urls = root, [kind.url]
        steps = "".join(f"\n  put {url} at {folder / url.rpartition('/')[2]}" for url in urls)
        raise UserError(
            f"{name} is not ready under {root}, and fetching it failed: {str(error).strip()}\n"
            f"Give a --data-root that holds it, or, in a folder that you can write to,{steps}"
        ) from error


def mnist(root: Path, train: bool = True) -> tuple[Tensor, Tensor]:
    """Digits (N, 28, 28) uint8, and their labels."""
    digits = _open("MNIST", root, train=train)
    return digits.data, digits.targets


IMAGE_SETS: dict[str, Callable[[Path], NDArray[np.uint8]]] = {
    "mnist": lambda root: mnist(root)[0].numpy()[..., None],
    "cifar10": lambda root: _open("CIFAR10", root, train=True).data,
    "cifar100": lambda root: _open("CIFAR100", root, train=True).data,
    "stl10": lambda root: _open("STL10", root, split="unlabeled").data.transpose(0, 2, 3, 1),
}


def stacked_digits(root: Path) -> NDArray[np.uint8]:
    """A fixed draw of Stacked MNIST, (N, 28, 28, 3), in which each channel has every digit once."""
    random, digits = np.random.default_rng(0), mnist(root)[0].numpy()
    return np.stack([random.permutation(digits) for _ in range(3)], axis=-1)


def on_every_rank(load: Callable[[Path], T], root: Path) -> T:
    """Rank 0 goes first, so that ranks never download over each other."""
    loaded: list[T] = []
    ranks.from_first(lambda: loaded.append(load(root)))
    return loaded[0] if loaded else load(root)
