"""The statistics behind FID and IS, for any extractor."""

from __future__ import annotations

import torch
from torch import Tensor

import bures_ops
from gan.metrics.extractors import Extractor
from gan.metrics.precision import full_float32
from gan.system.console import progress

BATCH_SIZE = 50


@torch.no_grad()
@full_float32()
def extract(
    extractor: Extractor, pixels: Tensor, device: torch.device, title: str, keep_logits: bool = True
) -> tuple[bures_ops.Moments, Tensor | None]:
    """The moments of the features of `pixels` (N, H, W, 3), and their logits."""
    moments, kept = bures_ops.Moments(), []
    with progress(title, len(pixels)) as report:
        for start in range(0, len(pixels), BATCH_SIZE):
            batch = pixels[start : start + BATCH_SIZE]
            features, logits = extractor(batch.to(device).permute(0, 3, 1, 2))
            moments.update(features.double())
            if keep_logits and logits is not None:
                kept.append(logits.cpu())
            report(start + len(batch), "")
    return moments, torch.cat(kept) if kept else None


def inception_score(logits: Tensor, splits: int) -> tuple[float, float]:
    """exp E KL(p(y|x) || p(y)): its mean and population deviation over consecutive splits."""
    scores = []
    for part in logits.tensor_split(splits):
        p = part.double().softmax(1)
        scores.append((torch.special.entr(p.mean(0)).sum() - torch.special.entr(p).sum(1).mean()).exp())
    std, mean = torch.std_mean(torch.stack(scores), correction=0)
    return float(mean), float(std)
