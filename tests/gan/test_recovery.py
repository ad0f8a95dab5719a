"""A run comes back from damage, divergence, a failed start, a full disk and a closed terminal."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from PIL import Image

from gan.kinds.points import MixturePoints
from gan.system.files import read_rows, write_rows
from gan.training.trainer import Trainer
from tests.gan.builders import (
    as_version,
    assert_same_run,
    child_environment,
    read_json,
    read_log,
    saved,
    stored_run,
)

QUICK = "train --batch-size 8 --log-every 5"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def zero_64_kb(path):
    with open(path, "r+b") as file:
        file.seek(20_480)
        file.write(bytes(65_536))


@pytest.mark.parametrize("harm", [zero_64_kb, os.remove, lambda path: os.truncate(path, 9_999)])
def test_the_previous_checkpoint_serves_for_a_damaged_one(run, harm):
    for name in ("whole", "r"):
        run(f"{QUICK} --data ring --steps 10 --save-every 5 --out {name}")
    harm("r/checkpoint.pt")
    assert "Taking r/checkpoint-previous.pt, of step 5" in run("evaluate r")
    assert read_json("r/scores.json")["step"] == 5
    assert "--resume" in run(f"{QUICK} --out r", status=1)
    run("train --resume --out r")
    assert_same_run("whole", "r")
    assert torch.load("r/checkpoint-previous.pt")["step"] == 5
    assert [row.get("apart") for row in read_log("r", "scores.jsonl")] == ["lost weights", None, None]


def test_damage_to_both_checkpoints_is_refused(run):
    run(f"{QUICK} --steps 1 --out r")
    zero_64_kb("r/checkpoint.pt")
    zero_64_kb("r/checkpoint-previous.pt")
    assert "is damaged" in run("sample r", status=1)


def test_the_best_checkpoint_is_kept_across_a_resume(run, monkeypatch):
    modes = iter([3, 9, 4, 8, 1])
    monkeypatch.setattr(
        MixturePoints, "measures", lambda _: [lambda _: {"modes": next(modes), "high_quality": 0.5}]
    )
    run(f"{QUICK} --steps 3 --score-every 1 --out r")
    run("train --resume --steps 4 --out r")
    run(f"{QUICK} --steps 2 --no-score --out two")
    torch.testing.assert_close(torch.load("r/checkpoint-best.pt")["networks"], saved("two")["networks"])
    assert "from step 2: r/sample" in run("sample r/checkpoint-best.pt")
    assert "Step 2: modes 1" in run("evaluate r/checkpoint-best.pt")
    assert read_json("r/scores.json")["step"] == 4


@pytest.mark.usefixtures("extractor")
@pytest.mark.parametrize("change", ["--samples 9", "--extractor timm/tiny", "--data own.npz"])
def test_a_new_contest_keeps_the_winner_of_the_last(run, own, pixels, change):
    run(f"train {own} --steps 1 --samples 8 --out r")
    best = Path("r/checkpoint-best.pt").read_bytes()
    if "--data" in change:
        np.savez("own.npz", images=255 - pixels)
    assert "checkpoint-best-step1.pt" in run(f"train --resume --steps 2 {change} --out r")
    assert torch.load("r/checkpoint-best.pt")["step"] == 2
    run("train --resume --steps 3 --out r")
    assert [path.read_bytes() == best for path in Path("r").glob("checkpoint-best-*")] == [True]


def as_old_scores(folder, **values):
    """Rewrite a run as format version 2 left it: no best checkpoint, and scores that name no data."""
    as_version(2, folder)
    Path(folder, "checkpoint-best.pt").unlink()
    rows = [row | values for row in read_rows(Path(folder, "scores.jsonl"))]
    write_rows(Path(folder, "scores.jsonl"), [{k: r[k] for k in r if "data" not in k} for r in rows])


@pytest.mark.usefixtures("extractor")
@pytest.mark.parametrize("command", ["train --resume --out r", "evaluate r"])
def test_old_image_scores_are_kept_but_do_not_count(run, own, command):
    run(f"train {own} --steps 1 --samples 8 --score-every 1 --out r")
    fid = read_json("r/scores.json")["fid"]
    as_old_scores("r", fid=0.0)
    run(command)
    assert [row["fid"] for row in read_log("r", "scores.jsonl")] == [0, fid]
    assert read_json("r/scores.json")["best"]["fid"] == fid


def test_an_old_score_of_points_holds_its_place_as_the_best(run):
    run(f"{QUICK} --steps 1 --out r")
    as_old_scores("r", modes=26)
    assert "modes 26" in run("train --resume --out r")
    run("train --resume --steps 2 --out r")
    assert torch.load("r/checkpoint-best.pt")["step"] == 1


@pytest.mark.usefixtures("full_size")
def test_a_diverged_run_is_drawn_and_goes_on_at_the_lower_rate_that_it_offers(run, after_step):
    after_step(7, lambda trainer: trainer.parameters["generator"][0].data.fill_(torch.nan))
    output = run(f"{QUICK} --steps 10 --save-every 5 --out r", status=1)
    for name in ("samples.png", "progress.png"):
        assert np.asarray(Image.open(f"r/{name}")).std() > 0
    rates = []
    after_step(
        6, lambda trainer: rates.extend(adam.param_groups[0]["lr"] for adam in trainer.optimizers.values())
    )
    run("train", *shlex.split(output.partition("python -m gan.train")[2]))
    assert (saved("r")["step"], rates, read_json("r/config.json")["learning_rate"]) == (
        10,
        [2.5e-4] * 2,
        2.5e-4,
    )


@pytest.mark.parametrize("out", ["r", "photos/r"])
def test_a_start_that_runs_out_of_memory_says_so_and_frees_its_folder(run, pixels, monkeypatch, out):
    Path("photos").mkdir()
    Image.fromarray(pixels[0]).save("photos/0.png")
    line = f"train --data photos --image-size 8 --steps 1 --no-score --out {out}"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", lambda _: torch.empty(2**60, dtype=torch.uint8))
        assert "out of memory. Lower --batch-size" in run(line, status=1)
    Path(out, "notes.txt").write_text("mine")
    run(f"{line} --batch-size 4")
    assert (saved(out)["step"], saved(out)["config"]["batch_size"]) == (1, 4)
    assert Path(out, "notes.txt").exists()


@posix
@pytest.mark.parametrize(
    ("line", "limit", "file"),
    [
        (f"{QUICK} --steps 1 --out new", 9_999, "new/checkpoint.pt"),
        ("sample r --out a.npz", 9_999, "a.npz"),
        ("sample r --out a.csv", 9_999, "a.csv"),
        ("sample r --out a.png", 9_999, "a.png"),
        ("evaluate r", 99, "r/scores.jsonl"),
    ],
)
@pytest.mark.usefixtures("full_size")
def test_a_write_that_fails_names_its_file_and_leaves_nothing(run, line, limit, file):
    import resource

    run(f"{QUICK} --steps 1 --no-score --out r")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        output = run(line, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert output.splitlines()[-1] == f"Error: {file}: File too large."
    assert not [*Path().glob(file), *Path().rglob("*.partial")]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("pattern", ["log.jsonl", "tensorboard/*"])
def test_a_full_disk_under_a_log_gives_one_message(run, after_step, pattern):
    def fill(_):
        (path,) = Path("r").glob(pattern)
        path.unlink()
        path.symlink_to("/dev/full")

    after_step(2, fill)
    output = run(f"{QUICK} --steps 9 --out r", status=1)
    assert output.count("No space left") == 1
    assert f"Error: {next(Path('r').glob(pattern))}: No space left" in output


@posix
@pytest.mark.slow
def test_a_closed_terminal_saves_the_run():
    ours, theirs = os.openpty()
    program = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); from gan.train import app; app()"
    command = [sys.executable, "-c", program, *f"{QUICK} --device cpu --save-every 99999 --out r".split()[1:]]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=child_environment() | {"TERM": "xterm"}
    )
    try:
        os.close(theirs)
        log = Path("r/log.jsonl")
        while not (log.exists() and log.stat().st_size):
            os.read(ours, 4_096)
        os.close(ours)
        time.sleep(1)  # the bar now writes to a terminal that is gone
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert saved("r")["step"] >= read_log("r")[-1]["step"] > 0


@posix
def test_under_nohup_a_closed_terminal_does_not_stop_the_run(run, after_step):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        after_step(1, lambda _: signal.raise_signal(signal.SIGHUP))
        run(f"{QUICK} --steps 3 --out r")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved("r")["step"] == 3


def test_a_version_2_checkpoint_opens_whole_with_the_settings_it_had(run):
    """Of wgan-gp on Grid."""
    old = stored_run(2)
    assert "from step 3" in run("sample r")
    assert "Step 3: modes" in run("evaluate r")
    run("train --resume --out r")
    for part in ("step", "networks", "optimizers"):
        torch.testing.assert_close(saved("r")[part], old[part], rtol=0, atol=0)
    assert saved("r")["window"]["sums"].equal(old["window"]["sums"])
    run("train --resume --steps 5 --out r")
    assert read_json("r/config.json") | {"steps": 3} == read_json("r/config.json") | old["config"] | {
        "weight": 10,
        "critic_steps": 5,
    }
    assert int(saved("r")["optimizers"]["discriminator"][0]["step"]) == 25


def test_a_version_3_run_opens_whole_and_its_scores_in_raw_units_are_not_compared(run):
    """Of --ema 0.5 on these points."""
    old = stored_run(3)
    Path("r/checkpoint-best.pt").write_bytes(Path("r/checkpoint.pt").read_bytes())
    write_rows(Path("r/scores.jsonl"), [old["scores"] | {"frechet_distance": 0.0}])
    np.save("points.npy", np.arange(60).reshape(20, 3) % 7 * [1000.0, 1, 0.001])
    run("sample r --count 5 --out fakes.csv")
    assert np.loadtxt("fakes.csv", delimiter=",").shape == (5, 3)
    assert "kept as r/checkpoint-best-step3.pt" in run(
        "train --resume --data points.npy --score-every 1 --out r"
    )
    for part in ("step", "networks", "optimizers", "average", "frame"):
        torch.testing.assert_close(saved("r")[part], old[part], rtol=0, atol=0)
    assert saved("r")["config"].items() >= (old["config"] | {"data": ANY, "score_every": 1}).items()
    before, now = read_log("r", "scores.jsonl")
    assert before["frechet_distance"] == 0 < now["best"]["frechet_distance"] == now["frechet_distance"] < 10


def test_advice_on_memory_names_only_flags_that_would_help(run, own, extractor, monkeypatch):
    monkeypatch.setattr(extractor, "forward", lambda _: torch.empty(2**60, dtype=torch.uint8))
    output = run("score own.npz own.npz", status=1)
    assert "out of memory" in output
    assert "--batch-size" not in output
