"""How kernels read each format of weights. `GpuWeightFormat` describes the layouts.

Codes are widened to bfloat16 in registers, so every format is summed by the same chain of instructions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, NamedTuple

import numpy as np
from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, STRIP
from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.floats import BFLOAT16, FLOAT16, Floats
from engine_worker.kernels.gpu.threads import WARP, fma, unrolled
from engine_worker.kernels.ir import Buffer, Expr, let, local, store
from engine_worker.quantization.code_types import INT8, CodeType
from engine_worker.quantization.formats import GpuWeightFormat, WeightType

FRAGMENT_WORDS = 8  # of each row of activations that one `mma` takes
REGISTERS = 4  # of weights that a lane holds for one `mma`


@dataclass(frozen=True)
class Format(ABC):
    type: WeightType
    floats: Floats  # of the activations that it is multiplied with

    @property
    def words(self) -> int:
        """Of one strip's weights for one group."""
        return GpuWeightFormat(self.type).block[0] // 2

    @property
    def input_words(self) -> int:
        """Of one row's activations for one group."""
        return GROUP // self.floats.per_word

    @property
    def fragments(self) -> int:
        return self.input_words // FRAGMENT_WORDS

    def word(self, matrix: Buffer, strip: Expr, at: Expr) -> Expr:
        return matrix[strip // 2, 0, strip % 2 * matrix.shape[1] * self.words + at]

    def weight(self, matrix: Buffer, strip: Expr, output: Expr, group: Expr, position: Expr) -> Expr:
        """One weight, with the value that the tensor cores get, for kernels that do not use them."""
        word, half = position // self.floats.per_word, position % self.floats.per_word
        place = _Place(word // FRAGMENT_WORDS, output % 8 * 4 + word % 4, word % 8 // 4 * 2 + output // 8, half)
        return self._weight(lambda at: let(self.word(matrix, strip, group * self.words + at)), place)

    @abstractmethod
    def _weight(self, word: Callable[[Expr], Expr], place: "_Place") -> Expr: ...

    @abstractmethod
    def load_fragments(self, shared: Buffer, start: Expr, lane: Expr) -> Buffer:
        """This lane's [fragment, register] of the strip's group that begins at `start`."""


class _Place(NamedTuple):
    fragment: Expr
    lane: Expr
    register: Expr
    half: Expr


def format_for(kind: WeightType) -> Format:
    if isinstance(kind, str):
        return _FloatWeights(kind, Floats(kind))
    # bfloat16 has float32's range, which some models' activations need.
    return (_Bytes if kind == INT8 else _E2m1 if kind.is_e2m1 else _Nibbles)(kind, BFLOAT16)


class _FloatWeights(Format):
    def _weight(self, word: Callable[[Expr], Expr], place: _Place) -> Expr:
        return self.floats.value(word((place.fragment * WARP + place.lane) * REGISTERS + place.register), place.half)

    def load_fragments(self, shared: Buffer, start: Expr, lane: Expr) -> Buffer:
        fragments = local(self.fragments, REGISTERS, dtype="int32")
        with unrolled(self.fragments) as n:
            ptx.move(fragments[n, 0], shared[start + (n * WARP + lane) * REGISTERS], REGISTERS)
        return fragments


class _Codes(Format):
    type: CodeType
    lane_words: ClassVar[int]

    @abstractmethod
    def _widener(self, word: Callable[[Expr], Expr], lane: Expr, codes: Buffer) -> Callable[[int, int], Expr]:
        """Gives the lane's word of two bfloat16s for a fragment and a register."""

    def _scale(self, word: Callable[[Expr], Expr], lane: Expr, register: Expr, start: int = 0) -> Expr:
        return let(FLOAT16.value(word(STRIP * self.type.bits + start + lane // 4), register % 2))

    def load_fragments(self, shared: Buffer, start: Expr, lane: Expr) -> Buffer:
        codes = local(self.lane_words, dtype="int32")
        ptx.move(codes[0], shared[start + lane * self.lane_words], self.lane_words)
        widen = self._widener(lambda at: shared[start + at], lane, codes)
        fragments = local(self.fragments, REGISTERS, dtype="int32")
        for n, register in product(range(self.fragments), range(REGISTERS)):
            store(fragments, [n, register], widen(n, register))
        return fragments


class _Bytes(_Codes):
    lane_words = 4

    def _weight(self, word: Callable[[Expr], Expr], place: _Place) -> Expr:
        codes = word(place.lane * 4 + place.fragment * 2 + place.register // 2)
        code = (codes >> T.Cast("int32", (place.register % 2 * 2 + place.half) * 8)) & 0xFF
        scale = self._scale(word, place.lane, place.register)
        return BFLOAT16.rounded(T.Cast("float32", code - self.type.zero_point) * scale)

    def _widener(self, word: Callable[[Expr], Expr], lane: Expr, codes: Buffer) -> Callable[[int, int], Expr]:
        scales = [self._scale(word, lane, register) for register in range(2)]

        def widen(fragment: int, register: int) -> Expr:
            # As the second byte of the float 32768, a code adds itself to it. The FMA is exact, so only `pack` rounds.
            four, scale = codes[fragment * 2 + register // 2], scales[register % 2]
            first = register % 2 * 2
            offset = scale * T.float32(-32768 - self.type.zero_point)
            shifted = (ptx.permute_bytes(four, T.int32(0x47000000), 0x7604 | byte << 4) for byte in (first, first + 1))
            return ptx.pack("bfloat16", *(fma(T.reinterpret("float32", each), scale, offset) for each in shifted))

        return widen


class _Nibbles(_Codes):
    """Codes of four or five bits. A weight is its level times a scale plus a shift, which are bfloat16s."""

    lane_words = 2

    def _weight(self, word: Callable[[Expr], Expr], place: _Place) -> Expr:
        code = (word(place.lane * 2 + place.fragment) >> T.Cast("int32", (place.half * 4 + place.register) * 4)) & 0xF
        if self.type.bits == 5:
            bit = place.half * 16 + place.fragment * REGISTERS + place.register
            code |= ((self._fifth_bits(word, place.lane) >> T.Cast("int32", bit)) & 1) << 4
        scale = BFLOAT16.rounded(self._scale(word, place.lane, place.register))
        weight = T.Cast("float32", self._level(let(code))) * scale
        if self.type.has_offsets:
            weight += BFLOAT16.rounded(self._shift(word, place.lane, place.register))
        return BFLOAT16.rounded(weight)

    def _widener(self, word: Callable[[Expr], Expr], lane: Expr, codes: Buffer) -> Callable[[int, int], Expr]:
        scales = [_pair(self._scale(word, lane, register)) for register in range(2)]
        shifts = [_pair(self._shift(word, lane, n)) if self.type.has_offsets else _twice(0) for n in range(2)]
        fifths = self._fifth_bits(word, lane) if self.type.bits == 5 else None

        def widen(fragment: int, register: int) -> Expr:
            pair = (codes[fragment] >> 4 * register) & 0x000F000F
            if fifths is not None:
                pair |= ((fifths >> fragment * REGISTERS + register) & 0x00010001) << 4
            return ptx.fma_bfloat16_pairs(self._levels(pair), scales[register % 2], shifts[register % 2])

        return widen

    def _level(self, code: Expr) -> Expr:
        return code - self.type.zero_point

    def _levels(self, pair: Expr) -> Expr:
        # As the low bits of the bfloat16 128, a code adds itself to it. sm_80 has no bfloat16 arithmetic but the FMA.
        return ptx.fma_bfloat16_pairs(pair | _twice(128), _twice(1), _twice(-128 - self.type.zero_point))

    def _fifth_bits(self, word: Callable[[Expr], Expr], lane: Expr) -> Expr:
        """The lane's own are in the low byte of each half."""
        return let(word(WARP * self.lane_words + lane // 2) >> T.Cast("int32", lane % 2 * 8))

    def _shift(self, word: Callable[[Expr], Expr], lane: Expr, register: Expr) -> Expr:
        offset = self._scale(word, lane, register, start=STRIP // 2)
        return let(offset * BFLOAT16.rounded(self._scale(word, lane, register)))


class _E2m1(_Nibbles):
    def _level(self, code: Expr) -> Expr:
        bits = let(code & 7)
        size = T.max(bits, T.max(2 * bits - 4, 4 * bits - 16))
        return T.Select(code < 8, size, -size)

    def _levels(self, pair: Expr) -> Expr:
        # Moved to the same fields of a bfloat16, a code's bits stand for its level divided by 2^127.
        tiny = (pair & 0x00070007) << 6 | (pair & 0x00080008) << 12
        return ptx.fma_bfloat16_pairs(tiny, _twice(2.0**127), _twice(0))


def _pair(value: Expr) -> Expr:
    return ptx.pack("bfloat16", value, value)


def _twice(value: float) -> Expr:
    """A word of two bfloat16s."""
    return T.int32(np.array([value, value], "bfloat16").view(np.int32).item())
