"""Importing this package registers `torch.ops.bures`."""

from . import covariance, distance, frechet, roots

__all__ = ["covariance", "distance", "frechet", "roots"]
