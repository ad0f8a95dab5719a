"""The host time of a GPU call, measured with no GPU: real binaries and launchers over a mock driver."""
