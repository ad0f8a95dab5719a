"""Tests and timings on a GPU: `python -m bench.gpu`."""
