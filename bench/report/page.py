"""The generated parts of docs/performance.md."""

import re
from pathlib import Path
from typing import Any

from .. import tables
from ..contests import OURS, PAPER_GROUP
from ..referee import YARDSTICKS, best_rival

ROOT = Path(__file__).parents[2]
RESULTS, PAGE, PLOT = (
    ROOT / "bench/results/cpu.json",
    ROOT / "docs/performance.md",
    ROOT / "docs/images/speed.png",
)
# The page's tables of contests, by how their names start.
SECTIONS = {
    "distance": ("distance", "BuresLoss", "ops.distance"),
    "frechet": ("frechet_distance", "Moments", "FrechetLoss", "fid"),
    "covariances": ("covariance_distance",),
    "roots": ("sqrtm", "inv_sqrtm"),
    "geometry": ("transport_map", "geodesic", "barycenter", "pairwise"),
}


def remake(record: dict[str, Any]) -> None:
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), record), encoding="utf-8")
    _plot(record)


def filled(page: str, record: dict[str, Any]) -> str:
    """`page` with the text between each `<!-- name -->` and `<!-- end -->` remade."""
    results = record["contests"]
    parts = {
        "machine": tables.machine(record["machine"]),
        "summary": tables.markdown(*tables.summary(results)),
        "yardsticks": tables.markdown(*tables.yardsticks(results)),
        "losses": tables.losses(results),
        "familiar": tables.markdown(*tables.familiar(results)),
        "memory": tables.memory(record["memory"]),
        "growth": tables.growth(record["growth"]),
    }
    for section, starts in SECTIONS.items():
        parts[section] = tables.markdown(
            *tables.contests([r for r in results if r["name"].startswith(starts)])
        )
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{parts[found[1]]}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def _plot(record: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    shapes = [result for result in record["contests"] if result["group"] == PAPER_GROUP]
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True)
    for panel, result in zip(panels, shapes, strict=True):
        panel.axhline(1e-5, color="grey", linestyle=":", label="float32 bound")
        shown = {OURS: OURS, "best rival": best_rival(result), **{name: name for name in YARDSTICKS}}
        for index, (label, name) in enumerate(shown.items()):
            if route := result["routes"].get(name):
                style = {"marker": "*os+"[index], "color": f"C{index}", "s": 160 if index == 0 else 60}
                panel.scatter(route["seconds"] * 1e3, max(route["value_error"], 1e-12), label=label, **style)
        panel.set(title=result["name"], xscale="log", yscale="log", xlabel="forward + backward, ms")
        panel.margins(0.12)
        panel.tick_params(axis="x", which="minor", labelbottom=False)
    panels[0].set_ylabel("value error / T")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(PLOT, dpi=100)
