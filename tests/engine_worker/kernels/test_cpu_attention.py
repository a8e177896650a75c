"""Attention in integers against NumPy, and against itself however a step's rows and tasks are cut."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import tvm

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
each_shape = pytest.mark.parametrize("heads", [PLAIN, WINDOWED], ids=["plain", "windowed"])


@cache
def build(heads):
    def kernel(qkv, sinks, *rest):
        store_kv(heads, qkv, *rest[:3])
        attend(processor, heads, qkv, *[sinks] * heads.has_sinks, *rest)

    processor = usable_processors()[0]
    pages = KvPages.of(heads, processor.formats("q8"))
    types = [("rows", 12 * SIZE), (8,), ("runs", RUN_FIELDS), (PAGES,), pages.shape(PAGES), ("rows", 8 * SIZE)]
    dtypes = "float32", "float32", "int32", "int32", pages.dtype, "float32"
    function = ir.define(kernel, (), (*zip(types, dtypes, strict=True), ((SPLIT_FLOATS,), "float32")))
    target = tvm.target.Target(processor.options)
    return tvm.tirx.build(function.with_attr("global_symbol", "kernel"), target, "tirx")["kernel"], pages


def attended(heads, qkv, chunk):
    """Also returns how many partial results the last step left."""
    kernel, pages = build(heads)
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
def test_a_split_step_gives_the_same_bits(heads):
    whole, partials = attended(heads, projected(), LENGTH)
    assert not partials
    for chunk in (1, 5, 37):
        result, partials = attended(heads, projected(), chunk)
        np.testing.assert_array_equal(result, whole)
        assert bool(partials) == (chunk <= PAGE)


@pytest.mark.parametrize("value", [1, -1, 1 - 2**-24, 3e30])
def test_the_largest_sums_do_not_overflow(value):
    qkv = np.full((LENGTH, 12, SIZE), value, np.float32)
    qkv[:, :10] = 1
    np.testing.assert_allclose(attended(PLAIN, qkv, LENGTH)[0], value, rtol=1e-3)


@pytest.mark.parametrize("head", [0, 8, 10], ids=["query", "key", "value"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_what_is_not_finite_reaches_the_rows_that_see_it_and_no_others(head, fault):
    qkv = projected()
    qkv[150, head, 5] = fault
    is_finite = np.isfinite(attended(PLAIN, qkv, LENGTH)[0]).all(axis=2)
    assert is_finite[:150].all() and is_finite[:, 4:].all() and not is_finite[150, 0]
