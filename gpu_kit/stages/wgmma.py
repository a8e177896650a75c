"""Builds and runs wgmma.cu, on a Hopper GPU."""

import json
import subprocess
from pathlib import Path

from gpu_kit.contents import Contents
from gpu_kit.results import Unavailable, attempt, record, require
from gpu_kit.tools import find_tool

WRONG = "probe is wrong"


def run(contents: Contents) -> None:
    program = Path("wgmma").resolve()
    build(program)
    for element in ("bfloat16", "float16"):
        result = json.loads(subprocess.run([program, element], stdout=subprocess.PIPE, check=True).stdout)
        if "unavailable" in result:
            raise Unavailable(result["unavailable"])
        record("wgmma", type=element, **result)
        with attempt(element):
            require(result["verdict"] != WRONG, f"the {WRONG}: {result.get('cause')}")


def build(program: Path) -> None:
    options = "-std=c++17", "-O2", "-gencode=arch=compute_90a,code=sm_90a"
    subprocess.run([find_tool("nvcc"), *options, Path(__file__).with_suffix(".cu"), "-o", program], check=True)
