"""The package as users get it: built from an sdist, and imported away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PROGRAM = """
import sys
sys.modules["scipy"] = None
import numpy, torch, bures_ops
x, y = (torch.tensor(numpy.random.default_rng(seed).standard_normal((32, 128))) for seed in (0, 1))
torch.ops.bures.distance(x, y.requires_grad_()).backward()
print(bures_ops.__file__)
print(f"{y.grad.norm():.6f}", f"{bures_ops.covariance_distance(x.mT.cov(), y.mT.cov()):.4f}")
"""


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def run(*arguments, cwd, **environment):
    environment = {
        key: value for key, value in (os.environ | environment).items() if key != "TRITON_INTERPRET"
    }
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def copy_source(folder):
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "runs", "__pycache__")
    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a clone")
def test_the_tracked_tree_holds_no_symbolic_link():
    """Git for Windows checks one out as a text file."""
    entries = subprocess.check_output(["git", "ls-files", "--stage"], cwd=ROOT, text=True).splitlines()
    assert entries
    assert [entry for entry in entries if entry.startswith("120000")] == []


def test_msvc_builds_nothing_and_names_the_compilers_that_can(tmp_path):
    source = copy_source(tmp_path)
    result = run("setup.py", "build_ext", "--inplace", "--compiler=msvc", cwd=source)
    assert "need GCC or Clang" in result.stdout + result.stderr
    assert list(source.rglob("_cpu_*")) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds have threads")
@pytest.mark.parametrize("clang", [False, True], ids=["GCC", "Clang"])
def test_only_gcc_builds_with_openmp(tmp_path, clang):
    """The compiler answers the probe as GCC or as Clang would, and only notes the other commands."""
    command, log = tmp_path / "c++", tmp_path / "log"
    probe = f'exec g++ {"-D__clang__" * clang} "$@"'
    command.write_text(f'#!/bin/sh\ncase "$*" in *probe.cpp*) {probe};; esac\necho "$@" >> {log}\n')
    command.chmod(0o755)
    run("setup.py", "build_ext", cwd=copy_source(tmp_path), CC=str(command), CXX=str(command))
    builds = [line.split() for line in log.read_text().splitlines() if "csrc/cpu/module" in line]
    assert {"-fopenmp" in flags for flags in builds} == {not clang}


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [True, False], ids=["with a compiler", "without"])
def test_a_wheel_computes_without_scipy(tmp_path, compiler):
    copy_source(tmp_path)
    command = tmp_path / "c++"
    if compiler:  # the last -O wins, and the optimiser is most of a build's time
        command.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
        command.chmod(0o755)
    run("-m", "build", "--no-isolation", cwd=tmp_path / "source", CC=str(command), CXX=str(command))
    site = tmp_path / "site"
    with zipfile.ZipFile(next((tmp_path / "source/dist").glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert sorted(path.name for path in site.iterdir() if "dist-info" not in path.name) == [
        "bures_ops",
        "gan",
    ]
    for folder in ("bures_ops/kernels", "bures_ops/cuda"):
        assert files_under(site / folder) == files_under(tmp_path / "source" / folder)

    # -S and an explicit path keep an editable install of the checkout from filling any gap in the wheel.
    path = os.pathsep.join(
        [str(site), *(entry for entry in sys.path if not (Path(entry) / "bures_ops").exists())]
    )
    result = run("-S", "-c", PROGRAM, cwd=tmp_path, PYTHONPATH=path)
    assert result.stdout.split() == [str(site / "bures_ops/__init__.py"), "0.926675", "151.3336"]
    assert ("C++ kernels are missing" in result.stderr) != compiler
    report = run("-S", "-m", "bures_ops", cwd=tmp_path, PYTHONPATH=path).stdout
    assert f"auto takes {'cpp' if compiler else 'torch'}" in report
    assert ("C++ kernels are missing" in report) != compiler
