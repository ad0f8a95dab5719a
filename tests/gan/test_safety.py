"""A run survives stops, crashes, divergence and a second start."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from gan.methods import METHODS
from gan.run.folder import RunFolder
from tests.gan.builders import Trap, as_version, assert_same_run, read_json, read_log, saved, stored_run

QUICK = "train --batch-size 8 --log-every 4"


def test_200_steps_equal_100_and_a_resume(run):
    run("train --steps 200 --batch-size 32 --out whole")
    run("train --steps 100 --batch-size 32 --out halves")
    run("train --steps 200 --out halves --resume")
    assert_same_run("whole", "halves")
    assert read_json("whole/scores.json") == read_json("halves/scores.json")
    assert read_json("halves/config.json")["steps"] == 200


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes_exactly_in_the_middle_of_a_log_row(run, method):
    run(f"{QUICK} --method {method} --steps 9 --out whole")
    run(f"{QUICK} --method {method} --steps 6 --out parts")
    run("train --steps 9 --out parts --resume")
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("stop", "network"), [(signal.SIGINT, "dcgan"), (signal.SIGHUP, "dcgan"), (signal.SIGTERM, "resnet")]
)
def test_a_signal_saves_and_the_run_resumes_exactly(run, own, after_step, stop, network):
    if signal.getsignal(stop) == signal.SIG_IGN and stop == signal.SIGHUP:
        pytest.skip("under nohup")
    line, handler = f"train {own} --network {network} --steps 3 --no-score", signal.getsignal(stop)
    run(f"{line} --out whole")
    after_step(2, lambda _: os.kill(os.getpid(), stop))
    assert "--resume --out 'my run'" in run(f"{line} --out", "my run", status=128 + stop)
    assert saved("my run")["step"] == 2
    assert {"samples.png", "progress.png"} <= {path.name for path in Path("my run").iterdir()}
    assert signal.getsignal(stop) == handler
    run(f"{line} --resume --out", "my run")
    assert_same_run("whole", "my run")


def test_a_kill_during_a_save_leaves_the_last_checkpoint(run, after_step, monkeypatch):
    run(f"{QUICK} --steps 20 --out whole")

    def copy_mid_save(descriptor):
        """The copy is the folder as a kill would leave it: half a checkpoint, and a row cut short."""
        if not Path("killed").exists():
            shutil.copytree("live", "killed")
            (partial,) = Path("killed").glob(".checkpoint*")
            os.truncate(partial, 1000)
            with open("killed/log.jsonl", "a") as log:
                log.write('{"step": 1')

    after_step(10, lambda _: monkeypatch.setattr(os, "fsync", copy_mid_save))
    run(f"{QUICK} --steps 20 --save-every 5 --out live")
    assert saved("killed")["step"] == 5
    run("train --resume --out killed")
    assert_same_run("whole", "killed")
    assert not list(Path("killed").glob("*.partial"))


def test_a_full_disk_is_reported_and_keeps_the_last_checkpoint(run, after_step, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    after_step(10, lambda _: monkeypatch.setattr(os, "fsync", full))
    assert "r/checkpoint.pt: No space left" in run(f"{QUICK} --steps 20 --save-every 5 --out r", status=1)
    assert saved("r")["step"] == 5


@pytest.mark.parametrize("method", ["gan", "bures", "gdpp"])
@pytest.mark.parametrize("step", [6, 10])
def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(run, after_step, method, step):
    after_step(step, lambda trainer: trainer.parameters["generator"][0].data.fill_(torch.nan))
    output = run(f"{QUICK} --method {method} --steps 50 --save-every 5 --out r", status=1)
    assert f"not finite by step {max(step, 8)}," in output
    state = saved("r")
    assert state["step"] == 5
    assert all(t.isfinite().all() for t in state["networks"]["generator"].values())
    assert np.isfinite([list(row.values()) for row in read_log("r")]).all()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--steps 4", "already holds a run"),
        ("--resume --method gan", "--method bures, which --resume cannot change to gan"),
        ("--resume --data ring", "--data grid"),
        ("--resume --weight 2", "--weight 1.0"),
        ("--resume --steps 1", "past --steps 1"),
    ],
)
def test_an_existing_run_is_left_untouched(run, options, cause):
    run(f"{QUICK} --steps 2 --out r")
    before = contents("r")
    assert cause in run(f"train --out r {options}", status=1)
    assert contents("r") == before


def test_other_files_are_not_overwritten_either(run):
    Path("config.json").write_text("mine")
    assert "config.json exists" in run(f"{QUICK} --steps 1 --out .", status=1)
    assert Path("config.json").read_text() == "mine"


def test_the_default_folder_is_always_new_and_resume_takes_the_last(run):
    run(f"{QUICK} --steps 1")
    run(f"{QUICK} --steps 1")
    run("train --steps 3 --resume")
    steps = {folder.name: saved(folder)["step"] for folder in Path("runs").iterdir()}
    assert steps == {"grid-mlp-bures-seed0": 1, "grid-mlp-bures-seed0-2": 3}


def test_two_trainers_cannot_share_a_folder(run):
    run(f"{QUICK} --steps 1 --out r")
    with RunFolder(Path("r")).locked():
        assert "Another process" in run("train --resume --steps 2 --out r", status=1)


def test_a_run_follows_its_data_to_a_new_place(run, own):
    run(f"train {own} --steps 1 --no-score --out r")
    Path("own.npz").rename("moved.npz")
    assert "own.npz' is neither" in run("train --resume --steps 2 --no-score --out r", status=1)
    run("train --resume --steps 2 --no-score --out r --data moved.npz")
    assert saved("r")["step"] == 2


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: torch.save({"format_version": 1, "config": Trap()}, path), "more than tensors"),
        (lambda path: torch.save({"format_version": 5}, path), "format version 5"),
        (lambda path: torch.save([1], path), "not a checkpoint"),
        (lambda path: path.write_bytes(b"PK\x03\x04 cut"), "damaged"),
        (lambda path: None, "There is no run in"),
    ],
)
@pytest.mark.parametrize("line", ["sample .", "evaluate .", "train --resume --out ."])
def test_a_bad_checkpoint_is_refused_without_running_it(run, write, cause, line):
    write(Path("checkpoint.pt"))
    assert cause in run(line, status=1)
    assert not Path("code-ran").exists()


def test_stored_loss_sums_are_matched_by_name(run):
    run(f"{QUICK} --method mdgan-v2 --steps 4 --out whole")
    run(f"{QUICK} --method mdgan-v2 --steps 2 --out r")
    state = saved("r")
    window = state["window"]
    assert window["count"] == 2
    window["names"], window["sums"] = window["names"][::-1], window["sums"].flip(0)
    torch.save(state, "r/checkpoint.pt")
    run("train --resume --steps 4 --out r")
    assert read_log("r") == read_log("whole")


def test_a_version_1_checkpoint_opens_whole(run):
    old = stored_run(1)
    run("train --resume --steps 3 --out r")
    for part in ("step", "networks", "optimizers"):
        torch.testing.assert_close(saved("r")[part], old[part], rtol=0, atol=0)
    assert "from step 3" in run("sample r")
    run("train --resume --steps 5 --out r")
    assert int(saved("r")["optimizers"]["generator"][0]["step"]) == 5
    assert read_json("r/scores.json")["step"] == 5


@pytest.mark.parametrize(
    ("method", "stored", "weight"),
    [
        ("bures", None, 2.0),
        ("frobenius", 0.0, 0.0),
        ("gdpp", 3.0, 6.0),
        ("wgan-gp", 3.0, 3.0),
        ("gan", None, None),
    ],
)
def test_a_version_1_run_goes_on_with_the_loss_it_had(run, method, stored, weight):
    settings = f"{QUICK} --method {method} --no-score" + ("" if weight is None else f" --weight {weight}")
    run(f"{settings} --steps 12 --out whole")
    run(f"{settings} --steps 4 --out old")
    as_version(1, "old", weight=stored, critic_steps=10 if method == "wgan-gp" else None)
    for steps in (8, 12):  # the second resume must not convert the weight again
        run(f"train --resume --no-score --steps {steps} --out old")
    assert_same_run("whole", "old")
    assert read_json("old/config.json").get("weight") == weight
