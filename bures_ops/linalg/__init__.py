"""The mathematics, written once over the kernels of a backend."""
