"""`python -m bench.gpu`, rehearsed on the CPU."""

import json
import subprocess
import sys

import pytest
import torch

from bench.contests import OURS
from bench.gpu import command as gpu
from bench.gpu import problems as gpu_problems
from bench.gpu import report as gpu_report
from bench.gpu import run as gpu_run
from bench.gpu import worker as gpu_worker
from bench.gpu.problems import GRAPHED, ITERATION, TORCH


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "bench.gpu", *arguments], cwd=gpu_run.ROOT, capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_rehearsal_passes_every_stage(tmp_path):
    done = command("--rehearse", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [json.loads(line) for line in (tmp_path / "timings.jsonl").read_text().splitlines()]
    assert [(r["topic"], r["problem"], r["route"]) for r in rows] == list(gpu_worker.measurements(True))
    assert all(row["seconds"] > 0 for row in rows)
    # A rival that is merely wrong would be no baseline.
    assert all(
        row["value_error"] < 1e-3 for row in rows if "value_error" in row and "paper" not in row["route"]
    )
    assert " passed" in done.stdout
    assert '"registers"' in (tmp_path / "builds.txt").read_text()
    assert done.stdout.endswith((tmp_path / "report.md").read_text() + "\n")


class Scripted(gpu_run.Run):
    """Its workers record one task and then do as `ending` says."""

    ending = ""

    def start_worker(self, log, keys, results):
        row = json.dumps({"route": keys[0][2], "seconds": 1})
        return self.start(
            log, "-c", f"print({row!r}, file=open({str(results)!r}, 'a'), flush=True); {self.ending}"
        )


def outcomes(tmp_path, monkeypatch, ending, seconds):
    monkeypatch.setattr(
        gpu_run, "measurements", lambda _: {("topic", "problem", name): None for name in "abcde"}
    )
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
    table = {("t", "p", "bad"): lambda _: 1 / 0, ("t", "p", "good"): lambda _: {"seconds": 1}}
    monkeypatch.setattr(gpu_worker, "measurements", lambda _: table)
    monkeypatch.setattr(gpu_worker, "_is_spoilt", lambda _: False)
    gpu_worker.work(list(table), tmp_path / "rows", rehearsal=False)
    bad, good = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    assert (bad["failure"], good["seconds"]) == ("ZeroDivisionError: division by zero", 1)


def row(route, seconds, error=1e-7):
    problem = {"topic": "distance", "problem": "256x128", "route": route}
    return problem | {"seconds": seconds, "value_error": error, "gradient_error": error}


def test_targets_count_the_fastest_rival_and_no_wrong_answer():
    rivals = [
        row("paper", 30, 0.2),
        row("svdvals", 9),
        row(ITERATION + GRAPHED, 8),
        row(TORCH + GRAPHED, 1.5),
    ]
    verdicts = list(gpu_report.targets([row(OURS, 1), row(OURS + GRAPHED, 1), *rivals]))
    assert [line.split()[-1] for line in verdicts] == ["met", "missed", "missed"]
    wrong = [row(OURS, 1, 1e-3), row(OURS + GRAPHED, 1, float("nan"))]
    assert list(gpu_report.targets([*wrong, *rivals])) == []
    assert [bool(gpu_report.fault(each)) for each in (*wrong, rivals[0])] == [True, True, False]


def test_the_real_run_names_every_size_and_only_tests_that_exist():
    problems = {(c.topic, c.problem) for c in gpu_problems.contests(rehearsal=False)}
    assert {("distance", shape) for shape in ("256x128", "256x4096", "1024x2048", "4096x256")} < problems
    assert {("sqrtm", f"{2**power}x{2**power}") for power in range(6, 12)} < problems
    assert "frechet" in {topic for topic, _ in problems}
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
