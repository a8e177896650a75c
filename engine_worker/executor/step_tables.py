"""Lays a step out as the tables that kernels read, in one buffer at a fixed address."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import repeat

import numpy as np
from tvm_ffi import Tensor

from engine_worker.constants import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, PAGE, RUN_FIELDS
from engine_worker.devices.device import Device
from engine_worker.devices.staging import StagingBuffers
from engine_worker.executor.cascades import find_cascades
from engine_worker.runtime import tensor_view
from engine_worker.scheduling.step import Chunk, Step, pages_for

MAX_RUNS = MAX_STEP_TOKENS // PAGE + 2 * MAX_STEP_SEQUENCES
# Where each table begins, in 32-bit words. The page table is last, so that an upload can stop where it ends.
TOKENS = 0
RUNS = TOKENS + MAX_STEP_TOKENS
LOGITS_INDICES = RUNS + MAX_RUNS * RUN_FIELDS
PAGE_TABLE = LOGITS_INDICES + MAX_STEP_SEQUENCES


@dataclass
class Tables:
    tokens: Tensor  # one for each row
    # A run is rows of one sequence. If the device cuts runs at pages, they fall in one page:
    # (first row, row count, position of the first row, where the sequence's pages begin in the page table,
    #  size of the cascade if this run is its first and otherwise 0, key blocks that the cascade shares)
    runs: Tensor
    page_table: Tensor
    logits_indices: Tensor  # the rows that need logits


class StepTables:
    def __init__(self, device: Device, context: int, steps_in_flight: int = 1) -> None:
        size = PAGE_TABLE + MAX_STEP_SEQUENCES * pages_for(context)
        self._device = device
        self._staging = StagingBuffers(device, steps_in_flight, (size,), "int32")
        self._buffer = device.allocate((size,), "int32")
        self._views = lru_cache(maxsize=64)(partial(_views, self._buffer))  # consecutive steps mostly need the same
        self._packed: dict[int, tuple[list[int], bytes]] = {}  # lists of pages, by their last

    def upload(self, step: Step, size: int | None = None) -> Tables:
        """Given a `size`, it pads the rows, the runs and the logits indices to that many, so the shapes are fixed."""
        tokens: list[int] = []
        indices: list[int] = []
        first_rows = []
        for chunk in step.chunks:
            first_rows.append(len(tokens))
            tokens += chunk.tokens
            if chunk.logit_rows == 1:  # most do, and a range is slow to make
                indices.append(len(tokens) - 1)
            else:
                indices += range(len(tokens) - chunk.logit_rows, len(tokens))
        runs, pages = self._runs(step.chunks, first_rows)
        if size is not None:
            for table, length in ((tokens, size), (runs, size * RUN_FIELDS), (indices, size)):
                table += [0] * (length - len(table))
        indices = indices or [0]  # a GPU cannot launch a kernel over no rows

        array = self._staging.next_array()
        for start, values in ((TOKENS, tokens), (RUNS, runs), (LOGITS_INDICES, indices)):
            struct.pack_into(f"{len(values)}i", array.data, 4 * start, *values)
        array[PAGE_TABLE : PAGE_TABLE + len(pages)] = pages
        self._staging.upload(self._buffer, PAGE_TABLE + len(pages))
        return self._views(len(tokens), len(runs) // RUN_FIELDS, len(indices))

    def _runs(self, chunks: list[Chunk], first_rows: list[int]) -> tuple[list[int], np.ndarray]:
        runs: list[int] = []
        pages: list[bytes] = []
        entries = 0
        for number, cascade_size, shared_blocks in self._in_cascades(chunks):
            chunk = chunks[number]
            row, left, position = first_rows[number], len(chunk.tokens), chunk.start
            while left > 1 and self._device.cuts_runs_at_pages and (rows := PAGE - position % PAGE) < left:
                runs += row, rows, position, entries, cascade_size, shared_blocks
                row, left, position = row + rows, left - rows, position + rows
            runs += row, left, position, entries, cascade_size, shared_blocks
            # A decoding sequence gains a page only every 16 steps. Comparing lists is faster than converting them.
            known, packed = self._packed.get(chunk.pages[-1], (None, b""))
            pages.append(packed if known is chunk.pages or known == chunk.pages else self._pack(chunk.pages))
            entries += len(chunk.pages)
        return runs, np.frombuffer(b"".join(pages), np.int32)

    def _in_cascades(self, chunks: list[Chunk]) -> Iterator[tuple[int, int, int]]:
        """Each chunk's number, with the last two fields of its runs. Only a CPU forms cascades."""
        if (threads := self._device.threads) is None:
            return zip(range(len(chunks)), repeat(1), repeat(0))
        return (
            (number, len(cascade.members) if number == cascade.members[0] else 0, cascade.shared_blocks)
            for cascade in find_cascades(chunks, threads)
            for number in cascade.members
        )

    def _pack(self, pages: list[int]) -> bytes:
        if len(self._packed) == 2 * MAX_STEP_SEQUENCES:
            del self._packed[next(iter(self._packed))]
        self._packed[pages[-1]] = pages, (packed := struct.pack(f"{len(pages)}i", *pages))
        return packed


def _views(buffer: Tensor, rows: int, runs: int, logit_rows: int) -> Tables:
    return Tables(
        tokens=tensor_view(buffer, (rows,), TOKENS, "int32"),
        runs=tensor_view(buffer, (runs, RUN_FIELDS), RUNS, "int32"),
        page_table=tensor_view(buffer, (buffer.shape[0] - PAGE_TABLE,), PAGE_TABLE, "int32"),
        logits_indices=tensor_view(buffer, (logit_rows,), LOGITS_INDICES, "int32"),
    )
