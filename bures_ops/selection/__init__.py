"""Which backend and which solvers a call gets, and the check of a GPU's kernels at their first use."""
