"""Checks and times attention over the paged cache."""

from collections.abc import Callable
from itertools import cycle, islice

import numpy as np
import tvm_ffi

from engine_worker.constants import PAGE, RUN_FIELDS
from engine_worker.runtime import tensor_of
from engine_worker.scheduling.step import pages_for
from gpu_kit.contents import ROOT, Contents, attention_library
from gpu_kit.plan import AttentionCase, Plan
from gpu_kit.results import attempt, record, require
from gpu_kit.stages.gpu import KitDevice, bfloat16_row, relative_error

DISTINCT_PAGES = 131
TOLERANCE = 1e-2  # the weights of the keys, and the result, are rounded to 16 bits


def run(contents: Contents) -> None:
    device = KitDevice()
    _, kv_heads, size = contents.plan.heads
    pages = np.random.default_rng(0).standard_normal((DISTINCT_PAGES, kv_heads, 2, PAGE * size)).astype(np.float16)
    with device.in_use():
        attend = device.functions(ROOT / attention_library(device.target.name))["attend"]
        for case in contents.plan.attention_cases:
            with attempt(str(case)):
                record("attention", case=str(case), **_measure(device, contents.plan, attend, pages, case))


def _measure(device: KitDevice, plan: Plan, attend: Callable, pages: np.ndarray, case: AttentionCase) -> dict:
    query_heads, _, size = plan.heads
    layers, own_pages = plan.measured_model["num_hidden_layers"], pages_for(case.keys)
    random = np.random.default_rng(1)
    queries = random.standard_normal((case.streams * case.rows, query_heads * size), np.float32).astype(np.float16)
    page_table = random.permutation(case.streams * own_pages).astype(np.int32)
    runs = np.zeros((case.streams, RUN_FIELDS), np.int32)
    runs[:, :4] = [(n * case.rows, case.rows, case.keys - case.rows, n * own_pages) for n in range(case.streams)]

    copies = plan.copies(len(page_table) * pages[0].nbytes)
    caches = cycle([device.repeated(pages, len(page_table)) for _ in range(copies)])
    steps = [tvm_ffi.Array(list(islice(caches, layers))) for _ in range(-(-copies // layers))]
    words, *tables = (tensor_of(each, device.tvm_device) for each in (queries.view(np.int32), runs, page_table))

    def expected(row: int) -> np.ndarray:
        stream, keys = row // case.rows, case.keys - case.rows + row % case.rows + 1
        own = page_table[stream * own_pages :][:own_pages] % DISTINCT_PAGES
        return _plain_attention(queries[row].reshape(query_heads, size), pages[own], keys)

    def work() -> None:
        for step in steps:
            attend(words, step, *tables)

    sampled = sorted({0, len(queries) // 3, len(queries) - 1})
    out = attend(words, steps[0], *tables)[layers - 1]
    error = relative_error(np.array([bfloat16_row(out, row) for row in sampled]), np.array([*map(expected, sampled)]))
    require(error < TOLERANCE, f"the relative error is {error:.2g}")
    del out
    work()  # fills TVM's pool with every buffer that the capture needs
    return {"error": round(error, 5), **device.time_graph(work, len(steps) * layers, plan.repeats)}


def _plain_attention(queries: np.ndarray, pages: np.ndarray, count: int) -> np.ndarray:
    """One row's [head, dimension] over the first `count` tokens of these pages."""
    kv_heads, size = pages.shape[1], queries.shape[1]
    keys, values = pages.transpose(2, 1, 0, 3).reshape(2, kv_heads, -1, size)[:, :, :count].astype(np.float32)
    scores = queries.reshape(kv_heads, -1, size).astype(np.float32) @ keys.swapaxes(1, 2) / size**0.5
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights / weights.sum(axis=-1, keepdims=True) @ values).ravel()
