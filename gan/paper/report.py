"""A table's measured cells beside the published ones."""

import statistics

from rich import box
from rich.table import Table as RichTable

from gan.kinds.base import Scores
from gan.paper.published import Case, Table
from gan.paper.sweep import DIVERGED

_COLUMNS = {  # heading, factor, decimals
    "modes": ("modes", 1, 1),
    "high_quality": ("% in 3 sigma", 100, 1),
    "kl": ("KL", 1, 2),
    "is": ("IS", 1, 2),
    "fid": ("FID", 1, 1),
    "classifier_score": ("classifier score", 1, 2),
    "frechet_distance": ("Frechet distance", 1, 1),
    "swd": ("SWD", 1, 2),
    "ms": ("ms a step", 1, 2),
}
_STAND_INS = {"is": "classifier_score", "fid": "frechet_distance"}


def _cell(runs: list[Scores], score: str, best_seed: bool) -> str:
    _, factor, decimals = _COLUMNS[score]
    values = [factor * run[score] for run in runs if score in run]
    if not values:
        return "-" if runs else "not run"
    if best_seed or len(values) == 1:
        return f"{max(values):.{decimals}f}"
    return f"{statistics.mean(values):.{decimals}f} ({statistics.stdev(values):.{decimals}f})"


def render(table: Table, case: Case, results: dict[str, list[Scores]], standard: bool) -> RichTable:
    """Markdown for one case. With another extractor than the standard one, no column is called IS or FID."""
    shown = {score: score if standard else _STAND_INS.get(score, score) for score in table.scores}
    headings = ["method", "runs"]
    for score, ours in shown.items():
        headings += [_COLUMNS[ours][0], "paper" if ours == score else f"paper's {_COLUMNS[score][0]}"]
    rendered = RichTable(*headings, box=box.MARKDOWN)
    for method, runs in results.items():
        lost = runs.count(DIVERGED)
        cells = [method, f"{len(runs) - lost}" + (f" (+{lost} diverged)" if lost else "")]
        for score, ours in shown.items():
            cells += [_cell(runs, ours, table.best_seed), table.published(method, case, score)]
        rendered.add_row(*cells)
    return rendered
