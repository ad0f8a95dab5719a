"""Lets `backend="cupy"` take CPU tensors, by building its CUDA sources against emulation.h."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from bures_ops.backends import cuda_launch
from bures_ops.selection.table import load

ENTRY = """
extern "C" int run(unsigned blocks, unsigned threads, int falling, void* const* arguments, unsigned count) {{
  return emulation::launch({name}, blocks, threads, falling, arguments, count);
}}
"""
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-gnu-unique"]
# These stop the process at an index outside a shared or register array.
FLAGS += ["-fsanitize=bounds", "-fsanitize-undefined-trap-on-error"]
FAULTS = {1: "a barrier or shuffle that not all threads reach", 2: "the wrong number of arguments"}

# The order in which warps and lanes run.
falling = False
_one_at_a_time = threading.Lock()


@functools.cache
def install():
    backend = load("cupy")
    on_a_card = backend.decline

    def decline(device):
        if device.type != "cpu":
            return on_a_card(device)
        return load("triton").decline(device) if shutil.which("g++") else "the emulation needs g++"

    backend.decline = decline
    cuda_launch.start = start


def start(kernel, device, blocks, arguments):
    run(build(kernel.source(), kernel.name), blocks, kernel.threads, arguments)


def run(function, blocks, threads, arguments):
    values = [(ctypes.c_double if isinstance(value, float) else ctypes.c_int64)(value) for value in arguments]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    with _one_at_a_time:
        outcome = function(blocks, threads, falling, addresses, len(values))
    if outcome:
        raise RuntimeError(f"the emulated kernel has {FAULTS[outcome]}")


@functools.cache
def build(source, name):
    text = Path(__file__).with_name("emulation.h").read_text() + source + ENTRY.format(name=name)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        subprocess.run(["g++", *FLAGS, "-x", "c++", "-", "-o", library], input=text, text=True, check=True)
        return ctypes.CDLL(str(library)).run
