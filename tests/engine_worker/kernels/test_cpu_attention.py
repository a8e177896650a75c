"""Attention in integers against NumPy, and against itself however a step's rows and tasks are cut."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import tvm

from engine_worker.compiler.rounding import fix_rounding
from engine_worker.constants import PAGE, RUN_FIELDS
from engine_worker.kernels import ir
from engine_worker.kernels.cpu.attention.attend import SPLIT_FLOATS, attend, store_kv
from engine_worker.kernels.cpu.processors import usable_processors
from engine_worker.kernels.heads import Heads
from engine_worker.models.blocks.block import KvPages

LENGTH, PAGES, SIZE = 400, 25, 128
PLAIN = Heads(SIZE, (4, 4), None, SIZE**-0.5, None)
WINDOWED = Heads(SIZE, (4, 4), None, SIZE**-0.5, 200, has_sinks=True)
SINKS = np.linspace(-2, 4, 8, dtype=np.float32)
FASTEST, *OTHERS = usable_processors()
each_shape = pytest.mark.parametrize("heads", [PLAIN, WINDOWED], ids=["plain", "windowed"])
each_dtype = pytest.mark.parametrize("dtype", ["auto", "int8"])


@cache
def build(heads, dtype, processor):
    def kernel(qkv, sinks, *rest):
        store_kv(heads, qkv, *rest[:3])
        attend(processor, heads, qkv, *[sinks] * heads.has_sinks, *rest)

    pages = KvPages.of(heads, processor.formats("q8", dtype))
    types = [("rows", 12 * SIZE), (8,), ("runs", RUN_FIELDS), (PAGES,), pages.shape(PAGES), ("rows", 8 * SIZE)]
    dtypes = "float32", "float32", "int32", "int32", pages.dtype, "float32"
    function = ir.define(kernel, (), (*zip(types, dtypes, strict=True), ((SPLIT_FLOATS,), "float32")))
    target = tvm.target.Target(processor.options)
    module = fix_rounding(tvm.IRModule({"kernel": function.with_attr("global_symbol", "kernel")}))
    return tvm.tirx.build(module, target, "tirx")["kernel"], pages


def attended(heads, qkv, chunk, dtype="auto", processor=FASTEST):
    """Also returns how many partial results the last step left."""
    kernel, pages = build(heads, dtype, processor)
    random = np.random.default_rng(chunk)
    leftovers = random.choice([-1, 0x7F800000, 0x7F7FFFFF, 12345], pages.shape(PAGES)).astype(np.int32)
    held = [tvm.runtime.tensor(each) for each in (random.permutation(PAGES).astype(np.int32), leftovers)]
    partials, results = tvm.runtime.tensor(np.zeros(SPLIT_FLOATS, np.float32)), []
    for start in range(0, LENGTH, chunk):
        rows = qkv[start : start + chunk].reshape(-1, 12 * SIZE)
        cuts = sorted({start, start + len(rows), *range(start + -start % PAGE, start + len(rows), PAGE)})
        runs = np.array([(a - start, b - a, a, 0, 1, 0) for a, b in pairwise(cuts)], np.int32)
        out = tvm.runtime.empty((len(rows), 8 * SIZE), "float32")
        kernel(*map(tvm.runtime.tensor, (rows, SINKS, runs)), *held, out, partials)
        results.append(out.numpy())
    return np.concatenate(results).reshape(LENGTH, 8, SIZE), np.count_nonzero(partials.numpy())


def exact(heads, qkv):
    q, k, v = (each.astype(np.float64).swapaxes(0, 1) for each in np.split(qkv, [8, 10], axis=1))
    ages = np.subtract.outer(np.arange(LENGTH), np.arange(LENGTH))
    scores = q @ k.repeat(4, axis=0).swapaxes(1, 2) * heads.score_scale
    scores = np.where((ages >= 0) & (ages < (heads.window or LENGTH)), scores, -np.inf)
    weights = np.exp(scores - (peaks := scores.max(-1, keepdims=True)))
    totals = weights.sum(-1, keepdims=True) + (np.exp(SINKS[:, None, None] - peaks) if heads.has_sinks else 0)
    return (weights / totals @ v.repeat(4, axis=0)).swapaxes(0, 1)


def projected():
    """With a few huge dimensions in the keys, and a first value that is nearly nothing, as trained models have."""
    qkv = np.random.default_rng(0).standard_normal((LENGTH, 12, SIZE), np.float32)
    qkv[:, 8:10, :2] += 100
    qkv[0, 10:] *= 1e-3
    qkv[7, 8:] = 0
    return qkv


def relative_error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@each_shape
def test_it_is_about_as_exact_as_a_cache_of_float16(heads):
    qkv = projected()
    halves = np.concatenate([qkv[:, :8], qkv[:, 8:].astype(np.float16)], axis=1)
    expected = exact(heads, qkv)
    assert relative_error(attended(heads, qkv, LENGTH)[0], expected) < 2 * relative_error(
        exact(heads, halves), expected
    )


@each_shape
def test_bytes_are_about_as_exact_as_rounding_all_three_to_bytes(heads):
    qkv = projected()
    steps = np.abs(qkv).max(axis=2, keepdims=True).clip(1e-30) / 127
    expected, rounded = exact(heads, qkv), exact(heads, np.round(qkv / steps) * steps)
    assert relative_error(attended(heads, qkv, LENGTH, "int8")[0], expected) < relative_error(rounded, expected)


@each_shape
def test_bytes_lose_little_where_no_dimension_stands_out(heads):
    qkv = np.random.default_rng(0).standard_normal((LENGTH, 12, SIZE), np.float32)
    assert relative_error(attended(heads, qkv, LENGTH, "int8")[0], exact(heads, qkv)) < 0.025


@pytest.mark.parametrize("lead", [5, 5.7, 7])
def test_bytes_keep_the_many_small_weights_beside_a_large_one(lead):
    qkv = np.zeros((LENGTH, 12, SIZE), np.float32)
    qkv[:, :8], qkv[0, 8:10], qkv[:, 10:] = 1, lead / SIZE**0.5, 1
    np.testing.assert_allclose(attended(PLAIN, qkv, LENGTH, "int8")[0], 1, rtol=0.02)


@each_dtype
@each_shape
def test_a_split_step_gives_the_same_bits(heads, dtype):
    whole, partials = attended(heads, projected(), LENGTH, dtype)
    assert not partials
    for chunk in (1, 5, 37):
        result, partials = attended(heads, projected(), chunk, dtype)
        np.testing.assert_array_equal(result, whole)
        assert bool(partials) == (chunk <= PAGE)


@pytest.mark.parametrize("processor", OTHERS, ids=lambda each: each.name)
def test_every_kind_multiplies_bytes_alike(processor):
    qkv = projected()
    qkv[200:, :10], qkv[200:, 10:] = np.eye(SIZE)[0], 127 / 128  # turned, these have the largest level in every byte
    result, expected = (attended(PLAIN, qkv, LENGTH, "int8", each)[0] for each in (processor, FASTEST))
    # Without a fused multiply-add, a level may round the other way.
    assert relative_error(result, expected) <= (0 if processor.arithmetic == FASTEST.arithmetic else 1e-3)


@pytest.mark.parametrize(("dtype", "rounding"), [("auto", 1e-3), ("int8", 2**-7)])
@pytest.mark.parametrize("value", [1, -1, 1 - 2**-24, 127 / 128, 3e30])
def test_the_largest_sums_do_not_overflow(value, dtype, rounding):
    qkv = np.full((LENGTH, 12, SIZE), value, np.float32)
    qkv[:, :10] = 1
    np.testing.assert_allclose(attended(PLAIN, qkv, LENGTH, dtype)[0], value, rtol=rounding)


@each_dtype
@pytest.mark.parametrize("head", [0, 8, 10], ids=["query", "key", "value"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_what_is_not_finite_reaches_the_rows_that_see_it_and_no_others(head, fault, dtype):
    qkv = projected()
    qkv[150, head, 5] = fault
    is_finite = np.isfinite(attended(PLAIN, qkv, LENGTH, dtype)[0]).all(axis=2)
    assert is_finite[:150].all() and is_finite[:, 4:].all() and not is_finite[150, 0]
