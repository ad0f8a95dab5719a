"""Whole operators on 2 x 2 and 3 x 3 matrices, one to a thread, in float64.

A card cannot hand a hard matrix back without waiting, so these take every input: singular, indefinite or NaN.
"""
