"""`torch.ops.bures._kept`: copies that outlive the compiled graph which makes them.

With `mode="reduce-overhead"` a graph's outputs lie in a CUDA graph's pool, and its next run overwrites them.
The tag has the compiler run this operator outside any CUDA graph, so its results get ordinary memory.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .registration import LIBRARY


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t.clone(memory_format=torch.contiguous_format) for t in tensors]


def _lasting_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    with torch.inference_mode(False):  # autograd cannot save a tensor that was made in inference mode
        return _copies(tensors)


LIBRARY.define("_kept(Tensor[] tensors) -> Tensor[]", tags=(torch.Tag.cudagraph_unsafe,))
LIBRARY.impl("_kept", _lasting_copies, "CompositeExplicitAutograd")
torch.library.register_fake("bures::_kept", _copies, lib=LIBRARY)
