"""Runs kernels that were compiled for Arm, under QEMU."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi.libinfo

LINKER = "aarch64-linux-gnu-gcc"
MOST_BYTES = 2**20  # of a tensor that travel. Larger ones are scratch, or caches of which only the start is used.
needs_qemu = pytest.mark.skipif(not all(map(shutil.which, ["qemu-aarch64", LINKER])), reason="needs QEMU and GCC")


def content(array):
    return array.reshape(-1).view(np.uint8)[:MOST_BYTES].tobytes()


def call(name, arrays):
    """A call as `run_kernels.c` reads it."""
    parts = [f"__tvm_ffi_{name}".encode().ljust(64, b"\0"), np.int64(len(arrays)).tobytes()]
    for array in arrays:
        code, sent = "iuf".index(array.dtype.kind), content(array)  # DLPack's codes
        parts += np.array([code, 8 * array.itemsize, array.ndim, len(sent), *array.shape], np.int64).tobytes(), sent
    return b"".join(parts)


def run(library, calls):
    """The content of every tensor of every call, after that call."""
    program, includes = library.with_name("program"), [f"-I{path}" for path in tvm_ffi.libinfo.include_paths()]
    subprocess.run([LINKER, *includes, Path(__file__).with_name("run_kernels.c"), "-o", program], check=True)
    qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    return subprocess.check_output([*qemu, program, library], input=b"".join(calls))
