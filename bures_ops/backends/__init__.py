"""The kernels behind one interface: `reference` in plain torch, and adapters that override it."""
