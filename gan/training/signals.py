"""Holding back the signals that stop a run, so that a step or a save is never cut in half."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Collects Ctrl-C, SIGTERM and a closed terminal's SIGHUP. Under nohup that one stays ignored."""
    received: list[int] = []
    stops = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        stops.append(signal.SIGHUP)
    previous = [signal.signal(stop, lambda number, _: received.append(number)) for stop in stops]
    try:
        yield received
    finally:
        for stop, handler in zip(stops, previous, strict=True):
            signal.signal(stop, handler)
