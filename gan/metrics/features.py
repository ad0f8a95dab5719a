"""The statistics behind FID and IS, for any extractor, in flat memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from bures_ops import Moments
from gan.metrics.extractors import Extractor, fingerprint
from gan.metrics.precision import full_float32
from gan.system.console import warn
from gan.system.errors import UserError
from gan.system.files import cache_folder

BATCH_SIZE = 50


def extracted(
    extractor: Extractor,
    batches: Iterable[Tensor],
    device: torch.device,
    on_logits: Callable[[Tensor], None] | None = None,
) -> Iterator[Tensor]:
    """The features of images that come as uint8 (n, H, W, 1 or 3)."""
    for part in (part for batch in batches for part in batch.tensor_split(-(-len(batch) // BATCH_SIZE))):
        with torch.no_grad(), full_float32():
            features, logits = extractor(part.to(device).permute(0, 3, 1, 2).expand(-1, 3, -1, -1))
        if not features.isfinite().all():
            raise UserError("The extractor gave features that are not finite.")
        if on_logits and logits is not None:
            on_logits(logits)
        yield features


def moments_of(batches: Iterable[Tensor]) -> Moments:
    moments = Moments()
    for batch in batches:
        moments.update(batch.double())
    return moments


def cached_moments(label: str, extractor: Extractor, data_digest: str, batches: Iterable[Tensor]) -> Moments:
    """`batches` are asked for only if this extractor has not met this data before."""
    key = hashlib.sha256(f"{label} {fingerprint(extractor)} {data_digest}".encode()).hexdigest()
    path = cache_folder() / "statistics" / f"{key[:32]}.npz"
    with suppress(OSError, ValueError):  # missing or damaged
        return Moments.load(path)
    moments = moments_of(batches)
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
