"""Taking steps, and carrying a run from its first step to its last."""
