"""The Newton-Schulz iterations."""
