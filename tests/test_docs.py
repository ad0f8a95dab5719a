import re
from pathlib import Path

import pytest

from bench import tables
from bench.contests import CONTESTS
from bench.report import page as report
from bench.report import store

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "docs/gan-loss.md",
    "docs/fid.md",
    "docs/frechet-loss.md",
    "docs/roots.md",
    "docs/transport.md",
    "docs/recipes.md",
    "docs/method.md",
]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run_and_print_what_they_say(page, tmp_path, monkeypatch, capsys):
    source = "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    )
    promised = re.findall(r"^print\(.*\)  # (.*)$", source, re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    exec(source, {"__name__": "example"})
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.parametrize("path", report.PAGES, ids=lambda path: path.name)
def test_the_pages_show_the_stored_results(path):
    page = path.read_text(encoding="utf-8")
    assert report.filled(page) == page


def test_every_contest_has_a_row():
    page = (ROOT / "docs/contests.md").read_text(encoding="utf-8")
    assert [contest.name for contest in CONTESTS if f"| {contest.name} " not in page] == []


def test_the_table_of_all_contests_fits_a_terminal():
    record = store.load("auto")
    text = f"{tables.machine(record['machine'])}\n{tables.terminal(store.results(record))}"
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
