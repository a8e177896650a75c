"""Each instruction set's dot product against the portable one, whether or not this machine has it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tvm

from engine_worker.kernels import ir
from engine_worker.kernels.cpu.formats import Codes
from engine_worker.kernels.cpu.matmul import matmul
from engine_worker.kernels.cpu.processors import PROCESSORS, usable_processors
from engine_worker.kernels.cpu.rows import prepare
from engine_worker.quantization.code_types import E2M1, INT4, INT5_OFFSET, INT8
from engine_worker.quantization.formats import CpuWeightFormat
from tests.support import arm

BY_NAME, PORTABLE = {processor.name: processor for processor in PROCESSORS}, PROCESSORS[-1]
INSTRUCTIONS = {"avx512-vnni": "vpdpbusd", "avx-vnni": "{vex}\tvpdpbusd", "arm-dotprod": "sdot"}
INSTRUCTIONS |= dict.fromkeys(["avx512", "avx2"], "vpmaddubsw")
# Together they take a pass of every height, and five-bit tiles both as they are held and unpacked first.
each_count = pytest.mark.parametrize("rows", [15, 23])
each_type = pytest.mark.parametrize("kind", [INT8, INT4, INT5_OFFSET, E2M1], ids=str)


def operands(processor, kind, rows):
    random, format = np.random.default_rng(0), Codes(processor, kind)
    x, matrix = random.standard_normal((rows, 96), np.float32), random.standard_normal((64, 96), np.float32)
    x[0], x[1], matrix[0], matrix[1] = 1, -1, 1, -1  # the largest sums
    scratch = np.zeros((rows, 3, format.input_block[0]), np.int32)
    return [x, scratch, CpuWeightFormat(kind).pack(matrix), np.zeros((rows, 64), np.float32)]


@cache
def build(processor, kind):
    def linear(x, inputs, matrix, out):
        prepare(Codes(processor, kind), x, inputs)
        matmul(processor, Codes(processor, kind), None, 1, inputs, matrix, out)

    types = tuple(
        (tuple("rows" if size == 5 else size for size in array.shape), array.dtype.name)
        for array in operands(processor, kind, rows=5)  # no other size is 5
    )
    function = ir.define(linear, (), types)
    return tvm.tirx.build(function.with_attr("global_symbol", "kernel"), tvm.target.Target(processor.options), "tirx")


def run_here(processor, kind, rows):
    tensors = [tvm.runtime.tensor(array) for array in operands(processor, kind, rows)]
    build(processor, kind)["kernel"](*tensors)
    return tensors[-1].numpy()


def assert_equals_portable(result, kind):
    # The integer sums are exact. Only the last addition of each group may round differently.
    np.testing.assert_allclose(result, run_here(PORTABLE, kind, len(result)), rtol=0, atol=1e-5)


@each_type
@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_it_compiles_to_its_instruction(name, kind):
    assembly = build(BY_NAME[name], kind).inspect_source("asm")
    assert INSTRUCTIONS[name] in assembly
    assert ("zmm" in assembly) == name.startswith("avx512")
    if name != "arm-dotprod":
        assert "andq\t$-64, %rsp" in assembly  # or scratch buffers and spilled sums would lie across cache lines


@each_type
@pytest.mark.parametrize("processor", usable_processors()[:-1], ids=lambda processor: processor.name)
@each_count
def test_on_this_machine(processor, kind, rows):
    assert_equals_portable(run_here(processor, kind, rows), kind)


@each_type
@pytest.mark.skipif(BY_NAME["avx512-vnni"] not in usable_processors(), reason="needs AVX-512 VNNI")
@each_count
def test_avx_vnni_in_the_encoding_of_avx512(kind, rows):
    """QEMU has no AVX-VNNI."""
    processor = replace(BY_NAME["avx-vnni"], llvm_options=BY_NAME["avx512-vnni"].llvm_options)
    assert_equals_portable(run_here(processor, kind, rows), kind)


@each_type
@arm.needs_qemu
@each_count
def test_arm_under_qemu(kind, rows, tmp_path):
    processor = BY_NAME["arm-dotprod"]
    build(processor, kind).export_library(str(tmp_path / "library.so"), cc=arm.LINKER)
    arrays = operands(processor, kind, rows)
    output = arm.run(tmp_path / "library.so", [arm.call("kernel", arrays)])
    assert_equals_portable(np.frombuffer(output[-arrays[-1].nbytes :], np.float32).reshape(rows, -1), kind)
