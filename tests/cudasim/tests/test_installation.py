import os
import subprocess
import sys
import venv

import pytest
import tvm_ffi

from engine_worker.compiler.cubins import compile_to_cubin
from engine_worker.config import EngineConfig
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


def test_a_child_needs_neither_the_checkout_nor_its_packages(tmp_path):
    venv.create(tmp_path, symlinks=True)
    code = """
import ctypes
from tests.cudasim import is_installed
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cudaDriverGetVersion(ctypes.byref(version))
print(is_installed(), version.value)
"""
    command, environment = [tmp_path / "bin" / "python", "-c", code], os.environ | cudasim.environment()
    assert subprocess.check_output(command, env=environment, cwd=tmp_path).split() == [b"True", b"13000"]


def test_uninstalling_brings_back_the_real_nvrtc():
    source = 'extern "C" __global__ void empty() {}'
    cudasim.install()
    assert compile_to_cubin(source, "sm_90").startswith(b"cudasim")
    cudasim.uninstall()
    assert compile_to_cubin(source, "sm_90").startswith(b"\x7fELF")


def test_uninstalling_makes_tvm_store_source_again():
    def compiles_as_it_builds():
        return tvm_ffi.get_global_func("ffi.Module.create.cuda", allow_missing=True) is not None

    cudasim.open_device(EngineConfig(model="unused"))
    cudasim.uninstall()
    assert not compiles_as_it_builds()
    cudasim.install()
    assert compiles_as_it_builds()


def test_simulated_libraries_stay_out_of_the_engines_cache(tiny_model, tmp_path):
    settings = {"quantization": "q0bf16", "mode": "local", "cache_dir": tmp_path}
    with engines.group(tiny_model, open_device=cudasim.open_device, **settings) as make_engine:
        assert len(engines.generate_one(make_engine(), [1], max_tokens=2).tokens) == 2
    assert list(tmp_path.rglob("checksum")) and not list(tmp_path.rglob("*.so"))
