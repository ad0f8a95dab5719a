"""The CPU figures of docs/performance.md: `python -m bench.report`."""
