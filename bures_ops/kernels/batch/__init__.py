"""Kernels that read batches of rows: their statistics, products and gradients."""
