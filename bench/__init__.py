"""Benchmarks: our operators beside the baselines, each with its error."""
