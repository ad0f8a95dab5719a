"""`python -m bench.gpu`, rehearsed on the CPU."""

import json
import subprocess
import sys

import pytest
import torch

from bench.contests import CONTESTS, OURS
from bench.gpu import command as gpu
from bench.gpu import problems as gpu_problems
from bench.gpu import report as gpu_report
from bench.gpu import run as gpu_run
from bench.gpu import worker as gpu_worker
from bench.gpu.problems import GRAPHED, ITERATION, TORCH
from bench.host.__main__ import table


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "bench.gpu", *arguments], cwd=gpu_run.ROOT, capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_rehearsal_passes_every_stage(tmp_path):
    done = command("--rehearse", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [json.loads(line) for line in (tmp_path / "timings.jsonl").read_text().splitlines()]
    assert [(r["problem"], r["route"]) for r in rows] == list(gpu_worker.measurements(True))
    assert all(row["seconds"] > 0 for row in rows)
    assert {row["problem"] for row in rows if row["route"] == TORCH} == {
        p.name for p in gpu_problems.REHEARSED
    }
    # A rival that is merely wrong would be no baseline.
    assert all(
        row["value_error"] < 1e-3 for row in rows if "value_error" in row and "paper" not in row["route"]
    )
    assert done.stdout.count(" passed") == 2
    assert '"registers"' in (tmp_path / "builds.txt").read_text()
    assert done.stdout.endswith((tmp_path / "report.md").read_text() + "\n")


class Scripted(gpu_run.Run):
    """Its workers record one task and then do as `ending` says."""

    ending = ""

    def start_worker(self, log, keys, results):
        row = json.dumps({"route": keys[0][1], "seconds": 1})
        return self.start(
            log, "-c", f"print({row!r}, file=open({str(results)!r}, 'a'), flush=True); {self.ending}"
        )


def outcomes(tmp_path, monkeypatch, ending, seconds):
    monkeypatch.setattr(gpu_run, "measurements", lambda _: {("problem", name): None for name in "abcde"})
    run = Scripted(tmp_path, seconds + 2 * gpu_run.SECONDS_TO_STOP, rehearsal=True)
    run.ending = ending
    rows = run.timings()
    assert [row["route"] for row in rows] == list("abcde")
    assert all(process.poll() is not None for process in run.processes)
    return [row.get("failure") for row in rows]


def test_a_crash_costs_one_result(tmp_path, monkeypatch):
    lost = "its process ended with status 3"
    assert outcomes(tmp_path, monkeypatch, "raise SystemExit(3)", 300) == [None, lost, None, lost, None]


def test_a_hang_ends_at_the_time_limit(tmp_path, monkeypatch):
    assert outcomes(tmp_path, monkeypatch, "import time; time.sleep(600)", 0.5)[1:] == ["out of time"] * 4


def test_a_route_that_raises_does_not_stop_the_worker(tmp_path, monkeypatch):
    table = {("p", "bad"): lambda _: 1 / 0, ("p", "good"): lambda _: {"seconds": 1}}
    monkeypatch.setattr(gpu_worker, "measurements", lambda _: table)
    monkeypatch.setattr(gpu_worker, "_is_spoilt", lambda _: False)
    gpu_worker.work(list(table), tmp_path / "rows", rehearsal=False)
    bad, good = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    assert (bad["failure"], good["seconds"]) == ("ZeroDivisionError: division by zero", 1)


def test_the_page_shows_the_stored_host_times():
    rows = json.loads((gpu_run.ROOT / "bench/results/host.json").read_text())["rows"]
    assert table(rows) in (gpu_run.ROOT / "docs/gpu.md").read_text(encoding="utf-8")


def row(route, seconds, accurate=True):
    return {"problem": "distance 256x128 f32", "route": route, "seconds": seconds, "accurate": accurate}


def test_targets_count_the_fastest_rival_and_no_wrong_answer():
    rivals = [
        row("paper", 30, accurate=False),
        row("svdvals f32", 9),
        row(ITERATION + GRAPHED, 8),
        row(TORCH + GRAPHED, 2.9),
    ]
    verdicts = list(gpu_report.targets([row(OURS, 1), row(OURS + GRAPHED, 1), *rivals]))
    assert [line.split()[-1] for line in verdicts] == ["met", "missed", "missed", "missed"]
    verdicts = list(gpu_report.targets([row(OURS + GRAPHED, 9e-5), row(ITERATION + GRAPHED, 2.8e-4)]))
    assert [line.split()[-1] for line in verdicts] == ["met", "met"]
    wrong = [row(name, 1, accurate=False) for name in (OURS, OURS + GRAPHED, TORCH)]
    assert list(gpu_report.targets([*wrong, *rivals])) == []
    assert [bool(gpu_report.fault(each)) for each in (*wrong, rivals[0])] == [True, True, True, False]


def test_the_best_rival_is_an_accurate_one():
    rows = [row(OURS, 1), row(TORCH, 2), row("quick", 3, accurate=False), row("sound", 4), row("slow", 5)]
    assert "4.00x sound" in gpu_report.summary(rows)


def test_running_out_of_time_fails_only_a_headline_contest():
    for contest in gpu_problems.contests(rehearsal=False):
        unreached = {"problem": contest.name, "route": OURS, "failure": gpu_report.OUT_OF_TIME}
        assert bool(gpu_report.fault(unreached)) == contest.headline


def test_the_real_run_has_every_contest_in_order_and_only_tests_that_exist():
    keys = list(gpu_worker.measurements(rehearsal=False))
    names = [problem for problem, route in keys if route == TORCH]
    assert sorted(names) == sorted(each.name for each in (*CONTESTS, *gpu_problems.STACKS))
    assert set(names[:2]) == {"distance 256x128 f32", "distance 256x4096 f32"}
    headline = {contest.name for contest in CONTESTS if contest.headline} | {gpu_problems.STACKS[0].name}
    assert set(names[: len(headline)]) == headline
    assert [path for path in gpu_run.TESTS if not (gpu_run.ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no CUDA device"),
        (["--rehearse", "--minutes", "0"], "--minutes"),
        (["--rehearse"], "new or empty"),
    ],
)
def test_it_refuses_with_the_cause(tmp_path, monkeypatch, capsys, arguments, cause):
    (tmp_path / "earlier").touch()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu", "--out", str(tmp_path), *arguments])
    with pytest.raises(SystemExit):
        gpu.main()
    assert cause in capsys.readouterr().err
