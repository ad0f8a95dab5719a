"""Measure the CPU path into bench/results/cpu.json, and remake the figures of docs/performance.md."""

import argparse
import json
from collections.abc import Sequence

from .. import contests, machine, referee, tables
from ..timing import RACE_SECONDS
from . import page, scaling


def _measure(chosen: Sequence[contests.Contest], budget: float, whole: bool) -> list[referee.Result]:
    results = []
    for number, contest in enumerate(chosen, 1):
        print(f"{number}/{len(chosen)} {contest.name}: ", end="", flush=True)
        results.append(result := referee.run(contest, budget, with_familiar=whole))
        print(referee.fault(result) or f"{tables.figure(tables.speed_up(result))}x", flush=True)
        if not whole:
            print(tables.plain(*tables.routes(result)), end="\n\n", flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--stored", action="store_true", help="measure nothing; use the stored results")
    mode.add_argument("--list", action="store_true", help="name the contests")
    mode.add_argument(
        "--only",
        nargs="+",
        metavar="WORDS",
        help="show every route of the contests whose name or group holds all these words, and store nothing",
    )
    parser.add_argument("--seconds", type=float, default=RACE_SECONDS, help="per race (default: %(default)s)")
    options = parser.parse_args()
    if options.list:
        print(tables.plain(["Problem", "Group"], [[c.name, c.group] for c in contests.CONTESTS]))
        return 0
    chosen = contests.matching(options.only) if options.only else contests.CONTESTS
    if not chosen:
        parser.error(f"no contest matches {options.only}; --list names them")
    if options.stored:
        record = json.loads(page.RESULTS.read_text())
    else:
        record = {"machine": machine.describe()}
        print(tables.machine(record["machine"]), end="\n\n", flush=True)
        record["contests"] = _measure(chosen, options.seconds, whole=not options.only)
    if not options.only:
        if not options.stored:
            print("memory and growth", flush=True)
            record |= scaling.measure()
            page.RESULTS.write_text(json.dumps(record, indent=1) + "\n")
        page.remake(record)
    print(tables.terminal(record["contests"]))
    return int(any(map(referee.fault, record["contests"])))
