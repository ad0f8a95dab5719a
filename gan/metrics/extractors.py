"""The networks whose features and logits score images: the standard Inception, or any timm model."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from gan.system.errors import UserError
from gan.system.files import read_tensors
from gan.system.runtime import STANDARD_EXTRACTOR

# From uint8 images (n, 3, H, W) to features, and logits if the network has a classifier.
Extractor = nn.Module

STANDARD_SHA256 = "6726825d"  # how the digest of the published weights begins, as in their file name
DINOV2_SIDE = 224
DINOV2_MARK = f"+bicubic{DINOV2_SIDE}"  # in a label: statistics that lack it were taken at another size


def label(name: str, weights: Path | None) -> str:
    """The extractor's name in the scores. Other weights make another extractor, so their digest joins it."""
    if name != STANDARD_EXTRACTOR and "/" not in name:
        name = f"timm/{name}"
    name = name.removesuffix(DINOV2_MARK) + DINOV2_MARK * _is_dinov2(name)
    if weights is None:
        return name
    if not weights.exists():  # other weights must not quietly take their place
        raise UserError(
            f"This run is scored with {weights}, which is gone. Give its new place with "
            "--extractor-weights, or choose an --extractor."
        )
    digest = hashlib.sha256(weights.read_bytes()).hexdigest()[:8]
    return name if (name, digest) == (STANDARD_EXTRACTOR, STANDARD_SHA256) else f"{name}@{digest}"


def fingerprint(extractor: Extractor) -> str:
    """A digest of the weights themselves: what a name stands for can change with the library or the hub."""
    digest = hashlib.sha256()
    for tensor in extractor.state_dict().values():
        digest.update(tensor.double().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def load(name: str, weights: Path | None, device: torch.device) -> Extractor:
    if name == STANDARD_EXTRACTOR:
        return _standard_inception(weights, device)
    return _timm_model(name.removeprefix("timm/").removesuffix(DINOV2_MARK), weights, device)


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


class _TimmModel(nn.Module):
    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.size = model, inputs["input_size"][1:]
        self.mean, self.std = (nn.Buffer(torch.tensor(inputs[key])[:, None, None]) for key in ("mean", "std"))

    def resized(self, pixels: Tensor) -> Tensor:
        return interpolate(pixels / 255, self.size, mode="bilinear", antialias=True)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        maps = self.model.forward_features((self.resized(pixels) - self.mean) / self.std)
        logits = self.model.forward_head(maps) if self.model.num_classes else None
        return self.model.forward_head(maps, pre_logits=True), logits


class _Dinov2(_TimmModel):
    """As FD-DINOv2 is published (Stein et al. 2023): Pillow's bicubic to 224, into the authors' network."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        super().__init__(model, inputs)
        trained, before = model.pos_embed.detach(), model.patch_embed.grid_size[0]
        model.set_input_size(img_size=(DINOV2_SIDE, DINOV2_SIDE))
        # Without registers, the authors shrink the positions with an offset and no antialiasing, unlike timm.
        if not model.num_reg_tokens:
            grid = trained[:, 1:].mT.unflatten(2, (before, before))
            factor = (model.patch_embed.grid_size[0] + 0.1) / before
            model.pos_embed.data[:, 1:] = interpolate(grid, scale_factor=factor, mode="bicubic").flatten(2).mT

    def resized(self, pixels: Tensor) -> Tensor:
        images = map(Image.fromarray, pixels.permute(0, 2, 3, 1).cpu().numpy())
        resized = [np.asarray(image.resize((DINOV2_SIDE,) * 2, Image.Resampling.BICUBIC)) for image in images]
        return torch.from_numpy(np.stack(resized)).to(pixels.device).permute(0, 3, 1, 2) / 255


def _is_dinov2(name: str) -> bool:
    return "_dinov2" in name


def _timm_model(name: str, weights: Path | None, device: torch.device) -> Extractor:
    import timm
    from timm.data.config import resolve_model_data_config

    overlay = None if weights is None else {"file": str(weights)}
    try:
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:
        raise UserError(
            f"--extractor '{name}' is not {STANDARD_EXTRACTOR}, and could not be loaded as a timm model: "
            f"{str(error)[:300]}\nCheck its name, or pass its weights file as --extractor-weights."
        ) from error
    kind = _Dinov2 if _is_dinov2(name) else _TimmModel
    return kind(model, resolve_model_data_config(model)).eval().to(device)
