"""Lays a step out as the tables that kernels read, in one buffer at a fixed address."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from tvm_ffi import Tensor

from engine_worker.constants import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, PAGE, RUN_FIELDS, SAMPLE_FIELDS
from engine_worker.devices.device import Device
from engine_worker.executor.cascades import find_cascades
from engine_worker.runtime import copy_into, tensor_view
from engine_worker.sampling.sampler import SampleRequest
from engine_worker.scheduling.step import Chunk, Step, pages_for

MAX_RUNS = MAX_STEP_TOKENS // PAGE + 2 * MAX_STEP_SEQUENCES
# Where each table begins, in 32-bit words. The page table is last, so that an upload can stop where it ends.
TOKENS = 0
RUNS = TOKENS + MAX_STEP_TOKENS
LOGITS_INDICES = RUNS + MAX_RUNS * RUN_FIELDS
SAMPLE_REQUESTS = LOGITS_INDICES + MAX_STEP_SEQUENCES
PAGE_TABLE = SAMPLE_REQUESTS + MAX_STEP_SEQUENCES * SAMPLE_FIELDS


@dataclass
class Tables:
    tokens: Tensor  # one for each row
    # A run is the rows of one sequence that fall in one page:
    # (first row, row count, position of the first row, where the sequence's pages begin in the page table,
    #  size of the cascade if this run is its first and otherwise 0, key blocks that the cascade shares)
    runs: Tensor
    page_table: Tensor
    logits_indices: Tensor  # the rows that need logits
    sample_requests: Tensor


class StepTables:
    def __init__(self, device: Device, context: int) -> None:
        self._host = np.zeros(PAGE_TABLE + MAX_STEP_SEQUENCES * pages_for(context), np.int32)
        self._buffer = device.allocate(self._host.shape, "int32")
        self._threads = device.threads
        self._view = lru_cache(maxsize=64)(self._make_view)  # consecutive steps mostly need the same views

    def upload(self, step: Step, sample_requests: list[SampleRequest], padding: int) -> Tables:
        """Each padding row gets an empty run and a logits index, so that a padded decode step has a fixed shape."""
        tokens: list[int] = []
        indices: list[int] = []
        first_rows = []
        for chunk in step.chunks:
            first_rows.append(len(tokens))
            tokens += chunk.tokens
            indices += range(len(tokens) - chunk.logit_rows, len(tokens))
        runs, pages = self._runs(step.chunks, first_rows)
        tokens += [0] * padding
        runs += [0] * RUN_FIELDS * padding
        indices = indices + [0] * padding or [0]  # a GPU cannot launch a kernel over no rows

        fields = np.array([request.fields() for request in sample_requests], np.float32).view(np.int32).ravel()
        tables: list[np.ndarray | list[int]] = [tokens, runs, indices, fields, pages]
        for start, values in zip((TOKENS, RUNS, LOGITS_INDICES, SAMPLE_REQUESTS, PAGE_TABLE), tables, strict=True):
            self._host[start : start + len(values)] = values
        used = PAGE_TABLE + len(pages)
        copy_into(self._view(0, used), self._host[:used])
        return Tables(
            tokens=self._view(TOKENS, len(tokens)),
            runs=self._view(RUNS, len(runs) // RUN_FIELDS, RUN_FIELDS),
            page_table=self._view(PAGE_TABLE, len(self._host) - PAGE_TABLE),
            logits_indices=self._view(LOGITS_INDICES, len(indices)),
            sample_requests=self._view(SAMPLE_REQUESTS, len(sample_requests), SAMPLE_FIELDS, dtype="float32"),
        )

    def _runs(self, chunks: list[Chunk], first_rows: list[int]) -> tuple[list[int], list[int]]:
        runs: list[int] = []
        pages: list[int] = []
        # A GPU gives each row its own thread block, so it forms no cascades.
        for cascade in find_cascades(chunks, self._threads or MAX_STEP_TOKENS):
            for number in cascade.members:
                chunk = chunks[number]
                size = len(cascade.members) if number == cascade.members[0] else 0
                position, end = chunk.start, chunk.end
                while position < end:
                    row = first_rows[number] + position - chunk.start
                    rows = min(PAGE - position % PAGE, end - position)
                    runs += [row, rows, position, len(pages), size, cascade.shared_blocks]
                    position += rows
                pages += chunk.pages
        return runs, pages

    def _make_view(self, start: int, *shape: int, dtype: str = "int32") -> Tensor:
        return tensor_view(self._buffer, shape, start, dtype)
