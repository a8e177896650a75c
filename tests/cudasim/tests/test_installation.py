import os
import subprocess
import sys

import pytest

from engine_worker.compiler.cubins import compile_to_cubin
from tests import cudasim
from tests.support import engines

pytestmark = pytest.mark.cudasim


def test_a_child_needs_only_the_environment(tmp_path):
    code = """
from cuda.bindings import runtime
print(runtime.cudaGetDeviceCount()[1], runtime.cudaGetDeviceProperties(0)[1].minor)
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "0,1,2"} | cudasim.environment(capability=89)
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=tmp_path).split() == [b"3", b"9"]


def test_uninstalling_brings_back_the_real_nvrtc():
    source = 'extern "C" __global__ void empty() {}'
    cudasim.install()
    assert compile_to_cubin(source, "sm_90").startswith(b"cudasim")
    cudasim.uninstall()
    assert compile_to_cubin(source, "sm_90").startswith(b"\x7fELF")


def test_simulated_libraries_stay_out_of_the_engines_cache(tiny_model, tmp_path):
    settings = {"quantization": "q0bf16", "mode": "local", "cache_dir": tmp_path}
    with engines.group(tiny_model, open_device=cudasim.open_device, **settings) as make_engine:
        assert len(engines.generate_one(make_engine(), [1], max_tokens=2).tokens) == 2
    assert list(tmp_path.rglob("checksum")) and not list(tmp_path.rglob("*.so"))
