"""`python -m bench.report`, on two tiny contests and in a folder of its own."""

import json

import pytest

from bench import contests, machine, referee, tables
from bench.contests import OURS, Contest
from bench.problems.matrices import Root
from bench.report import command, page, scaling, store

SMALL, OTHER = Contest(Root(4, 4), group="large"), Contest(Root(5, 4))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    real = store.load("auto")
    (tmp_path / "auto.json").write_text(json.dumps(real | {"contests": {}}))
    (tmp_path / "page.md").write_text("<!-- kinds -->\n<!-- end -->\n<!-- fallback -->\n<!-- end -->\n")
    monkeypatch.setattr(machine, "describe", lambda: real["machine"])
    monkeypatch.setattr(scaling, "measure", dict)
    monkeypatch.setattr(store, "RESULTS", {name: tmp_path / f"{name}.json" for name in store.RESULTS})
    monkeypatch.setattr(store, "UNFINISHED", tmp_path / "unfinished.json")
    monkeypatch.setattr(page, "PAGES", [tmp_path / "page.md"])
    for module in (contests, store):
        monkeypatch.setattr(module, "CONTESTS", (SMALL, OTHER))
    return tmp_path


def report(*arguments):
    return command.main(["--seconds", "0", "--backend", "auto", "torch", *arguments])


def runs(backend):
    return [result["runs"] for result in store.results(store.load(backend))]


def test_both_backends_meet_the_same_rivals_and_a_part_replaces_only_itself(folder):
    assert report() == 0
    auto, fallback = runs("auto"), runs("torch")
    assert list(map(len, auto)) == [3, 3]
    for ours, theirs in zip(auto[0], fallback[0], strict=True):
        assert [name for name in ours if ours[name] != theirs[name]] == [OURS]
    assert (folder / "page.md").read_text().count(SMALL.name) >= 2

    assert report("--kind", "large", "--backend", "torch") == 0
    assert runs("auto") == auto
    assert [new == old for new, old in zip(runs("torch"), fallback, strict=True)] == [False, True]


def test_an_interrupted_report_keeps_its_results_and_resumes(folder, monkeypatch):
    race, raced = referee.Match.race, []

    def interrupted(*arguments, **options):
        raced.append(arguments)
        if len(raced) == 4:
            raise KeyboardInterrupt
        race(*arguments, **options)

    monkeypatch.setattr(referee.Match, "race", interrupted)
    with pytest.raises(KeyboardInterrupt):
        report()
    before = runs("auto")
    assert list(map(len, before)) == [2, 1]
    assert "the median of 1 to 2 runs" in (folder / "page.md").read_text()
    assert report("--resume") == 0
    assert [(len(each), each[0]) for each in runs("auto")] == [(3, each[0]) for each in before]
    assert not store.UNFINISHED.exists()


def test_a_run_is_added_to_the_stored_ones(folder):
    report("--runs", "2")
    before = runs("auto")
    assert report("--add", "--runs", "1", "--only", "4x4") == 0
    after = runs("auto")
    assert (len(after[0]), after[0][:2], after[1]) == (3, *before)


def test_the_torch_backend_alone_is_judged_but_its_rivals_are_not_judged_again(folder, monkeypatch):
    report("--backend", "auto", "--runs", "1")
    check, checked = referee.check, []
    monkeypatch.setattr(referee, "check", lambda *arguments: checked.append(1) or check(*arguments))
    assert report("--backend", "torch", "--runs", "1") == 0
    assert len(checked) == 2
    assert all(len(each[0]) > 1 for each in runs("torch"))


def test_a_part_from_another_machine_is_not_stored(folder, monkeypatch):
    report("--runs", "1")
    before, facts = runs("auto"), machine.describe() | {"threads": 999}
    monkeypatch.setattr(machine, "describe", lambda: facts)
    assert report("--only", "4x4") == 0
    assert runs("auto") == before


def test_the_median_run_counts():
    result = {"runs": [], "routes": {name: {"accurate": True, "rounds": 0} for name in (OURS, "a", "b")}}
    for ours, a, b in [(1, 9, 8), (2, 7, 6), (4, 4, 5)]:
        referee.add_run(result, {OURS: ours, "a": a, "b": b}, rounds=1)
    assert (referee.best_rival(result), tables.speed_up(result)) == ("b", 3)
