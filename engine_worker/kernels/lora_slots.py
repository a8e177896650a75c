"""Where a shard keeps LoRA adapters: for each matrix, a few tensors with a slot for every adapter. It needs no TVM.

A matrix may stack several of the checkpoint's, such as Q, K and V. Each is a part, with factors of its own. A part's
update is `up @ diag(scales) @ down`. Ranks come in blocks, and a block whose first scale is 0 is never read, so an
adapter costs only its own rank and modules.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from engine_worker.config import EngineConfig
from engine_worker.constants import GROUP, RANK_BLOCK, TILE
from engine_worker.kernels.parameters import Matrix

WINDOW = 96  # a step's rows are grouped by adapter within each so many, which is what a CPU's matmul takes at once

Factors = tuple[np.ndarray, np.ndarray]  # [rank, inputs] and [outputs, rank], whose product is added to a matrix


@dataclass(frozen=True)
class LoraLimits:
    slots: int
    blocks: int  # of ranks

    @classmethod
    def of(cls, config: EngineConfig) -> Self | None:
        return cls(config.max_loras, -(-config.max_lora_rank // RANK_BLOCK)) if config.enable_lora else None


@dataclass(frozen=True, eq=False)
class SlotTensor:
    shape: tuple[int, ...]  # the slot comes first
    dtype: str

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class LoraSlots:
    matrix: Matrix
    limits: LoraLimits

    @cached_property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.matrix.slices))

    @cached_property
    def tiles(self) -> list[tuple[int, int]]:
        """For each tile of outputs, its part, and its first row in the checkpoint's matrix."""
        by_slice = [[(self.parts.index(each.name), row) for row in each.rows[::TILE]] for each in self.matrix.slices]
        if self.matrix.is_interleaved:
            return [tile for pair in zip(*by_slice, strict=True) for tile in pair]
        return [tile for tiles in by_slice for tile in tiles]

    @cached_property
    def tensors(self) -> tuple[SlotTensor, SlotTensor, SlotTensor]:
        """`down`, `scales` and `up`."""
        slots, blocks, parts = self.limits.slots, self.limits.blocks, len(self.parts)
        tiles, groups, _ = self.matrix.shape
        # Beside quantized weights, eight bits add almost no error, and a step has half as much to read.
        dtype = "float16" if isinstance(self.matrix.format.type, str) else "int8"
        return (
            SlotTensor((slots, blocks, parts, groups * GROUP, RANK_BLOCK), dtype),
            SlotTensor((slots, blocks, parts, RANK_BLOCK), "float32"),
            SlotTensor((slots, blocks, tiles, RANK_BLOCK, TILE), dtype),
        )

    @property
    def bytes(self) -> int:
        return self.limits.slots * sum(each.slot_bytes for each in self.tensors)
