"""Lays out which slots a step's recurrent layers read and write, in one buffer at a fixed address."""

import struct
from functools import lru_cache, partial

from tvm_ffi import Array, Tensor

from engine_worker.constants import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, NO_STATE, SCAN_FIELDS
from engine_worker.devices.device import Device
from engine_worker.devices.staging import StagingBuffers
from engine_worker.runtime import tensor_view
from engine_worker.scheduling.step import StateAccess, Step

MAX_SEGMENTS = MAX_STEP_TOKENS + 3 * MAX_STEP_SEQUENCES  # a save after each row, and a few snapshots for each chunk
# Where each table begins, in 32-bit words.
SCANS = 0
ROW_SCANS = SCANS + MAX_STEP_SEQUENCES * SCAN_FIELDS
SEGMENTS = ROW_SCANS + MAX_STEP_TOKENS
SIZE = SEGMENTS + 2 * MAX_SEGMENTS


class StateTables:
    """A scan takes one chunk's state through its rows, a segment at a time. The tables are:

    scans: (first row, slot that it begins from, first segment, segments). One that pads a graph has no segments.
    row_scans: the scan of each row
    segments: (row before which it ends, slot in which the state is then saved). It may have no rows.
    """

    def __init__(self, device: Device, steps_in_flight: int) -> None:
        self._staging = StagingBuffers(device, steps_in_flight, (SIZE,), "int32")
        self._buffer = device.allocate((SIZE,), "int32")
        self._views = lru_cache(maxsize=64)(partial(_views, self._buffer))

    def upload(self, step: Step, size: int | None) -> Array:
        """Given a `size`, it pads the rows and the scans to that many."""
        scans: list[int] = []
        row_scans: list[int] = []
        segments: list[int] = []
        for number, chunk in enumerate(step.chunks):
            first_row = len(row_scans)
            access = chunk.states or StateAccess(NO_STATE, [(chunk.end, NO_STATE)])
            scans += first_row, access.source, len(segments) // 2, len(access.saves)
            row_scans += [number] * len(chunk.tokens)
            for position, slot in access.saves:
                segments += first_row + position - chunk.start, slot
        if size is not None:
            scans += [0] * (size * SCAN_FIELDS - len(scans))
            row_scans += [0] * (size - len(row_scans))

        array = self._staging.next_array()
        for start, values in ((SCANS, scans), (ROW_SCANS, row_scans), (SEGMENTS, segments)):
            struct.pack_into(f"{len(values)}i", array.data, 4 * start, *values)
        self._staging.upload(self._buffer, SEGMENTS + len(segments))
        return self._views(len(scans) // SCAN_FIELDS, len(row_scans))


def _views(buffer: Tensor, scans: int, rows: int) -> Array:
    tables = [
        tensor_view(buffer, (scans, SCAN_FIELDS), SCANS, "int32"),
        tensor_view(buffer, (rows,), ROW_SCANS, "int32"),
        tensor_view(buffer, (MAX_SEGMENTS, 2), SEGMENTS, "int32"),
    ]
    return Array(tables)
