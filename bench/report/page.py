"""The generated parts of the README, docs/performance.md and docs/contests.md."""

import re
from collections.abc import Sequence

from .. import tables
from ..contests import KINDS, OURS, PAPER_GROUP
from ..referee import YARDSTICKS, Result, best_rival
from . import store
from .store import ROOT

PAGES = [ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/contests.md"]
PLOT = ROOT / "docs/images/speed.png"


def remake() -> None:
    for path in PAGES:
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
    if shapes := [r for r in store.results(store.load("auto")) if r["group"] == PAPER_GROUP]:
        _plot(shapes)


def filled(page: str) -> str:
    """`page` with the text between each `<!-- name -->` and `<!-- end -->` remade from the stored results."""
    record = store.load("auto")
    results, fallback = store.results(record), store.results(store.load("torch"))
    parts = {
        "machine": tables.machine(record["machine"]),
        "kinds": f"{tables.markdown(*tables.kinds(results))}\n\n{tables.runs(results)}",
        "fallback": tables.markdown(*tables.fallback(fallback)),
        "yardsticks": tables.markdown(*tables.yardsticks(results)),
        "losses": tables.losses(results),
        "contests": _sections(results, fallback),
        "familiar": tables.markdown(*tables.familiar(results)),
        "memory": tables.memory(record["memory"]),
        "growth": tables.growth(record["growth"]),
    }
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{parts[found[1]]}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def _sections(results: Sequence[Result], fallback: Sequence[Result]) -> str:
    on_torch = {result["name"]: tables.outcome(result) for result in fallback}
    sections = []
    for kind, title in KINDS.items():
        header, lines = tables.contests([result for result in results if result["group"] == kind])
        wider = [[*line, on_torch.get(line[0], "")] for line in lines]
        sections.append(f"## {title}\n\n{tables.markdown([*header, 'On `torch`'], wider)}")
    return "\n\n".join(sections)


def _plot(shapes: Sequence[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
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
