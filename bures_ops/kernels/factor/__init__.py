"""The pivoted Cholesky factor and its solve."""
