"""`python -m bench.host`: CPU time of the GPU path's forward and backward pass, beside an earlier commit's.

It needs Triton and gcc, and no GPU. The driver's own time and that of torch's CUDA allocator are not in it.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from . import driver

ROOT = Path(__file__).resolve().parents[2]
SHAPES, EMPTY = ((256, 4096), (256, 128), (64, 2048)), (0, 0)
CALLS = 200
# Like torch's CUDA allocator, malloc then keeps what is freed, and asks the system for nothing.
SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "OMP_NUM_THREADS": "1",
}
# `bench` is always this checkout's. `bures_ops` comes from the folder that is named.
WORKER = "import sys, bench; sys.path.insert(0, sys.argv[1]); from bench.host.worker import main; main()"


def ask(worker: "subprocess.Popen[str]", shape: tuple[int, int]) -> dict[str, float]:
    assert worker.stdout is not None
    print(*shape, CALLS, file=worker.stdin, flush=True)
    answer: dict[str, float] = json.loads(worker.stdout.readline() or sys.exit("a worker has failed"))
    return answer


def measure(trees: dict[str, Path], variables: dict[str, str], rounds: int) -> list[str]:
    """The rows of the table. The trees take turns, so that each sees the same noise."""
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", WORKER, tree],
                    cwd=ROOT,
                    env=os.environ | variables | SETTINGS,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for tree in trees.values()
        ]
        rows = []
        for shape in (*SHAPES, EMPTY):
            turns = [[ask(worker, shape) for worker in workers] for _ in range(rounds)]
            cells = ["An empty `autograd.Function`" if shape == EMPTY else "{} x {}".format(*shape)]
            for answers in zip(*turns, strict=True):
                seconds = statistics.median(answer["seconds"] for answer in answers)
                cells.append(f"{1e6 * seconds:.0f} ({answers[0]['launches']})")
            rows.append(f"| {' | '.join(cells)} |")
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host", description=__doc__.partition(": ")[2])
    parser.add_argument("--against", default="4c7135c", help="a commit, or '' for none (default: 4c7135c)")
    parser.add_argument("--rounds", type=int, default=25, help=f"turns of {CALLS} calls each (default: 25)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    with tempfile.TemporaryDirectory() as folder:
        trees = {"This checkout": ROOT}
        if options.against:
            command = ["git", "archive", "--end-of-options", options.against]
            archive = subprocess.run(command, cwd=ROOT, capture_output=True)
            if archive.returncode:
                parser.error(f"git cannot give {options.against!r}; --against '' times this checkout alone")
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
            trees[options.against] = Path(folder)
        rows = measure(trees, driver.build(Path(folder)), options.rounds)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton"))
    print(f"Microseconds of CPU time for forward + backward (and Triton launches). {versions}.\n")
    print(f"| Batches | {' | '.join(trees)} |", "|---" * (1 + len(trees)) + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
