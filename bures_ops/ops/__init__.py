"""Importing this package registers `torch.ops.bures`."""

from . import covariance, distance, roots

__all__ = ["covariance", "distance", "roots"]
