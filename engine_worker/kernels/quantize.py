"""Turns float weights into unsigned codes, with a float16 scale for each group.

A weight is `(code - zero_point(bits)) * scale`. A group that is not finite gets a scale that is not finite, which
fails only the requests that read it.
"""

import numpy as np

from engine_worker.models.layout import GROUP


def zero_point(bits: int) -> int:
    return 1 << (bits - 1)


def quantize(matrix: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes [outputs, groups, GROUP] and scales [outputs, groups]."""
    groups = matrix.reshape(len(matrix), -1, GROUP)
    with np.errstate(all="ignore"):
        levels, scales = {8: _eight_bits, 4: _four_bits}[bits](groups)
        return (levels + zero_point(bits)).astype(np.uint8), scales.astype(np.float16)


def _eight_bits(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # -128 is left out, so that kernels can flip a level's sign.
    scales = (np.abs(groups).max(axis=-1) / 127).astype(np.float16)
    return _nearest_levels(groups, scales).clip(-127, 127), scales


def _four_bits(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # The scale takes the sign that puts the largest weight on -8, so all 16 levels are of use.
    low, high = groups.min(axis=-1), groups.max(axis=-1)
    levels = _nearest_levels(groups, np.where(-low > high, low, high) / -8).clip(-8, 7)
    # Given those levels, the scale with the least squared error.
    return levels, np.vecdot(groups, levels) / np.maximum(np.vecdot(levels, levels), 1)


def _nearest_levels(groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.rint(groups / np.where(scales == 0, 1, scales).astype(np.float32)[..., None])
