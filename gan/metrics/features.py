"""The statistics behind FID and IS, for any extractor, in flat memory."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

import torch
from torch import Tensor

from bures_ops import Moments
from gan.metrics.extractors import Extractor, fingerprint
from gan.metrics.precision import full_float32
from gan.system.console import counted, warn
from gan.system.errors import UserError
from gan.system.files import cache_folder

BATCH_SIZE = 50


@torch.no_grad()
@full_float32()
def _extract(extractor: Extractor, pixels: Tensor, device: torch.device) -> tuple[Tensor, Tensor | None]:
    features, logits = extractor(pixels.to(device).permute(0, 3, 1, 2).expand(-1, 3, -1, -1))
    if not features.isfinite().all():
        raise UserError("The extractor gave features that are not finite.")
    return features, logits


def moments_of(
    extractor: Extractor,
    batches: Iterable[Tensor],
    count: int,
    device: torch.device,
    title: str,
    on_logits: Callable[[Tensor], None] | None = None,
) -> Moments:
    """The moments of the features of about `count` images, which come as uint8 (n, H, W, 1 or 3)."""
    moments = Moments()
    parts = (part for batch in batches for part in batch.tensor_split(-(-len(batch) // BATCH_SIZE)))
    with closing(counted(title, count, parts)) as shown:
        for part in shown:
            features, logits = _extract(extractor, part, device)
            moments.update(features.double())
            if on_logits and logits is not None:
                on_logits(logits)
    return moments


def seconds_per_image(extractor: Extractor, pixels: Tensor, device: torch.device) -> float:
    trial = pixels[: 4 if device.type == "cpu" else BATCH_SIZE]
    _extract(extractor, trial, device)  # the first call also allocates and tunes
    start = time.perf_counter()
    _extract(extractor, trial, device)
    return (time.perf_counter() - start) / len(trial)


def cache_file(label: str, extractor: Extractor, data_digest: str) -> Path:
    key = hashlib.sha256(f"{label} {fingerprint(extractor)} {data_digest}".encode()).hexdigest()
    return cache_folder() / "statistics" / f"{key[:32]}.npz"


def cached_moments(path: Path, compute: Callable[[], Moments]) -> Moments:
    with suppress(OSError, ValueError):  # missing or damaged
        return Moments.load(path)
    moments = compute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        moments.save(path)
    except OSError as error:
        warn(f"The real images' statistics are not cached in {path}: {error.strerror}.")
    return moments


class InceptionScore:
    """exp E KL(p(y|x) || p(y)) over consecutive splits of `count` images, from running sums."""

    def __init__(self, count: int, splits: int) -> None:
        self.splits = min(splits, count)
        self.sizes = torch.full((self.splits,), count // self.splits)
        self.sizes[: count % self.splits] += 1
        self.seen = 0
        self.sums: Tensor | None = None  # for each split: of p(y|x), and last of its entropy

    def add(self, logits: Tensor) -> None:
        p = logits.cpu().double().softmax(1)
        rows = torch.cat([p, torch.special.entr(p).sum(1, keepdim=True)], dim=1)
        if self.sums is None:
            self.sums = rows.new_zeros(self.splits, rows.shape[1])
        splits = torch.bucketize(self.seen + torch.arange(len(p)), self.sizes.cumsum(0), right=True)
        self.sums.index_add_(0, splits, rows)
        self.seen += len(p)

    def mean_and_std(self) -> tuple[float, float]:
        assert self.sums is not None
        means = self.sums / self.sizes[:, None]
        std, mean = torch.std_mean(
            (torch.special.entr(means[:, :-1]).sum(1) - means[:, -1]).exp(), correction=0
        )
        return float(mean), float(std)
