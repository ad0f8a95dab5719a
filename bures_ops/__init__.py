"""A fast, accurate, differentiable Bures distance. Importing this registers `torch.ops.bures`."""

import importlib
import sys
from types import ModuleType

from . import losses
from .estimate import Estimate, frechet_estimate
from .frechet import fid, frechet_distance
from .functional import (
    barycenter,
    covariance_distance,
    distance,
    geodesic,
    inv_sqrtm,
    pairwise,
    sqrtm,
    transport_map,
)
from .losses import BuresLoss, FrechetLoss
from .statistics import moments
from .statistics.moments import Moments

# Pickles name a class by its module, and stored ones hold these names.
sys.modules[f"{__name__}.loss"] = losses
sys.modules[f"{__name__}.moments"] = moments

__all__ = [
    "BuresLoss",
    "Estimate",
    "FrechetLoss",
    "Moments",
    "barycenter",
    "covariance_distance",
    "distance",
    "fid",
    "frechet_distance",
    "frechet_estimate",
    "geodesic",
    "inv_sqrtm",
    "pairwise",
    "sqrtm",
    "transport_map",
]


def __getattr__(name: str) -> ModuleType:
    if name == "metrics":  # torchmetrics is optional, and slow to import
        return importlib.import_module(".metrics", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
