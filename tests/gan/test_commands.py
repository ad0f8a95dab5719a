"""The commands, as a user meets them."""

import re
import runpy
import signal
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.text import Text
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gan.config import configure
from gan.paper.published import TABLES
from gan.paper.report import render
from gan.training.trainer import Trainer
from tests.gan.builders import as_version, read_json, read_log, saved


def test_the_defaults_are_the_papers():
    config = configure()
    assert (config.data, config.method, config.steps, config.batch_size) == ("grid", "bures", 25_000, 256)
    assert (config.learning_rate, config.beta1, config.beta2, config.score_samples) == (
        1e-3,
        0.5,
        0.999,
        3_000,
    )


@pytest.mark.usefixtures("full_size")
def test_a_run_folder_holds_what_the_manual_says(run):
    output = run("train --steps 20 --log-every 10 --seed 3 --out r")
    scores, log = read_json("r/scores.json"), read_log("r")
    assert f"modes {scores['modes']}, {scores['high_quality']:.1%} within 3 sigma" in output
    assert "ETA" in output
    assert (scores["samples"], read_json("r/config.json")["seed"]) == (3000, 3)
    assert [list(row) for row in log] == [["step", "generator", "bures", "discriminator"]] * 2
    for name in ("samples.png", "progress.png"):
        with Image.open(Path("r", name)) as picture:
            assert np.asarray(picture).std() > 0
    events = EventAccumulator("r/tensorboard").Reload().Scalars("loss/bures")
    assert [(e.step, pytest.approx(e.value)) for e in events] == [(row["step"], row["bures"]) for row in log]
    run("evaluate r")
    assert read_json("r/scores.json") == scores


def test_a_log_row_is_the_mean_of_its_steps(run):
    run("train --batch-size 8 --steps 3 --log-every 1 --out each")
    run("train --batch-size 8 --steps 3 --out mean")
    assert read_log("mean")[0]["bures"] == pytest.approx(np.mean([row["bures"] for row in read_log("each")]))


def test_the_eta_and_the_losses_both_fit_a_narrow_terminal(run, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    output = Text.from_ansi(
        run("train --method mdgan-v2 --batch-size 8 --steps 2 --log-every 1").replace("\r", "")
    )
    assert re.search(r"2/2 \S+ ETA \d:\d\d:\d\d *\nmanifold_discriminator \d", output.plain)


def test_seeds_differ(run):
    for seed in (0, 1):
        run(f"train --batch-size 8 --steps 1 --seed {seed} --out r{seed}")
    assert read_log("r0") != read_log("r1")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --method nice", "--method must be one of gan, bures"),
        ("train --data [red]cifar", "'[red]cifar' is neither"),
        ("train --network resnet", "--network for grid must be one of mlp"),
        ("train --steps 0", "--steps must be from 1"),
        ("train --batch-size 1", "--batch-size must be from 2"),
        ("train --weight nan", "--weight must be finite"),
        ("train --method gan --weight 1", "--weight does not apply to gan, only to bures, frobenius"),
        ("train --critic-steps 2", "does not apply to bures, only to wgan-gp"),
        ("train --method wgan-gp --critic-steps 0", "--critic-steps must be from 1"),
        ("train --image-size 32", "does not apply to grid"),
        ("train --data cifar10 --image-size 5000", "--image-size must be from 8 to 256"),
        ("train --data cifar10 --network resnet --image-size 40", "multiple of 16"),
        ("train --ema 1", "--ema must be from 0"),
        ("train --pixel-range 0 1", "--pixel-range does not apply to grid"),
        ("train --pixel-range 1 1", "the lower first"),
        ("train --header", "--header does not apply to grid"),
        ("train --fourth-channel red", "must be alpha or drop"),
        ("train --latent-size 0", "--latent-size must be from 1"),
        ("train --array x", "--array does not apply to grid"),
        ("train --extractor resnet18", "--extractor does not apply to grid"),
        ("train --data cifar10 --extractor resnet81", "--extractor 'resnet81' is not"),
        ("train --init nowhere", "There is no run in"),
        ("train --network nowhere:Net", "No module named 'nowhere'"),
        ("train --network nets/mine.py:Net", "with no / or .py"),
        ("train --samples 1", "--samples must be from 2"),
        ("train --device gpu", "--device must be"),
        ("train --device cuda:99", "no GPU number 99"),
        ("tables 1 --methods gan,nice", "not 'nice'"),
        ("tables 1 --seeds 4-0", "--seeds takes"),
        ("tables 1 --seeds 0-999999999", "--seeds takes"),
        ("tables 1 --data stl10", "takes grid, ring"),
        ("tables 2 --batch-size 5", "no column"),
    ],
)
def test_bad_options_name_the_cause_and_write_nothing(run, line, cause):
    assert cause in run(line, status=1)
    assert not list(Path().iterdir())


def test_sampling_needs_only_the_run_folder(run, own):
    run(f"train {own} --steps 1 --no-score --out r")
    Path("own.npz").unlink()
    run("sample r --count 70 --out many.npz")
    run("sample r --count 3 --out files")
    run("sample r --count 3 --seed 1 --out other.npz")
    images = np.load("many.npz")["images"]
    assert (images.shape, images.dtype) == ((70, 8, 8, 3), np.uint8)
    np.testing.assert_array_equal([Image.open(path) for path in sorted(Path("files").iterdir())], images[:3])
    assert not np.array_equal(np.load("other.npz")["images"], images[:3])
    assert "would be overwritten" in run("sample r --out many.npz", status=1)
    run("sample r")
    assert "sample-seed0-2.png" in run("sample r")
    np.testing.assert_array_equal(np.asarray(Image.open("r/sample-seed0.png"))[1:9, 11:19], images[1])


def test_snapshots_come_from_fixed_latents(run):
    run("train --batch-size 8 --steps 2 --save-every 1 --learning-rate 0 --out r")
    first, *later = (np.load(path) for path in Path("r/snapshots").iterdir())
    np.testing.assert_array_equal(later, [first] * 2)


def cells(output, method):
    row = next(line for line in output.splitlines() if line.startswith(f"| {method} "))
    return [cell.strip() for cell in row.strip("| ").split("|")]


def test_a_table_runs_resumes_and_prints_beside_the_paper(run, monkeypatch):
    line = "tables 1 --data grid --methods gan --seeds 0-1 --steps 4"
    assert cells(run(f"{line} --report"), "gan") == ["gan", "0", "not run", "22.9 (4)", "not run", "76 (13)"]
    assert not Path("runs").exists()

    advance, taken = Trainer.advance, []

    def counted(trainer):
        taken.append((trainer.config.seed, trainer.step))
        if taken[-1] == (1, 1):
            signal.raise_signal(signal.SIGINT)
        return advance(trainer)

    monkeypatch.setattr(Trainer, "advance", counted)
    run(line, status=130)
    output = run(line)
    assert cells(run(line), "gan") == cells(output, "gan")
    assert taken == [(seed, step) for seed in (0, 1) for step in range(4)]
    modes = [read_json(path)["modes"] for path in Path("runs/tables/grid-mlp-4steps").glob("*/scores.json")]
    assert cells(output, "gan")[1:3] == ["2", f"{statistics.mean(modes):.1f} ({statistics.stdev(modes):.1f})"]
    assert "4 steps (the paper: 25,000)" in output


def test_a_table_counts_diverged_runs(run, monkeypatch):
    monkeypatch.setattr(Trainer, "is_finite", lambda trainer: trainer.config.seed == 1)
    output = run("tables 8 --data ring --methods frobenius --seeds 0,1 --steps 1")
    assert cells(output, "frobenius")[1] == "1 (+1 diverged)"


@pytest.mark.parametrize(
    ("version", "method", "status", "text"),
    [(1, "bures", 1, "another weight"), (2, "wgan-gp", 1, "another weight"), (2, "bures", 0, "Table 1")],
)
def test_a_table_keeps_an_old_run_only_if_it_is_the_papers_row(run, version, method, status, text):
    line = f"tables 1 --data grid --methods {method} --seeds 0 --steps 1"
    run(line)
    as_version(version, f"runs/tables/grid-mlp-1steps/{method}-seed0", weight=None, critic_steps=None)
    assert text in run(line, status=status)


def test_resume_refuses_an_option_that_the_method_lacks(run):
    run("train --steps 1 --batch-size 8 --out r")
    assert "--critic-steps does not apply" in run("train --resume --critic-steps 3 --out r", status=1)


def test_a_table_refuses_a_run_with_other_settings(run):
    run("train --steps 1 --weight 5 --out runs/tables/grid-mlp-1steps/bures-seed0")
    assert "another weight" in run("tables 1 --methods bures --steps 1", status=1)


def test_table_6_times_steps_once(run):
    line = "tables 6 --data ring --methods gan --seeds 0 --steps 2"
    first = cells(run(line), "gan")
    (row,) = read_log("runs/tables", "timings.jsonl")
    assert first == cells(run(line), "gan") == ["gan", "1", f"{row['ms']:.2f}", "1.28 (0.016)"]


@pytest.mark.parametrize("number", TABLES)
def test_every_table_has_a_figure_for_each_cell_and_a_preset_for_each_case(run, number):
    table = TABLES[number]
    assert {len(row.split()) for row in table.rows.values()} == {len(table.cases) * len(table.scores)}
    assert run(f"tables {number} --report --seeds 0").count("not run") == sum(
        len(row.split()) for row in table.rows.values()
    )


def test_another_extractors_columns_are_not_called_fid_or_is():
    table, runs = TABLES[7], {"gan": [{"classifier_score": 2.0}, {"classifier_score": 3.0}]}
    columns = render(table, table.cases[0], runs, standard=False).columns
    assert [(c.header, *c.cells) for c in columns[2:]] == [
        ("classifier score", "3.00"),
        ("paper's IS", "5.92"),
    ]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", ["train", "sample", "evaluate", "score", "tables"])
def test_each_command_runs_as_a_module(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"gan.{name}", run_name="__main__")
    assert "--device" in capsys.readouterr().out


@pytest.mark.slow
def test_the_default_run_finds_every_mode_of_the_grid(run):
    run("train")
    scores = read_json("runs/grid-mlp-bures-seed0/scores.json")
    assert (scores["step"], scores["modes"]) == (25_000, 25)
    # The paper's mean is 82%. This is one run, and each kind of CPU rounds its way to another.
    assert scores["high_quality"] > 0.75


@pytest.mark.parametrize(("option", "critic_steps"), [("", 10), ("--critic-steps 3", 3)])
def test_critic_steps_are_taken_and_kept_on_resume(run, option, critic_steps):
    run(f"train --method wgan-gp {option} --steps 1 --batch-size 8 --out r")
    run("train --resume --steps 2 --out r")
    run(f"train --resume --critic-steps {critic_steps} --steps 3 --out r")
    assert f"--critic-steps {critic_steps}, which" in run("train --resume --critic-steps 4 --out r", status=1)
    taken = {name: int(state[0]["step"]) for name, state in saved("r")["optimizers"].items()}
    assert taken == {"generator": 3, "discriminator": 3 * critic_steps}
