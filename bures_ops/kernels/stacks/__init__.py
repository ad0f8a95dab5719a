"""Whole operators on definite matrices of up to 64 x 64, one to a program. Any other matrix is refused."""
