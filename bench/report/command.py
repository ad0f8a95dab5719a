"""Time the contests on the CPU into bench/results/, and remake the figures of the README and the docs."""

import argparse
import json
import time
from collections.abc import Sequence
from typing import Any

from .. import contests, machine, referee, tables
from . import page, scaling, store
from .store import Record

MEMORY = "memory"
RUNS, RACE_SECONDS = 3, 0.6
# Figures that differ in one of these do not belong in one table.
SETTING = ("processor", "threads", "backend", "library", "inputs")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--stored", action="store_true", help="measure nothing; use the stored results")
    mode.add_argument("--list", action="store_true", help="name the contests and their kinds")
    mode.add_argument("--resume", action="store_true", help="finish the last report, if it was interrupted")
    mode.add_argument(
        "--only", nargs="+", metavar="WORDS", help="the contests whose name or kind holds all these words"
    )
    mode.add_argument("--kind", nargs="+", choices=[*contests.KINDS, MEMORY], help="these kinds of contest")
    both = list(store.RESULTS)
    parser.add_argument("--backend", nargs="+", choices=both, default=["auto"], help="default: auto")
    parser.add_argument("--runs", type=int, default=RUNS, help="races per contest (default: %(default)s)")
    parser.add_argument("--add", action="store_true", help="add these runs to the stored ones")
    parser.add_argument("--seconds", type=float, default=RACE_SECONDS, help="per race (default: %(default)s)")
    parser.add_argument("--no-store", action="store_true", help="change no file, and skip the slow libraries")
    return parser


def _plan(options: argparse.Namespace) -> dict[str, Any]:
    """A task is a contest and the number of its run. Whole passes keep one contest's runs apart in time."""
    kinds = options.kind or [*contests.KINDS, MEMORY]
    chosen = [c for c in contests.CONTESTS if c.group in kinds]
    tasks = [
        (contest.name, run)
        for run in range(options.add, options.add + options.runs)
        for contest in (contests.matching(options.only) if options.only else chosen)
    ]
    if MEMORY in kinds and not (options.only or options.add) and "auto" in options.backend:
        tasks.append((MEMORY, 0))
    return {"backends": sorted(set(options.backend)), "seconds": options.seconds, "tasks": tasks}


def _is_alike(record: Record, facts: dict[str, Any]) -> bool:
    return all(record.get("machine", facts)[key] == facts[key] for key in SETTING)


def _verdicts(facts: dict[str, Any]) -> dict[str, referee.Result]:
    """The default backend's report has judged every rival already, if it was made here."""
    record = store.load("auto")
    return record["contests"] if _is_alike(record, facts) else {}


def _measure(plan: dict[str, Any], records: dict[str, Record], keep: bool, detailed: bool) -> None:
    by_name = {contest.name: contest for contest in contests.CONTESTS}
    matches: dict[str, referee.Match] = {}
    verdicts = {} if "auto" in records else _verdicts(next(iter(records.values()))["machine"])
    began, tasks = time.monotonic(), plan["tasks"]
    for done, (name, run) in enumerate(tasks):
        if keep:
            store.write(store.UNFINISHED, plan | {"tasks": tasks[done:]})
        print(f"{time.monotonic() - began:3.0f} s, {done + 1}/{len(tasks)} {name}: ", end="", flush=True)
        results = []
        if name == MEMORY:
            records["auto"] |= scaling.measure()
        else:
            if name not in matches:
                matches[name] = referee.Match(by_name[name], plan["backends"])
            results = [record["contests"].get(name) for record in records.values()]
            if not (run and all(results)):
                results = matches[name].judge(keep and "auto" in records, verdicts.get(name))
            matches[name].race(results, plan["seconds"], least=1)
            for record, result in zip(records.values(), results, strict=True):
                record["contests"][name] = result
        print(", ".join(referee.fault(result) or tables.outcome(result) for result in results), flush=True)
        if detailed and results and not run:
            print(tables.plain(*tables.routes(results[0])), end="\n\n", flush=True)
        for backend, record in records.items() if keep else ():
            store.save(backend, record)
    if keep:
        store.UNFINISHED.unlink()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.list:
        print(tables.plain(["Problem", "Kind"], [[c.name, c.group] for c in contests.CONTESTS]))
        return 0
    if options.resume and not store.UNFINISHED.exists():
        parser.error("no report was interrupted")
    plan = json.loads(store.UNFINISHED.read_text()) if options.resume else _plan(options)
    if not plan["tasks"]:
        parser.error("nothing to time; --list names the contests")
    records = {backend: store.load(backend) for backend in plan["backends"]}
    keep, part = not options.no_store, bool(options.only or options.kind or options.add)
    try:
        if not options.stored:
            facts = machine.describe()
            print(tables.machine(facts), end="\n\n", flush=True)
            for record in records.values():
                if not _is_alike(record, facts):
                    record["contests"] = {}
                    if keep and (part or options.resume):
                        print("The stored results are of another machine or data, so these are not stored.\n")
                        if options.resume:
                            return 1
                        keep = False
                record["machine"] = facts
            _measure(plan, records, keep, detailed=bool(options.only))
    finally:
        if keep:
            page.remake()
    timed = {name for name, _ in plan["tasks"]}
    failed = False
    for backend, record in records.items():
        results = [r for r in store.results(record) if not part or r["name"] in timed]
        print(f"\nThe {backend} backend\n\n{tables.terminal(results)}")
        failed |= any(map(referee.fault, results))
    return int(failed)
