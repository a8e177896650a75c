"""Each kind of processor that this machine can run."""

from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from tvm.relax.frontend import nn

from engine_worker.coord import ShardCoord
from engine_worker.kernels.cpu.processors import usable_processors
from engine_worker.kernels.parameters import Vector, VectorSlice
from engine_worker.quantization.code_types import CODE_TYPES, INT4, INT5, INT8
from engine_worker.quantization.formats import WEIGHT_TYPES, CpuWeightFormat, Formats
from tests.support import kernels
from tests.support.held import as_held
from tests.support.sizes import cases

EVERY = [*product(usable_processors(), WEIGHT_TYPES)]
# test_dots.py has every kind's integer products.
LINEAR_CASES = cases(EVERY, *EVERY[: len(WEIGHT_TYPES)], *(each for each in EVERY if each[1] == "q0bf16"))


def through_int8(rows):
    """Two neighbours must fit the scale together too."""
    groups = rows.reshape(len(rows), -1, 32)
    sizes = np.concatenate([groups, groups[..., ::2] + groups[..., 1::2]], axis=-1)
    scales = (np.abs(sizes).max(-1, keepdims=True) / 127).astype(np.float32).astype(np.float64)
    return (np.rint(groups / np.where(scales == 0, 1, scales)) * scales).reshape(rows.shape)


def exact_product(rows, matrix, quantization):
    kind = WEIGHT_TYPES[quantization][0]
    if isinstance(kind, str):
        return rows.astype(np.float64) @ matrix.astype(kind).astype(np.float64).T
    return through_int8(rows) @ dequantized(matrix, kind).T


def dequantized(matrix, kind):
    return as_held(matrix, kind).astype(np.float64)


@pytest.mark.parametrize(("kind", "levels"), [(INT8, 127), (INT5, 15), (INT4, 7)], ids=str)
def test_quantizing_loses_no_more_than_rounding_to_symmetric_levels(kind, levels):
    groups = np.random.default_rng(0).standard_normal((500, 32), np.float32)
    step = np.abs(groups).max(-1, keepdims=True) / levels
    assert np.std(dequantized(groups, kind) - groups) < 1.01 * np.std(np.rint(groups / step) * step - groups)


@pytest.mark.parametrize("kind", [INT4, INT5], ids=str)
def test_few_bits_lose_less_than_with_the_largest_weight_on_the_lowest_level(kind):
    """That is llama.cpp's Q4_0 and Q5_0."""
    groups, half = np.random.default_rng(0).standard_normal((500, 32), np.float32), 2 ** (kind.bits - 1)
    step = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1) / -half
    theirs = np.rint(groups / step).clip(-half, half - 1) * step
    assert np.var(dequantized(groups, kind) - groups) < 0.92 * np.var(theirs - groups)


@pytest.mark.parametrize(("processor", "quantization"), LINEAR_CASES, ids=lambda value: getattr(value, "name", value))
def test_linear_agrees_with_numpy_and_with_itself_at_any_row_count(processor, quantization):
    format, random = Formats(quantization, CpuWeightFormat).weights(), np.random.default_rng(0)
    x, norm, matrix, residual = (random.standard_normal(s, np.float32) for s in [(205, 96), 96, (128, 96), (205, 128)])
    x[0], x[1], matrix[0], matrix[1], matrix[2] = 1, 0, 1, -1, 0  # the largest sums, and groups without a scale
    weights = [
        kernels.matrix(matrix, format),
        kernels.matrix(matrix, format, is_interleaved=True),
        kernels.matrix(np.eye(64, dtype=np.float32), format),
        (Vector((VectorSlice.whole("norm", 96),)), norm),
    ]

    def body(ops, x, residual):
        plain, up, down, weight = (parameter for parameter, _ in weights)
        rms = SimpleNamespace(weight=weight, width=96, epsilon=1e-5)
        return ops.linear(x, plain, residual=residual), ops.mlp(x, up, down, "silu", norm=rms)

    function = kernels.build(processor, body, {"x": ["rows", 96], "residual": ["rows", 128]}, weights)

    def run(rows):
        return [out.numpy() for out in function(x[rows], residual[rows])]

    multiplied = partial(exact_product, matrix=matrix, quantization=quantization)
    plain, gated = run(slice(None))
    np.testing.assert_allclose(plain, residual + multiplied(x), atol=1e-4)
    pairs = multiplied(x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * norm).reshape(205, 2, 2, 32)
    gate, up = pairs[:, :, 0], pairs[:, :, 1]
    expected = exact_product((gate / (1 + np.exp(-gate)) * up).reshape(205, 64), np.eye(64), quantization)
    np.testing.assert_allclose(gated, expected, rtol=1e-4, atol=1e-3)
    for count in (1, 2, 3, 5, 7, 13, 97):
        for whole, part in zip((plain, gated), run(slice(9, 9 + count)), strict=True):
            np.testing.assert_array_equal(part, whole[9 : 9 + count])


@pytest.mark.parametrize("kind", CODE_TYPES, ids=str)
def test_each_type_of_code_is_multiplied_and_looked_up_as_it_is_held(kind):
    random = np.random.default_rng(0)
    x, values = (random.standard_normal(shape, np.float32) for shape in [(23, 96), (64, 96)])
    values[0], values[1], values[2] = 1, 0, values[2] + 9  # groups with no steps, and groups far from zero
    matrix, packed = kernels.matrix(values, CpuWeightFormat(kind))

    def body(ops, x):
        tokens = nn.Tensor.from_const(np.arange(64, dtype=np.int32))
        return ops.linear(x, matrix), ops.embed(tokens, matrix, 0, 1, ShardCoord())

    function = kernels.build(usable_processors()[0], body, {"x": ["rows", 96]}, [(matrix, packed)])
    products, rows = (each.numpy() for each in function(x))
    np.testing.assert_array_equal(rows, held := dequantized(values, kind))
    assert np.std((held - values)[3:]) < 2 * 2.0**-kind.bits and np.abs(held[:2] - values[:2]).max() < 1e-3
    np.testing.assert_allclose(products, through_int8(x) @ held.T, atol=1e-4)
    np.testing.assert_array_equal(function(x[9:10])[0].numpy(), products[9:10])
