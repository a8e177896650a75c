"""Lays a step out as the tables that kernels read, in one buffer at a fixed address."""

import struct
from collections.abc import Iterable, Iterator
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
    window_table: Tensor  # the same for layers with a sliding window. It may be the same tensor.
    logits_indices: Tensor  # the rows that need logits


class StepTables:
    def __init__(self, device: Device, context: int, steps_in_flight: int = 1, has_window_pages: bool = False) -> None:
        size = PAGE_TABLE + MAX_STEP_SEQUENCES * pages_for(context)
        self._device = device
        self._staging = StagingBuffers(device, steps_in_flight, (size,), "int32")
        self._buffer = device.allocate((size,), "int32")
        self._packer = _PagePacker()
        self._window_table = _WindowTable(device, size - PAGE_TABLE, steps_in_flight) if has_window_pages else None
        windows = self._window_table.buffer if self._window_table else None
        self._views = lru_cache(maxsize=64)(partial(_views, self._buffer, windows))  # most steps need the last one's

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
        runs, in_order = self._runs(step.chunks, first_rows)
        pages = self._packer.join([chunk.pages for chunk in in_order])
        if self._window_table:
            self._window_table.upload(in_order)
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

    def _runs(self, chunks: list[Chunk], first_rows: list[int]) -> tuple[list[int], list[Chunk]]:
        """Also returns the chunks in the order of their pages in the page table."""
        runs: list[int] = []
        in_order = []
        entries = 0
        for number, cascade_size, shared_blocks in self._in_cascades(chunks):
            chunk = chunks[number]
            row, left, position = first_rows[number], len(chunk.tokens), chunk.start
            while left > 1 and self._device.cuts_runs_at_pages and (rows := PAGE - position % PAGE) < left:
                runs += row, rows, position, entries, cascade_size, shared_blocks
                row, left, position = row + rows, left - rows, position + rows
            runs += row, left, position, entries, cascade_size, shared_blocks
            in_order.append(chunk)
            entries += len(chunk.pages)
        return runs, in_order

    def _in_cascades(self, chunks: list[Chunk]) -> Iterator[tuple[int, int, int]]:
        """Each chunk's number, with the last two fields of its runs. Only a CPU forms cascades."""
        if (threads := self._device.threads) is None:
            return zip(range(len(chunks)), repeat(1), repeat(0))
        return (
            (number, len(cascade.members) if number == cascade.members[0] else 0, cascade.shared_blocks)
            for cascade in find_cascades(chunks, threads)
            for number in cascade.members
        )


class _WindowTable:
    def __init__(self, device: Device, size: int, steps_in_flight: int) -> None:
        self.buffer = device.allocate((size,), "int32")
        self._staging = StagingBuffers(device, steps_in_flight, (size,), "int32")
        self._packer = _PagePacker()

    def upload(self, chunks: list[Chunk]) -> None:
        pages = self._packer.join([chunk.window_pages or chunk.pages for chunk in chunks])
        self._staging.next_array()[: len(pages)] = pages
        self._staging.upload(self.buffer, len(pages))


class _PagePacker:
    """A decoding sequence gains a page only every 16 steps. Comparing lists is faster than converting them."""

    def __init__(self) -> None:
        self._packed: dict[int, tuple[list[int], bytes]] = {}  # lists of pages, by their last

    def join(self, lists: Iterable[list[int]]) -> np.ndarray:
        parts = []
        for pages in lists:
            known, packed = self._packed.get(pages[-1], (None, b""))
            parts.append(packed if known is pages or known == pages else self._pack(pages))
        return np.frombuffer(b"".join(parts), np.int32)

    def _pack(self, pages: list[int]) -> bytes:
        if len(self._packed) == 2 * MAX_STEP_SEQUENCES:
            del self._packed[next(iter(self._packed))]
        self._packed[pages[-1]] = pages, (packed := struct.pack(f"{len(pages)}i", *pages))
        return packed


def _views(buffer: Tensor, window_table: Tensor | None, rows: int, runs: int, logit_rows: int) -> Tables:
    page_table = tensor_view(buffer, (buffer.shape[0] - PAGE_TABLE,), PAGE_TABLE, "int32")
    return Tables(
        tokens=tensor_view(buffer, (rows,), TOKENS, "int32"),
        runs=tensor_view(buffer, (runs, RUN_FIELDS), RUNS, "int32"),
        page_table=page_table,
        window_table=page_table if window_table is None else window_table,
        logits_indices=tensor_view(buffer, (logit_rows,), LOGITS_INDICES, "int32"),
    )
