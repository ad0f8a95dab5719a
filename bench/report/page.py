"""Measure the CPU path into bench/results/cpu.json, and remake the figures of docs/performance.md."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .. import tables
from ..cases import PAPER_SHAPES
from ..contests import CONTESTS
from . import measure

TOPICS = ("distance", "frechet", "sqrtm")
ROOT = Path(__file__).parents[2]
RESULTS, PAGE, PLOT = (
    ROOT / "bench/results/cpu.json",
    ROOT / "docs/performance.md",
    ROOT / "docs/images/speed.png",
)


def filled(page: str, record: dict[str, Any]) -> str:
    """`page` with the text between each `<!-- name -->` and `<!-- end -->` remade."""
    machine = record["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = {
        "machine": f"{machine['processor']}, {machine['threads']} threads ({machine['backend']}), "
        f"on {machine['inputs']}, {machine['date']}.\nVersions: {versions}.",
        "headline": tables.headline(record["speeds"]),
        "floors": tables.floors(record["floors"]),
        "memory": tables.memory(record["memory"]),
        "growth": tables.growth(record["growth"]),
    }
    for topic in TOPICS:
        parts[topic] = tables.speeds([row for row in record["speeds"] if row["topic"] == topic])
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{parts[found[1]]}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def plot(record: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = figure.subplots(1, len(PAPER_SHAPES), sharey=True)
    rows = [row for row in record["speeds"] if row["topic"] == "distance"]
    names = list(dict.fromkeys(row["name"] for row in rows))
    for panel, case in zip(panels, PAPER_SHAPES, strict=True):
        panel.axhline(1e-5, color="grey", linestyle=":", label="float32 contract")
        for row in rows:
            if row["problem"] == str(case):
                index = names.index(row["name"])
                style = {"marker": "*os^+D"[index], "color": f"C{index}", "s": 160 if index == 0 else 50}
                panel.scatter(
                    row["seconds"] * 1e3, max(row["value_error"], 1e-12), label=row["name"], **style
                )
        panel.set(title=str(case), xscale="log", yscale="log", xlabel="forward + backward, ms")
        panel.margins(0.12)
        panel.tick_params(axis="x", which="minor", labelbottom=False)
    panels[0].set_ylabel("value error / T")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names) + 1)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("--stored", action="store_true", help="measure nothing; use the stored results")
    parser.add_argument("--only", choices=TOPICS, help="measure one topic again, on the same machine")
    arguments = parser.parse_args()
    if arguments.stored or arguments.only:
        record = json.loads(RESULTS.read_text())
    else:
        record = measure.everything(lambda step: print(step, flush=True))
    if arguments.only:
        record["speeds"] = [row for row in record["speeds"] if row["topic"] != arguments.only]
        record["speeds"] += [row for c in CONTESTS if c.topic == arguments.only for row in measure.speeds(c)]
    RESULTS.write_text(json.dumps(record, indent=1) + "\n")
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), record), encoding="utf-8")
    plot(record).savefig(PLOT, dpi=100)
    print(tables.headline(record["speeds"]))
