"""Importing this package registers `torch.ops.bures`."""

from . import copies, covariance, distance, fixed, geometry, roots

__all__ = ["copies", "covariance", "distance", "fixed", "geometry", "roots"]
