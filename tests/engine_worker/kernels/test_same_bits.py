"""Every kind of processor that has a fused multiply-add gives the same bits, and so has the same fingerprint."""

import os
import subprocess
import sys

import numpy as np
import pytest

from engine_worker.compiler.library import LibrarySpec
from engine_worker.compiler.passes import write_library
from engine_worker.compiler.targets import target_named
from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import LoadError
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.kernels.cpu.processors import usable_processors
from engine_worker.scheduling.step import Chunk, Step
from tests.support import arm, engines, reference, tiny
from tests.support.families import FAMILIES

*FUSING, PORTABLE = (processor.name for processor in usable_processors())
ARM = target_named("arm-dotprod")
# None is the plain tiny model, whose libraries other tests need too.
each_model = pytest.mark.parametrize(
    ("family", "quantization"),
    [
        (None, "q8"),
        *(pytest.param(None, name, marks=pytest.mark.large) for name in ("q4", "q8+int8", "q0f32", "q0f16", "q0bf16")),
        *(pytest.param(name, "q4", marks=pytest.mark.large) for name in FAMILIES),
    ],
)


@pytest.fixture
def model(family, tiny_model, tmp_path):
    return FAMILIES[family].write(tmp_path / "model") if family else tiny_model


def loaded(model, quantization, kind):
    quantization, _, cache = quantization.partition("+")
    config = EngineConfig(model=str(model), quantization=quantization, kv_cache_dtype=cache or None)
    runner = ModelRunner(config, ShardCoord(), CpuDevice(2, kind=kind))
    runner.load()
    runner.allocate_cache(10, 160)
    return runner


def logits(runner):
    """Of a prefill, and of a row whose attention is split."""
    tokens, pages = tiny.random_tokens(150), list(range(10))
    chunks = (
        Chunk("", 0, tokens[:-1], pages, 23, is_decode=False),
        Chunk("", 149, tokens[-1:], pages, 1, is_decode=True),
    )
    return np.concatenate([np.from_dlpack(runner.forward(Step([chunk]))[0]).copy() for chunk in chunks])


@each_model
def test_the_kinds_that_this_machine_runs(model, quantization):
    first, *others = (loaded(model, quantization, kind) for kind in FUSING)
    expected = logits(first)
    assert np.isfinite(expected).all()
    for runner in others:
        np.testing.assert_array_equal(logits(runner), expected, err_msg=runner.library.name)
        assert runner.fingerprint == first.fingerprint and runner.library.key != first.library.key


@arm.needs_qemu
@each_model
def test_each_kernel_of_a_step_on_arm(model, quantization, tmp_path, monkeypatch):
    libraries, load = [], CpuDevice.load_library
    monkeypatch.setattr(CpuDevice, "load_library", lambda *given: libraries.append(load(*given)) or libraries[0])
    runner, calls, results = loaded(model, quantization, FUSING[0]), [], []
    spec = LibrarySpec.of_model(ARM, runner.model)
    assert spec.results_key == runner.library.results_key

    def record(function, name, is_before, result, *tensors):
        if not name.startswith("vm."):
            arrays = [np.from_dlpack(tensor) for tensor in tensors]
            if is_before:
                calls.append(arm.call(name, arrays))
            else:
                results.append((name, b"".join(map(arm.content, arrays))))

    libraries[0].vm["set_instrument"](record)
    logits(runner)
    write_library(spec.export(), ARM, arm.LINKER, tmp_path / "library.so")
    output = memoryview(arm.run(tmp_path / "library.so", calls))
    differing = set()
    for name, expected in results:
        differing |= {name} if output[: len(expected)] != expected else set()
        output = output[len(expected) :]
    assert len(results) > 20 and not differing and not output


def test_a_kind_that_cannot_fuse_is_as_exact_and_has_its_own_fingerprint(tiny_model):
    engine = engines.create(tiny_model, quantization="q0f32", cpu_kind=PORTABLE)
    engines.assert_matches_reference(engine, reference.TINY_CASES["plain"])
    is_same = engine.shard_fingerprint == engines.create(tiny_model, quantization="q0f32").shard_fingerprint
    assert is_same == (PORTABLE == "portable-aarch64")


def test_a_kind_that_this_machine_cannot_run_is_refused(tiny_model):
    with pytest.raises(LoadError, match=f"cannot run the kind 'avx-9000'.* use {FUSING[0]}, "):
        engines.create(tiny_model, cpu_kind="avx-9000")


@pytest.mark.skipif("avx2" not in FUSING, reason="needs two of OpenBLAS's kernels")
def test_weights_are_quantized_alike_whichever_kernels_numpy_has():
    script = """
import hashlib, numpy
from engine_worker.quantization.code_types import INT4
from engine_worker.quantization.quantize import quantize
weights = numpy.random.default_rng(0).standard_normal((2048, 2048), "float32")
print(hashlib.sha256(quantize(weights, INT4).scales).hexdigest())
"""
    environments = (os.environ | extra for extra in ({}, {"OPENBLAS_CORETYPE": "Nehalem"}))
    assert len({subprocess.check_output([sys.executable, "-c", script], env=each) for each in environments}) == 1
