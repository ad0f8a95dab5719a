"""Work on some of a stack's problems. Finding them reads the device."""

from collections.abc import Callable, Sequence

from torch import Tensor


def only_where(
    needed: Tensor, results: Sequence[Tensor], compute: Callable[..., Sequence[Tensor]], *inputs: Tensor
) -> Sequence[Tensor]:
    """`results`, with those of `compute(*inputs)` for the problems where `needed` is true."""
    count = int(needed.count_nonzero() if needed.dim() else needed)
    if count == 0:
        return results
    if count == needed.numel():
        return compute(*inputs)
    amended = compute(*(t[needed] for t in inputs))
    return [old.index_put((needed,), new) for new, old in zip(amended, results, strict=True)]


def holds_for_all(condition: Tensor) -> bool:
    return bool(condition.all() if condition.dim() else condition)
