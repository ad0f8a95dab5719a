"""A fast, accurate, differentiable Bures distance. Importing this registers `torch.ops.bures`."""

import sys

from . import losses
from .frechet import frechet_distance
from .functional import covariance_distance, distance, inv_sqrtm, sqrtm
from .losses import BuresLoss
from .statistics import moments
from .statistics.moments import Moments

# Pickles name a class by its module, and stored ones hold these names.
sys.modules[f"{__name__}.loss"] = losses
sys.modules[f"{__name__}.moments"] = moments

__all__ = [
    "BuresLoss",
    "Moments",
    "covariance_distance",
    "distance",
    "frechet_distance",
    "inv_sqrtm",
    "sqrtm",
]
