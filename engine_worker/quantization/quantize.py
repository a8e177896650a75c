"""Turns float weights into small integers, with a float16 scale for each group.

A group that is not finite gets a scale that is not finite, which fails only the requests that read it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from engine_worker.constants import GROUP
from engine_worker.quantization.code_types import E2M1_LEVELS, CodeType

LARGEST_OFFSET = 2**15  # within float16's range
# Tries for how far above the lowest level a group's largest weight is put. More tries gain under 2% in squared error.
PEAK_SHIFTS = (0, -0.5, 0.75)


@dataclass(frozen=True)
class Quantized:
    """A weight is its level, plus any offset of its group, times its group's scale."""

    type: CodeType
    levels: np.ndarray  # int8 [outputs, groups, GROUP]
    scales: np.ndarray  # [outputs, groups]
    offsets: np.ndarray | None = None  # [outputs, groups], if the type has them

    def __len__(self) -> int:
        return len(self.levels)

    @classmethod
    def from_minimums(cls, kind: CodeType, codes: np.ndarray, scales: np.ndarray, minimums: np.ndarray) -> Self:
        """For weights that are `code * scale + minimum`."""
        # No offset reaches a minimum that lies this many steps from zero, but then the steps do not matter.
        is_flat = np.abs(scales) * LARGEST_OFFSET <= np.abs(minimums)
        offsets = np.where(is_flat, 1, kind.zero_point + minimums / np.where(is_flat, 1, scales))
        levels = np.where(is_flat[..., None], np.int8(0), kind.levels(codes))
        return cls(kind, levels, np.where(is_flat, minimums, scales), offsets)

    @property
    def group_floats(self) -> list[np.ndarray]:
        """The scales and any offsets, as they are held."""
        return [each.astype(np.float16, order="C") for each in (self.scales, self.offsets) if each is not None]

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Applies a change of the outputs or of the groups to each of its arrays."""
        offsets = None if self.offsets is None else change(self.offsets)
        return replace(self, levels=change(self.levels), scales=change(self.scales), offsets=offsets)


Weights = np.ndarray | Quantized


def quantize(weights: Weights, kind: CodeType) -> Quantized:
    """Weights that are already quantized are rounded again only if this type cannot hold them."""
    if isinstance(weights, Quantized) and kind.holds(weights.type):
        lacks_offsets = kind.has_offsets and weights.offsets is None
        return replace(weights, type=kind, offsets=np.zeros_like(weights.scales) if lacks_offsets else weights.offsets)
    groups = as_floats(weights).reshape(len(weights), -1, GROUP)
    with np.errstate(all="ignore"):
        if kind.has_offsets:
            return _from_least_to_greatest(groups, kind)
        rounded = _e2m1(groups) if kind.is_e2m1 else _eight_bits(groups) if kind.bits == 8 else _few_bits(groups, kind)
        return Quantized(kind, rounded[0].astype(np.int8), rounded[1].astype(np.float16))


def as_floats(weights: Weights) -> np.ndarray:
    if not isinstance(weights, Quantized):
        return weights
    steps = weights.levels if weights.offsets is None else weights.levels + weights.offsets[..., None].astype("f4")
    return (steps * weights.scales[..., None].astype(np.float32)).reshape(len(weights), steps.shape[1] * GROUP)


def _eight_bits(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = (np.abs(groups).max(axis=-1) / 127).astype(np.float16)
    return _nearest_levels(groups, scales).clip(-127, 127), scales


def _few_bits(groups: np.ndarray, kind: CodeType) -> tuple[np.ndarray, np.ndarray]:
    """Tries a few scales for each group, and keeps the levels that leave the least squared error."""
    low, high, half = groups.min(axis=-1), groups.max(axis=-1), kind.zero_point
    # The sign puts the largest weight at the lower end, which has one more level.
    peaks = np.where(-low > high, low, high)
    levels = np.stack([_nearest_levels(groups, peaks / (shift - half)) for shift in PEAK_SHIFTS])
    levels.clip(-half, half - 1, out=levels)
    # Given its levels, the best scale is `products / squares`. The error then falls as `products * scale` grows.
    products = _sums(groups * levels)
    scales = products / np.maximum(np.vecdot(levels, levels), 1)
    best = (np.argmax(products * scales, axis=0), *np.indices(peaks.shape, sparse=True))
    return levels[best], scales[best]


def _sums(groups: np.ndarray) -> np.ndarray:
    """By halving. BLAS has another order on each kind of processor, which shows unless the terms are whole."""
    while (half := groups.shape[-1] // 2) >= 1:
        groups = groups[..., :half] + groups[..., half:]
    return groups[..., 0]


def _e2m1(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    levels = np.unique(E2M1_LEVELS)
    scales = np.abs(groups).max(axis=-1) / levels[-1]
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, _in_steps(groups, scales))], scales


def _from_least_to_greatest(groups: np.ndarray, kind: CodeType) -> Quantized:
    low = groups.min(axis=-1)
    scales = (groups.max(axis=-1) - low) / (2**kind.bits - 1)
    codes = np.nan_to_num(_nearest_levels(groups - low[..., None], scales)).astype(np.uint8)
    return Quantized.from_minimums(kind, codes, scales, low)


def _nearest_levels(groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.rint(_in_steps(groups, scales))


def _in_steps(groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return groups / np.where(scales == 0, 1, scales).astype(np.float32)[..., None]
