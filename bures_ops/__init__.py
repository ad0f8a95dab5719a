"""A fast, accurate, differentiable Bures distance. Importing this registers `torch.ops.bures`."""

from .frechet import frechet_distance
from .functional import covariance_distance, distance, inv_sqrtm, sqrtm
from .loss import BuresLoss
from .moments import Moments

__all__ = [
    "BuresLoss",
    "Moments",
    "covariance_distance",
    "distance",
    "frechet_distance",
    "inv_sqrtm",
    "sqrtm",
]
