"""Finds CUDA's programs, which are often not on the PATH."""

import os
import shutil

from gpu_kit.results import Unavailable


def find_tool(name: str) -> str:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    if path := shutil.which(name) or shutil.which(name, path=f"{toolkit}/bin"):
        return path
    raise Unavailable(f"{name} is not installed")
