"""The networks whose features and logits score images: the standard Inception, or any timm model."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from gan.run.checkpoint import read_tensors
from gan.system.errors import UserError
from gan.system.runtime import STANDARD_EXTRACTOR

# From uint8 images (n, 3, H, W) to features, and logits if the network has a classifier.
Extractor = Callable[[Tensor], tuple[Tensor, Tensor | None]]

STANDARD_SHA256 = "6726825d"  # how the digest of the published weights begins, as in their file name


def label(name: str, weights: Path | None) -> str:
    """The extractor's name in the scores. Other weights make another extractor, so their digest joins it."""
    if name != STANDARD_EXTRACTOR and "/" not in name:
        name = f"timm/{name}"
    if weights is None:
        return name
    digest = hashlib.sha256(weights.read_bytes()).hexdigest()[:8]
    return name if (name, digest) == (STANDARD_EXTRACTOR, STANDARD_SHA256) else f"{name}@{digest}"


def load(name: str, weights: Path | None, device: torch.device) -> Extractor:
    if name == STANDARD_EXTRACTOR:
        return _standard_inception(weights, device)
    return _timm_model(name.removeprefix("timm/"), weights, device)


def _standard_inception(weights: Path | None, device: torch.device) -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

    if weights is not None:
        read_tensors(weights)  # torch-fidelity would unpickle any code in the file
    try:
        network = FeatureExtractorInceptionV3(
            STANDARD_EXTRACTOR,
            ["2048", "logits_unbiased"],
            feature_extractor_weights_path=None if weights is None else str(weights),
        )
    except Exception as error:
        if weights is not None:
            raise UserError(f"{weights} does not hold the weights of torch-fidelity's Inception.") from error
        place = Path(torch.hub.get_dir(), "checkpoints", URL_INCEPTION_V3.rpartition("/")[2])
        raise UserError(
            f"The Inception weights could not be fetched: {error}\nPut {URL_INCEPTION_V3} at {place}, "
            "pass that file as --extractor-weights, or choose a timm model with --extractor."
        ) from error
    extractor: Extractor = network.to(device)
    return extractor


def _timm_model(name: str, weights: Path | None, device: torch.device) -> Extractor:
    import timm
    from timm.data.config import resolve_model_data_config

    overlay = None if weights is None else {"file": str(weights)}
    try:
        model: Any = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:
        raise UserError(
            f"The timm model '{name}' could not be loaded: {error}\n"
            "Check its name, or pass its weights file as --extractor-weights."
        ) from error
    inputs = resolve_model_data_config(model.eval().to(device))
    mean, std = (torch.tensor(inputs[key], device=device)[:, None, None] for key in ("mean", "std"))

    def extract(pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        images = interpolate(pixels / 255, inputs["input_size"][1:], mode="bilinear", antialias=True)
        maps = model.forward_features((images - mean) / std)
        return model.forward_head(maps, pre_logits=True), model.forward_head(
            maps
        ) if model.num_classes else None

    return extract
