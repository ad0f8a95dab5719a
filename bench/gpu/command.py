"""`python -m bench.gpu --out FOLDER`: the contract tests on this machine's GPU, then the timings.

It needs no installation and no network. Every stage runs in a process of its own and within a time limit, so
one failure costs one result.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

import torch

from .. import cases
from . import report
from .run import Run, stop


def run_stages(run: Run) -> bool:
    """Run all stages and say what they found. True if nothing failed."""
    text = []

    def say(paragraph: str) -> None:
        text.append(paragraph)
        print(paragraph, end="\n\n", flush=True)
        (run.out / "report.md").write_text("\n\n".join(text) + "\n", encoding="utf-8")

    if run.rehearsal:
        say("A rehearsal on the CPU. Its times say nothing about a GPU.")
    run.build()
    started, backends = run.backends()
    say(f"```\n{backends}\n```")
    passed, tests = run.tests()
    say(f"Tests:\n{tests}")
    rows = run.timings()
    (run.out / "timings.md").write_text(report.everything(rows) + "\n", encoding="utf-8")
    faults = [f"- {row['problem']}, {row['route']}: {why}" for row in rows if (why := report.fault(row))]
    say(
        "\n".join(
            [f"{len(faults)} of {len(rows)} timings failed. timings.md holds every route.", *faults[:8]]
        )
    )
    if unreached := sum(row.get("failure") == report.OUT_OF_TIME for row in rows):
        say(f"Time ran out before the last {unreached} timings. A larger --minutes reaches them.")
    say(f"On {cases.source()}:\n\n{report.summary(rows)}")
    if verdicts := [f"- {line}" for line in report.targets(rows)]:
        say("\n".join(verdicts))
    return started and passed and not faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__.partition(": ")[2])
    parser.add_argument("--out", type=Path, help="a new or empty folder (default: runs/gpu-DATE-TIME)")
    parser.add_argument(
        "--minutes", type=float, default=7.5, help="the limit for the whole run (default: 7.5)"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run every stage on the CPU, on tiny problems"
    )
    options = parser.parse_args()
    out = (options.out or Path("runs", time.strftime("gpu-%Y%m%d-%H%M%S"))).resolve()
    if not 0 < options.minutes < float("inf"):
        parser.error(f"--minutes must be positive and finite, got {options.minutes}")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --rehearse runs every stage on the CPU")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        parser.error(f"--out must be a new or empty folder, and {out} is not")
    out.mkdir(parents=True, exist_ok=True)
    print(f"Writing to {out}\n", flush=True)
    run = Run(out, 60 * options.minutes, options.rehearse)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return 0 if run_stages(run) else 1
    finally:  # they have sessions of their own, so no Ctrl-C reaches them
        stop(run.processes)
