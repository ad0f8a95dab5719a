"""The kinds of problem that are timed. Each has its inputs, our call, its rivals and the oracle's answer."""
