"""The sums behind a mean and a covariance, and their arithmetic. No function here writes its arguments."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed import collective_device, gather_shapes

NO_COUNT = "cannot {action}: these statistics came with no sample count"
# A matrix is mirrored in strips of this many rows, which stay in the cache.
STRIP = 128


class Tally(NamedTuple):
    """The mean is `origin + offset`. The origin is a row of the data, so a large offset costs no digits.

    The tensors are float64 and contiguous, and have one owner, which may write them.
    """

    rows: int | None
    origin: Tensor
    offset: Tensor
    # The sum of centred outer products, in its upper triangle. Without a count, the covariance itself.
    scatter: Tensor


def zeros(d: int, device: torch.device | str) -> Tally:
    return Tally(0, *(torch.zeros(shape, dtype=torch.float64, device=device) for shape in (d, d, (d, d))))


def copied(tally: Tally, device: torch.device | None = None) -> Tally:
    return Tally(
        tally.rows,
        *(t.to(device or t.device, torch.float64, copy=True).contiguous() for t in tally[1:]),
    )


def check_width(tally: Tally, d: int, name: str) -> None:
    if tally.rows != 0 and tally.origin.shape[0] != d:
        raise ValueError(f"{name} has {d} features, but these Moments have {len(tally.origin)}")


def covariance(tally: Tally) -> Tensor:
    scatter, divisor = tally.scatter, 1 if tally.rows is None else tally.rows - 1
    if not scatter.is_cpu or len(scatter) <= STRIP or torch.compiler.is_compiling():
        return _mirrored(scatter).div_(divisor)
    whole = torch.empty_like(scatter)
    for top in range(0, len(scatter), STRIP):
        rows, beyond = slice(top, top + STRIP), slice(top + STRIP, None)
        strip = scatter[rows, top:] / divisor
        whole[rows, rows], whole[rows, beyond] = _mirrored(strip[:, :STRIP]), strip[:, STRIP:]
        if top + STRIP < len(scatter):
            whole[beyond, rows] = strip[:, STRIP:].mT
    return whole


def _mirrored(a: Tensor) -> Tensor:
    return a.triu().add_(a.triu(1).mT)


def added(tally: Tally, rows: Tensor) -> Tally:
    """The tally and the rows are on one device."""
    assert tally.rows is not None
    if tally.rows == 0:
        tally = zeros(rows.shape[1], rows.device)._replace(origin=rows[0].to(torch.float64, copy=True))
    count = (tally.rows or 0) + len(rows)
    z, share = (rows - tally.origin).sub_(tally.offset), len(rows) / count
    gap = z.mean(0)
    # About this point the rows' scatter also holds the term for the gap between the two means.
    z -= gap * (1 - (1 - share) ** 0.5)
    return Tally(count, tally.origin, tally.offset + gap * share, torch.addmm(tally.scatter, z.mT, z))


def merged(a: Tally, b: Tally, name: str) -> Tally:
    """The pairwise update of Chan, Golub and LeVeque. The result shares nothing with `b`."""
    if a.rows is None or b.rows is None:
        raise ValueError(NO_COUNT.format(action="merge"))
    if b.rows == 0:
        return a
    if a.rows == 0:
        return copied(b, first_device(a, b.origin))
    check_width(a, len(b.origin), name)
    origin, offset, scatter = (t.to(a.origin.device) for t in b[1:])
    count = a.rows + b.rows
    gap = (origin - a.origin) + (offset - a.offset)
    scatter = (a.scatter + scatter).addr_(gap, gap, alpha=a.rows * b.rows / count)
    return Tally(count, a.origin, a.offset + gap * (b.rows / count), scatter)


def first_device(tally: Tally, arriving: Tensor) -> torch.device:
    """Where a tally lives. An empty one that nobody has moved follows what it is first given."""
    return arriving.device if tally.rows == 0 and tally.origin.is_cpu else tally.origin.device


def all_reduced(mine: Tally, group: "dist.ProcessGroup | None") -> Tally:
    device = collective_device(group)
    shapes = gather_shapes((-1 if mine.rows is None else mine.rows, len(mine.origin)), device, group)
    if any(count < 0 for count, _ in shapes):
        raise ValueError(NO_COUNT.format(action="all_reduce"))
    widths = sorted({d for count, d in shapes if count})
    if len(widths) > 1:
        raise ValueError(f"the ranks' Moments differ in their number of features: {widths}")
    total = zeros(0, mine.origin.device)
    for rank, (count, d) in enumerate(shapes):  # one rank at a time: flat memory, the same bits on all
        if count == 0:
            continue
        if rank == dist.get_rank(group):
            block = packed(mine).to(device)
        else:
            block = torch.empty(d + 3, d, dtype=torch.float64, device=device)
        dist.broadcast(block, group=group, group_src=rank)
        total = merged(total, unpacked(block.to(mine.origin.device)), "a rank")
    return total


def packed(tally: Tally) -> Tensor:
    """One new matrix, whose first row holds the count."""
    assert tally.rows is not None
    return torch.vstack([torch.full_like(tally.origin, tally.rows), *tally[1:]])


def unpacked(block: Tensor) -> Tally:
    """Views of what `packed` made."""
    return Tally(int(block[0, 0]) if block.numel() else 0, block[1], block[2], block[3:])
