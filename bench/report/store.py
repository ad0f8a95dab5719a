"""The stored results of each backend, and the tasks that an interrupted report has left."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..contests import CONTESTS

ROOT = Path(__file__).parents[2]
RESULTS = {"auto": ROOT / "bench/results/cpu.json", "torch": ROOT / "bench/results/cpu-torch.json"}
UNFINISHED = ROOT / "runs/bench-report.json"
# "machine", "contests" by name, and for the default backend "memory" and "growth".
Record = dict[str, Any]


def load(backend: str) -> Record:
    path = RESULTS[backend]
    return json.loads(path.read_text()) if path.exists() else {"contests": {}}


def results(record: Record) -> list[dict[str, Any]]:
    """In the order and the kinds of today's table of contests."""
    stored = record["contests"]
    return [stored[c.name] | {"group": c.group} for c in CONTESTS if c.name in stored]


def save(backend: str, record: Record) -> None:
    write(RESULTS[backend], record | {"contests": {result["name"]: result for result in results(record)}})


def write(path: Path, content: Mapping[str, Any]) -> None:
    """An interrupt leaves the old file or the new one."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(path)
