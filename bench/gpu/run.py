"""The stages of `bench.gpu`, each in processes of its own and within its share of the time."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from ..tables import Row
from .problems import COMPILED
from .report import OUT_OF_TIME
from .worker import Key, measurements, record

ROOT = Path(__file__).resolve().parents[2]
CONTRACT = "values gradients hard_cases roots covariance_distance units small_distances rounded_input frechet"
CONTRACT += " size errors transforms complex derivatives pairs singular singular_examples geometry"
KERNELS = "on_a_card edges launches tiny stacks tapes real_features"
CONTRACT_TESTS = [f"tests/operators/test_{name}.py" for name in CONTRACT.split()]
TESTS = CONTRACT_TESTS + [f"tests/gpu/test_{name}.py" for name in KERNELS.split()]
# The rest of them take too long in the interpreter, and CI runs them anyway.
REHEARSED = "test_a_new_batch_size or test_a_graph_replays or (test_cuda and polar and not reverse)"
REHEARSED_FALLBACK = "test_values and torch-blind"
# The shares of the whole time by which the stages before the timings must end.
BUILDS_END, BACKENDS_END, TESTS_END = 0.2, 0.35, 0.65
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
SECONDS_TO_STOP = 5


class Run:
    def __init__(self, out: Path, seconds: float, rehearsal: bool) -> None:
        self.out, self.rehearsal = out, rehearsal
        self.began, self.seconds = time.monotonic(), seconds - 2 * SECONDS_TO_STOP
        self.results = out / "timings.jsonl"
        self.processes: list[subprocess.Popen[bytes]] = []
        self.environment = os.environ | {
            "BURES_TEST_BACKENDS": "triton,cupy",
            "BURES_REQUIRE_BACKENDS": "triton",
        }
        self.environment |= {"TRITON_INTERPRET": str(int(rehearsal)), "PYTHONUNBUFFERED": "1"}
        if importlib.util.find_spec("cupy"):
            self.environment["BURES_REQUIRE_BACKENDS"] += ",cupy"
        if rehearsal:
            self.environment["CUDA_VISIBLE_DEVICES"] = ""

    def left(self, share: float = 1) -> float:
        return self.began + share * self.seconds - time.monotonic()

    def start(self, log: str, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
        with (self.out / log).open("ab") as file:
            command, environment = [sys.executable, *arguments], self.environment | variables
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
            )
        self.processes.append(process)
        return process

    def finish(self, process: subprocess.Popen[bytes], share: float = 1) -> int | None:
        """The exit status, or None if time ran out."""
        try:
            return process.wait(max(self.left(share), 0))
        except subprocess.TimeoutExpired:
            stop([process])
            return None

    def start_worker(
        self, log: str, keys: list[Key], results: Path, **variables: str
    ) -> subprocess.Popen[bytes]:
        request = json.dumps({"keys": keys, "results": str(results), "rehearsal": self.rehearsal})
        module = "tests.gpu.rehearsal" if self.rehearsal else "bench.gpu.worker"
        return self.start(log, "-m", module, request, **variables)

    def build(self) -> None:
        """Fills Triton's cache on all cores. Whatever this misses is compiled when it is first needed."""
        major, minor = (9, 0) if self.rehearsal else torch.cuda.get_device_capability()
        shares = 1000 if self.rehearsal else min(CORES, 12)
        command = ["builds.txt", "-m", "tests.gpu.ahead_of_time", f"{major}{minor}"]
        builders = [
            self.start(*command, str(share), str(shares), TRITON_INTERPRET="0", OMP_NUM_THREADS="1")
            for share in range(1 if self.rehearsal else shares)
        ]
        for process in builders:
            self.finish(process, BUILDS_END)

    def backends(self) -> tuple[bool, str]:
        status = self.finish(self.start("backends.txt", "-m", "bures_ops"), BACKENDS_END)
        return status == 0, (self.out / "backends.txt").read_text().strip()

    def tests(self) -> tuple[bool, str]:
        """Meanwhile other processes fill torch.compile's cache, so that the timings need not wait for it."""
        workers = 1 if self.rehearsal else max(1, min(6, CORES // 3))
        options = ["-q", "-rfE", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        if importlib.util.find_spec("xdist"):
            options += ["-n", str(workers)]
        command = ["-m", "pytest", *options]
        kernels = ["-k", REHEARSED, *TESTS] if self.rehearsal else TESTS
        # Every failure falls back to `torch`, so that backend is tested on the card too, and only there.
        fallback = ["-k", REHEARSED_FALLBACK if self.rehearsal else "torch-cuda", *CONTRACT_TESTS]
        only_torch = {"BURES_TEST_BACKENDS": "torch", "BURES_REQUIRE_BACKENDS": "torch"}
        suites = {
            "tests.txt": self.start("tests.txt", *command, *kernels, OMP_NUM_THREADS="1"),
            "tests-torch.txt": self.start(
                "tests-torch.txt", *command, *fallback, OMP_NUM_THREADS="1", **only_torch
            ),
        }
        slow = [key for key in measurements(self.rehearsal) if key[1].startswith(COMPILED)]
        modest = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with tempfile.TemporaryDirectory() as folder:
            unused = Path(folder, "unused.jsonl")
            warming = [
                self.start_worker("warm-up.txt", slow[i::workers], unused, **modest) for i in range(workers)
            ]
            statuses = {log: self.finish(process, TESTS_END) for log, process in suites.items()}
            for process in warming:
                self.finish(process, TESTS_END)
        said = [f"- {log}: {self._last_line(log, status)}" for log, status in statuses.items()]
        return all(status == 0 for status in statuses.values()), "\n".join(said)

    def _last_line(self, log: str, status: int | None) -> str:
        lines = (self.out / log).read_text(errors="replace").strip().splitlines() or ["no output"]
        return lines[-1].strip("= ") + (" (stopped: out of time)" if status is None else "")

    def timings(self) -> list[Row]:
        keys = list(measurements(self.rehearsal))
        self.results.touch()
        while remaining := keys[len(self.rows()) :]:
            status = self.finish(self.start_worker("timings.txt", remaining, self.results))
            remaining = keys[len(self.rows()) :]
            if status is None:
                for key in remaining:
                    record(self.results, key, {"failure": OUT_OF_TIME})
            elif status != 0 and remaining:
                record(self.results, remaining[0], {"failure": f"its process ended with status {status}"})
        return self.rows()

    def rows(self) -> list[Row]:
        return [json.loads(line) for line in self.results.read_text().splitlines()]


def stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """An interrupt first, so that pytest still says what it has seen."""
    for sign in (signal.SIGINT, signal.SIGKILL):
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, sign)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(SECONDS_TO_STOP if sign == signal.SIGKILL else SECONDS_TO_STOP / 2)
