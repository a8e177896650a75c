"""Lays out which adapter each row of a step has, in one buffer at a fixed address."""

import struct
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial

from tvm_ffi import Array, Tensor

from engine_worker.constants import ADAPTER_BAND, BAND_FIELDS, MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, NO_ADAPTER
from engine_worker.devices.device import Device
from engine_worker.devices.staging import StagingBuffers
from engine_worker.kernels.lora_slots import WINDOW
from engine_worker.runtime import tensor_view
from engine_worker.scheduling.step import Step

# Where each table begins, in 32-bit words.
LOGIT_BANDS = 0
BANDS = LOGIT_BANDS + MAX_STEP_SEQUENCES * BAND_FIELDS
SIZE = BANDS + MAX_STEP_TOKENS * BAND_FIELDS


class AdapterTables:
    """One table of bands for all the rows, and one for those that need logits.

    A table has an entry for each row, grouped by slot within each `WINDOW`:
    (row, slot, rows in the band that begins here or 0).
    """

    def __init__(self, device: Device, steps_in_flight: int) -> None:
        self._staging = StagingBuffers(device, steps_in_flight, (SIZE,), "int32")
        self._buffer = device.allocate((SIZE,), "int32")
        self._views = lru_cache(maxsize=64)(partial(_views, self._buffer))

    def upload(self, step: Step, rows: int, logit_rows: int) -> Array:
        """Rows that only pad the step have no adapter."""
        bands = _bands(tuple((chunk.adapter, len(chunk.tokens)) for chunk in step.chunks), rows)
        logit_bands = _bands(tuple((chunk.adapter, chunk.logit_rows) for chunk in step.chunks), logit_rows)
        array = self._staging.next_array()
        for start, values in ((BANDS, bands), (LOGIT_BANDS, logit_bands)):
            struct.pack_into(f"{len(values)}i", array.data, 4 * start, *values)
        self._staging.upload(self._buffer, BANDS + len(bands))
        return self._views(rows, logit_rows)


@lru_cache(maxsize=8)  # most steps need the last one's
def _bands(chunks: Iterable[tuple[int, int]], size: int) -> list[int]:
    """A chunk is its slot and its row count."""
    slots = [slot for slot, count in chunks for _ in range(count)]
    slots += [NO_ADAPTER] * (size - len(slots))
    table: list[int] = []
    for first in range(0, size, WINDOW):
        by_slot: dict[int, list[int]] = defaultdict(list)
        for row, slot in enumerate(slots[first : first + WINDOW], first):
            by_slot[slot].append(row)
        for slot, rows in by_slot.items():
            for number, row in enumerate(rows):
                table += row, slot, 0 if number % ADAPTER_BAND else min(ADAPTER_BAND, len(rows) - number)
    return table


def _views(buffer: Tensor, rows: int, logit_rows: int) -> Array:
    tables = (BANDS, rows), (LOGIT_BANDS, logit_rows)
    return Array([tensor_view(buffer, (size, BAND_FIELDS), start, "int32") for start, size in tables])
