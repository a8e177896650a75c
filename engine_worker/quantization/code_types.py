"""The kinds of small integer that weights are held in."""

from dataclasses import dataclass

import numpy as np

# The four-bit floats of MXFP4, doubled to make them whole. A code's highest bit is its sign.
E2M1_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
_E2M1_CODES = np.zeros(256, np.uint8)
_E2M1_CODES[E2M1_LEVELS.view(np.uint8)[::-1]] = range(15, -1, -1)  # backwards, so that zero has no sign


@dataclass(frozen=True)
class CodeType:
    """A weight is `(level + offset) * scale`. Each group has a float16 scale, and maybe a float16 offset."""

    bits: int
    has_offsets: bool = False
    is_e2m1: bool = False

    def __str__(self) -> str:
        return "e2m1" if self.is_e2m1 else f"int{self.bits}{'+offset' * self.has_offsets}"

    @property
    def level_bits(self) -> int:
        return self.bits + self.is_e2m1

    @property
    def zero_point(self) -> int:
        """What is added to a level to make it unsigned."""
        return 1 << (self.level_bits - 1)

    @property
    def group_floats(self) -> int:
        return 1 + self.has_offsets

    def holds(self, other: "CodeType") -> bool:
        """Whether it has every weight that the other has."""
        if self.is_e2m1:
            return other.is_e2m1
        return self.bits >= other.level_bits and self.has_offsets >= other.has_offsets

    def codes(self, levels: np.ndarray) -> np.ndarray:
        unsigned = levels.view(np.uint8)
        return _E2M1_CODES[unsigned] if self.is_e2m1 else unsigned + np.uint8(self.zero_point)

    def levels(self, codes: np.ndarray) -> np.ndarray:
        return E2M1_LEVELS[codes] if self.is_e2m1 else (codes - np.uint8(self.zero_point)).view(np.int8)


INT4, INT5, INT8 = CodeType(4), CodeType(5), CodeType(8)
INT4_OFFSET, INT5_OFFSET = CodeType(4, has_offsets=True), CodeType(5, has_offsets=True)
E2M1 = CodeType(4, is_e2m1=True)
CODE_TYPES = (INT4, E2M1, INT4_OFFSET, INT5, INT5_OFFSET, INT8)  # those that kernels read, smallest first


def common_type(kinds: set[CodeType]) -> CodeType:
    """The smallest that holds them all. If none does, eight bits come closest."""
    return next((each for each in CODE_TYPES if all(map(each.holds, kinds))), INT8)
