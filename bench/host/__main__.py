"""`python -m bench.host`: CPU time of the GPU path's forward and backward pass, beside an earlier commit's.

It needs Triton and gcc, and no GPU. The driver's own time and that of torch's CUDA allocator are not in it.
"""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from .. import machine
from ..tables import markdown
from . import driver

ROOT = Path(__file__).resolve().parents[2]
SHAPES, EMPTY = ((256, 4096), (256, 128), (64, 2048)), (0, 0)
CALLS = 200
# By tree: the seconds and the launches of one call.
Row = dict[str, dict[str, float]]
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


def measure(trees: dict[str, Path], variables: dict[str, str], rounds: int) -> dict[str, Row]:
    """By problem. The trees take turns, so that each sees the same noise."""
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
        rows: dict[str, Row] = {}
        for shape in (*SHAPES, EMPTY):
            turns = [[ask(worker, shape) for worker in workers] for _ in range(rounds)]
            rows["An empty `autograd.Function`" if shape == EMPTY else "{} x {}".format(*shape)] = {
                tree: answers[0] | {"seconds": statistics.median(answer["seconds"] for answer in answers)}
                for tree, answers in zip(trees, zip(*turns, strict=True), strict=True)
            }
        return rows


def table(rows: dict[str, Row]) -> str:
    trees = list(next(iter(rows.values())))
    lines = []
    for name, row in rows.items():
        cells = [f"{1e6 * found['seconds']:.0f} ({found['launches']})" for found in row.values()]
        shares = [f"{row[trees[0]]['seconds'] / row[tree]['seconds']:.2f}" for tree in trees[1:]]
        lines.append([name, *cells, *shares])
    return markdown(["Batches", *trees, *["Ratio"] * len(trees[1:])], lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host", description=__doc__.partition(": ")[2])
    parser.add_argument("--against", help="a commit to take turns with")
    parser.add_argument("--rounds", type=int, default=25, help=f"turns of {CALLS} calls each (default: 25)")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the results there, as JSON")
    options = parser.parse_args()
    if options.save and (options.save.is_dir() or not options.save.parent.is_dir()):
        parser.error(f"--save must name a file in a folder that exists, got {options.save}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    with tempfile.TemporaryDirectory() as folder:
        trees = {"This checkout": ROOT}
        if options.against:
            command = ["git", "archive", "--end-of-options", options.against]
            archive = subprocess.run(command, cwd=ROOT, capture_output=True)
            if archive.returncode:
                parser.error(f"git cannot give {options.against!r}")
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
            trees[options.against] = Path(folder)
        rows = measure(trees, driver.build(Path(folder)), options.rounds)
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
    used = ", ".join(f"{name} {version}" for name, version in versions.items())
    print(f"Microseconds of CPU time for forward + backward (and Triton launches). {used}.\n\n{table(rows)}")
    if options.save:
        setting = {
            "date": datetime.date.today().isoformat(),
            "processor": machine.describe()["processor"],
            "rounds": options.rounds,
        }
        record = setting | {"versions": {"python": platform.python_version()} | versions, "rows": rows}
        options.save.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
