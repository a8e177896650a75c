"""The GPU's matmul against NumPy, on the simulator."""

import numpy as np
import pytest

from engine_worker.compiler.self_check.graphs import export_matmul
from engine_worker.config import EngineConfig
from engine_worker.constants import MAX_STEP_TOKENS, TILE
from engine_worker.kernels.gpu.formats import format_for
from engine_worker.kernels.gpu.hardware import cuda_gpu
from engine_worker.kernels.gpu.matmul.tiles import tiles_by_rows
from engine_worker.quantization.code_types import E2M1, INT4, INT4_OFFSET, INT5, INT5_OFFSET, INT8
from engine_worker.quantization.formats import GpuWeightFormat
from engine_worker.quantization.quantize import quantize
from engine_worker.runtime import tensor_of, to_numpy
from tests import cudasim
from tests.support import kernels
from tests.support.gpu_modules import build_for
from tests.support.sizes import cases


def as_multiplied(weights, kind):
    """The values that the kernels should multiply with, and the type of the activations."""
    if isinstance(kind, str):
        return weights.astype(kind), kind
    quantized = quantize(weights, kind)
    scales, *offsets = (each[..., None].astype(np.float32) for each in quantized.group_floats)
    scales = scales if kind == INT8 else scales.astype("bfloat16").astype(np.float32)
    shifts = sum((each * scales).astype("bfloat16").astype(np.float32) for each in offsets)
    return (quantized.levels * scales + shifts).reshape(weights.shape).astype("bfloat16"), "bfloat16"


IN_CI = [("float32", 90), ("float16", 80), ("bfloat16", 89), (INT8, 120), (INT4, 90), (INT5_OFFSET, 80)]


@pytest.mark.cudasim
@pytest.mark.parametrize(
    ("kind", "capability"), cases([*IN_CI, (INT4_OFFSET, 90), (INT5, 89), (E2M1, 90)], *IN_CI), ids=str
)
def test_every_tile_gives_the_same_sums_whatever_rows_are_beside_them(kind, capability):
    random = np.random.default_rng(0)
    x, weights = (random.standard_normal((rows, 1120), np.float32) for rows in (150, 288))
    x[7] = np.nan
    matrix, packed = kernels.matrix(weights, GpuWeightFormat(kind))
    with cudasim.configured(capability=capability):
        device = cudasim.open_device(EngineConfig(model="unused"))
        vm = build_for(device, export_matmul(device.targets[0], matrix))

        def multiply(function, rows):
            results = vm[function](tensor_of(rows, device.tvm_device), [tensor_of(packed, device.tvm_device)])
            return [to_numpy(each) for each in results]

        with device.in_use():
            whole, alone, plain = multiply("fast", x), multiply("fast", x[141:142]), multiply("plain", x[:20])

    values, input_type = as_multiplied(weights, kind)
    expected = x.astype(input_type).astype(np.float64) @ values.astype(np.float64).T
    np.testing.assert_allclose(whole[0], expected, rtol=0, atol=2e-4)  # on sums of about 30
    np.testing.assert_allclose(plain[0], expected[:20], rtol=0, atol=2e-4)
    assert len(whole) == 4
    for by_tile, one_row in zip(whole, alone, strict=True):
        np.testing.assert_array_equal(by_tile, whole[0])
        np.testing.assert_array_equal(one_row, whole[0][141:142])


@pytest.mark.parametrize("outputs", [32, 768, 4096, 6144, 12288, 28672, 262144])
@pytest.mark.parametrize("capability", [89, 90])
def test_every_row_count_has_exactly_one_tile(outputs, capability):
    served = tiles_by_rows(cuda_gpu(capability), format_for("bfloat16"), outputs // TILE, None)
    assert [rows for counts in served.values() for rows in counts] == list(range(1, MAX_STEP_TOKENS + 1))
