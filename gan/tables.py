"""python -m gan.tables"""

import os
import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gan import cli
from gan.kinds import kind_of
from gan.methods import METHODS
from gan.paper import timing
from gan.paper.published import TABLES, Case, chosen_cases
from gan.paper.report import render
from gan.paper.sweep import Sweep
from gan.system.console import note, plain_console, say
from gan.system.errors import UserError
from gan.system.runtime import STANDARD_EXTRACTOR, choose_device, choose_runtime

MOST_SEEDS = 1_000


def tables(
    number: Annotated[
        int, Argument(min=1, max=len(TABLES), help="; ".join(f"{n}: {t.title}" for n, t in TABLES.items()))
    ],
    methods: Annotated[
        str | None, Option(help="Names with commas between, or all.", show_default="the table's rows")
    ] = None,
    seeds: Annotated[str, Option(help="Seeds and ranges, such as 0 or 0-4 or 1,3.")] = "0-4",
    data: Annotated[
        str | None, Option(help="Only the columns of these data sets, such as grid,ring.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Only the columns of this batch size (Tables 2, 9).")
    ] = None,
    steps: Annotated[
        int | None, Option(help="Steps to train each run, or in Table 6 to time.", show_default="the paper's")
    ] = None,
    out: Annotated[Path, Option(help="The folder of all runs; tables share it.")] = Path("runs/tables"),
    report: Annotated[
        bool, Option("--report", help="Run nothing: print the table as far as it is done.")
    ] = False,
    data_root: cli.DataRoot = None,
    device: cli.Device = "auto",
    amp: cli.Amp = False,
    compile: cli.Compile = False,
    samples: cli.Samples = None,
    extractor: cli.ExtractorName = None,
    extractor_weights: cli.ExtractorWeights = None,
) -> None:
    """Run one of the paper's tables and print mean (std) over seeds beside its figures.

    Give the same command again to resume: finished runs are kept and stopped ones go on.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("gan.tables runs in one process. To use several GPUs, give each its own --seeds.")
    table = TABLES[number]
    cases = chosen_cases(table, _words(data) if data else None, batch_size)
    names = list(METHODS) if methods == "all" else _words(methods) if methods else list(table.rows)
    if unknown := [name for name in names if name not in METHODS]:
        raise UserError(f"--methods takes all, or any of {', '.join(METHODS)}; not '{unknown[0]}'.")
    seed_list = _parse_seeds(seeds)
    runtime = choose_runtime(choose_device(device), data_root, extractor, extractor_weights)
    runtime = replace(runtime, compile=compile)
    sweep = Sweep(out.expanduser(), runtime, cli.given(steps=steps, score_samples=samples, amp=amp), report)
    timed = table.scores == ("ms",)
    due = [] if timed else [run for run in product(cases, names, seed_list) if sweep.is_due(*run)]
    for place, run in enumerate(due, start=1):
        note(f"Run {place:,} of the {len(due):,} that this table still needs.")
        sweep.train(*run)
    measure = sweep.timing if timed else sweep.scores
    results = {c: {m: [measure(c, m, seed) for seed in seed_list] for m in names} for c in cases}

    for case, rows in results.items():
        basis, standard = _basis(sweep, case, timed)
        say(f"\nTable {number} ({table.title}): {case.name}, {basis}")
        done = {method: [run for run in runs if run] for method, runs in rows.items()}
        console = plain_console()
        console.width = 200  # a cell that wraps would break the Markdown
        console.print(render(table, case, done, standard))
    if not report and any(None in runs for rows in results.values() for runs in rows.values()):
        raise UserError(
            "Some runs are trained but not scored. Fix the cause above and give the command again."
        )


def _basis(sweep: Sweep, case: Case, timed: bool) -> tuple[str, bool]:
    """What a case's figures rest on, and whether they come from the standard extractor."""
    config = sweep.config(case, "gan", 0)
    precision = ", bfloat16" * config.amp
    if timed:
        return timing.hardware(sweep.runtime) + precision, True
    paper_steps = Sweep(sweep.out, sweep.runtime, {}, True).config(case, "gan", 0).steps
    length = f"{config.steps:,} steps" + (
        f" (the paper: {paper_steps:,})" if config.steps != paper_steps else ""
    )
    extractor = kind_of(config, sweep.runtime).basis().get("extractor")
    scored = f"{config.score_samples:,} samples" + (f", {extractor}" if extractor else "")
    return f"{length}{precision}, {scored}", extractor == STANDARD_EXTRACTOR


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in text.split(",")))


def _parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for word in _words(text):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MOST_SEEDS - len(seeds):
            raise UserError(f"--seeds takes up to {MOST_SEEDS:,} seeds, as in 0 or 0-4 or 1,3; not '{text}'.")
        seeds += span
    return list(dict.fromkeys(seeds))


app = cli.command(tables)

if __name__ == "__main__":
    app()
