"""`bures::_kept`: copies that a compiler cannot see through, for tensors that outlast their graph.

With `mode="reduce-overhead"` a graph's outputs lie in a CUDA graph's pool, and its next run overwrites them.
The tag keeps this operator out of any CUDA graph.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .registration import opaque


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t.clone(memory_format=torch.contiguous_format) for t in tensors]


def _lasting_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    with torch.inference_mode(False):  # autograd cannot save a tensor that was made in inference mode
        return _copies(tensors)


opaque("_kept(Tensor[] tensors) -> Tensor[]", _lasting_copies, _copies, torch.Tag.cudagraph_unsafe)
