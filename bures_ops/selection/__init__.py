"""Which backend and which route a problem gets. It is decided here, once, and backward is told."""
