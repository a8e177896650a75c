"""The float types of activations. Those of 16 bits are kept in pairs, as the 32-bit words that tensor cores take."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.ir import Buffer, Expr, let, local, store

QUAD = 4  # adjacent values that a thread of a row-wise kernel takes at once


@dataclass(frozen=True)
class Floats:
    """A tensor of them is [row, word]. These conversions need no tensor cores."""

    kind: str

    @property
    def per_word(self) -> int:
        return 1 if self.kind == "float32" else 2

    @property
    def dtype(self) -> str:
        return "float32" if self.kind == "float32" else "int32"

    def bits(self, value: Expr) -> Expr:
        """The nearest value of this type, in the low bits of a word."""
        if self.kind == "float16":
            return T.Cast("int32", T.reinterpret("uint16", let(T.Cast("float16", value))))
        bits = let(T.reinterpret("int32", let(value)))
        if self.kind == "float32":
            return bits
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        # Rounding would carry a NaN over into zero.
        return T.Select((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, nearest_even & 0xFFFF)

    def value(self, word: Expr, part: Expr = 0) -> Expr:
        """The float that fills a word, or its low or high half."""
        shifted = word if self.kind == "float32" else word >> T.Cast("int32", part * 16)
        if self.kind == "float16":
            return T.Cast("float32", T.reinterpret("float16", let(T.Cast("uint16", shifted))))
        return T.reinterpret("float32", let(shifted if self.kind == "float32" else shifted << 16))

    def rounded(self, value: Expr) -> Expr:
        return self.value(self.bits(value))

    def read(self, buffer: Buffer, row: Expr, column: Expr) -> Expr:
        return buffer[row, column] if self.kind == "float32" else self.value(buffer[row, column // 2], column % 2)

    def read_quad(self, first: Expr) -> list[Expr]:
        """`first` is the element at which the values begin."""
        words = local(QUAD // self.per_word, dtype="int32")
        ptx.move(words[0], first, QUAD // self.per_word)
        return [let(self.value(words[n // self.per_word], n % self.per_word)) for n in range(QUAD)]

    def write(self, first: Expr, values: Sequence[Expr]) -> None:
        count = len(values) // self.per_word
        words = local(count, dtype="int32")
        for n in range(count):
            low, *high = map(self.bits, values[n * self.per_word : (n + 1) * self.per_word])
            store(words, [n], low | high[0] << 16 if high else low)
        ptx.move(first, words[0], count)


FLOAT32, FLOAT16, BFLOAT16 = (Floats(kind) for kind in ("float32", "float16", "bfloat16"))
