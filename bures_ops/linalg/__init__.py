"""The mathematics, written once over the primitives of a backend."""

from . import trial  # noqa: F401  (hands the GPU backends their first-use check)
