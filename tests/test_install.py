"""The package as users get it: built from an sdist, and imported away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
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


@pytest.mark.parametrize("compiler", [True, False], ids=["with a compiler", "without"])
def test_a_wheel_computes_without_scipy(tmp_path, compiler):
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "runs", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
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
