"""The worker of `python -m bench.gpu --rehearse`: the real one, over the stand-ins for a card."""

from bench.gpu import worker

from . import emulation, interpreter

if __name__ == "__main__":
    interpreter.install()
    emulation.install()
    worker.main()
