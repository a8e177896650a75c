"""Cuts and packs a shard's part of a LoRA adapter, and copies it into a slot on the device."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from engine_worker.constants import RANK_BLOCK, TILE
from engine_worker.devices.device import Device
from engine_worker.kernels.lora_slots import Factors, LoraSlots
from engine_worker.runtime import copy_into, tensor_view

LARGEST_LEVEL = 127


class AdapterWeights:
    """The slots never move, so a captured graph finds whichever adapters they hold."""

    def __init__(self, slots: Sequence[LoraSlots], device: Device) -> None:
        self._layouts = [tensor for each in slots for tensor in each.tensors]
        self.tensors = [device.allocate(each.shape, each.dtype) for each in self._layouts]

    def load(self, slot: int, packed: bytes) -> None:
        content = np.frombuffer(packed, np.uint8)
        for layout, tensor in zip(self._layouts, self.tensors, strict=True):
            size = layout.slot_bytes
            copy_into(tensor_view(tensor, (size,), slot * size // 4, "uint8"), content[:size])
            content = content[size:]


def pack(slots: Sequence[LoraSlots], factors: Mapping[str, Factors]) -> bytes:
    """What `load` takes. `factors` are by the names of the checkpoint's matrices."""
    return b"".join(array.tobytes() for each in slots for array in _one_slot(each, factors))


def _one_slot(slots: LoraSlots, factors: Mapping[str, Factors]) -> Iterator[np.ndarray]:
    down, scales, up = (np.zeros(each.shape[1:], each.dtype) for each in slots.tensors)
    columns = slots.matrix.slices[0].columns
    for part, name in enumerate(slots.parts):
        if name not in factors:
            continue
        a, b = factors[name]
        tiles = [number for number, (owner, _) in enumerate(slots.tiles) if owner == part]
        rows = np.add.outer([slots.tiles[number][1] for number in tiles], range(TILE)).ravel()
        a, a_scales = _levels(_columns_of(a, np.array(columns)), down.dtype)
        b, b_scales = _levels(_columns_of(b.T, rows), up.dtype)
        # A scale of 0 would mark its whole block as unused.
        both = np.maximum(a_scales * b_scales, np.finfo(np.float32).tiny)
        for block, first in enumerate(range(0, len(a), RANK_BLOCK)):
            ranks = slice(first, first + RANK_BLOCK)
            count = len(both[ranks])
            down[block, part, :, :count] = a[ranks].T
            scales[block, part, :count] = both[ranks]
            up[block, tiles, :count] = b[ranks].reshape(count, -1, TILE).swapaxes(0, 1)
    yield from (down, scales, up)


def _columns_of(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Those past the end are zeros."""
    return values.take(columns, axis=1, mode="clip") * (columns < values.shape[1])


def _levels(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Gives each rank a scale, so that small weights keep their precision in a narrow type."""
    scales = np.abs(values).max(axis=1) / np.float32(LARGEST_LEVEL)
    levels = values / np.maximum(scales, np.finfo(np.float32).tiny)[:, None]
    return (np.rint(levels) if dtype == np.int8 else levels).astype(dtype), scales
