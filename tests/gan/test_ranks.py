"""Two gloo ranks on loopback, started by torchrun."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.gan.builders import CHILD_ENVIRONMENT, read_log, saved
from tests.gan.ranks_worker import CASES, DCGAN_CASES, outcome

pytestmark = pytest.mark.slow


def torchrun(line, folder="."):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    return subprocess.Popen(
        [sys.executable, *f"{launcher} --local-addr 127.0.0.1 -m {line}".split()],
        cwd=folder,
        env=CHILD_ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        return process.communicate(timeout=400)[0]
    finally:
        process.terminate()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    process = torchrun("tests.gan.ranks_worker", folder)
    output = finish(process)
    assert process.returncode == 0, output
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_equal_one_process_on_grid(two_ranks, case):
    alone, together = outcome(*CASES[case]), two_ranks[0][case]
    torch.testing.assert_close(together["losses"], alone["losses"], rtol=1e-4, atol=1e-5)
    for name, gradient in alone["gradients"].items():
        assert (together["gradients"][name] - gradient).norm() < 2e-3 * gradient.norm()
    assert (together["weights"] - alone["weights"]).abs().mean() < 1e-6
    assert together["weights"].equal(two_ranks[1][case]["weights"])


@pytest.mark.parametrize("case", DCGAN_CASES)
def test_ranks_stay_in_step_on_a_dcgan_with_batch_norm_of_their_own(two_ranks, case):
    first, second = (results[case] for results in two_ranks)
    assert first["weights"].equal(second["weights"])
    assert not any(a.equal(b) for a, b in zip(first["statistics"], second["statistics"], strict=True))


def test_the_command_trains_saves_on_sigterm_and_resumes_in_one_process(run):
    options = "--batch-size 16 --log-every 2"
    process = torchrun(f"gan.train --device cpu {options} --out r")
    deadline, log = time.monotonic() + 300, Path("r/log.jsonl")
    while (
        not (log.exists() and log.stat().st_size) and process.poll() is None and time.monotonic() < deadline
    ):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    output = finish(process)
    step = saved("r")["step"]
    assert f"Stopped and saved at step {step:,}" in output
    run(f"train --resume --out r --steps {step + 2}")
    assert saved("r")["step"] == step + 2
    run(f"train {options} --steps 2 --out alone")
    assert read_log("r")[0] == pytest.approx(read_log("alone")[0], rel=1e-4)
