"""Splits each tile's weight blocks over several planes of memory.

A core reads memory faster as eight streams than as one, because the hardware prefetches for each. A weight block is
made of slices, which are read in turn. Slice n goes to plane n % 8, after the slices of the earlier groups. The rest
of the weight block (its tail, which holds any scales) goes to one more plane.
"""

from dataclasses import dataclass

import numpy as np

MOST_PLANES = 8


@dataclass(frozen=True)
class Planes:
    """Sizes are in elements of the matrix."""

    slices: int
    slice_size: int
    tail_size: int = 0
    most_planes: int = MOST_PLANES

    @property
    def block_size(self) -> int:
        return self.slices * self.slice_size + self.tail_size

    @property
    def count(self) -> int:
        return min(self.slices, self.most_planes)

    def arrange(self, blocks: np.ndarray) -> np.ndarray:
        tiles, groups, _ = blocks.shape
        slices, tails = np.split(blocks, [self.slices * self.slice_size], axis=2)
        planes = slices.reshape(tiles, groups, -1, self.count, self.slice_size).transpose(0, 3, 1, 2, 4)
        return np.concatenate([part.reshape(tiles, -1) for part in (planes, tails)], axis=1).reshape(blocks.shape)
