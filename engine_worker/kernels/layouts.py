"""How kernels find things in memory: weight blocks, quantized activations, KV pages and a step's runs.

A cache is [page, KV head, keys or values, PAGE * head size]. Keys lie as [dimension, token], so a score is summed
within one lane; values lie as [token, dimension]. A cache of latents has only keys.
`cpu/attention/integers.py` describes a cache of integers.
`quantization/formats.py` has the layout of weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, PAGE, RUN_FIELDS
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import Buffer, Expr, index, let

KEYS, VALUES = 0, 1

# A group of quantized activations is ten 32-bit words: eight quads of int8, the scale, and the offset that
# cancels the zero point of the weights' codes.
QUADS = GROUP // 4
INPUT_SCALE, INPUT_OFFSET = QUADS, QUADS + 1
QUANTIZED_INPUT = (QUADS + 2, "int32")


@dataclass(eq=False)
class WeightBlock:
    """One tile's weights for one group of inputs."""

    matrix: Buffer
    tile: Expr
    group: Expr

    def __getitem__(self, at: Expr) -> Expr:
        return self.matrix[self.tile, self.group, at]


class Run:
    """The rows of one sequence that fall in one page, and one KV head."""

    def __init__(self, runs: Buffer, page_table: Buffer, number: Expr, head: Expr) -> None:
        self.head = let(head)
        number = let(number)
        fields = (let(index(runs[number, n])) for n in range(RUN_FIELDS))
        self.first_row, self.rows, self.position, self._table, self.cascade_size, self.shared_blocks = fields
        self.last_page = let(self.position // PAGE)
        self._page_table = page_table

    def page(self, number: Expr) -> Expr:
        """Where the sequence's page of this number is in the cache."""
        return let(index(self._page_table[self._table + number]))

    def query_heads(self, heads: Heads) -> tuple[Expr, Expr]:
        """The first query head that reads this KV head, and how many do."""
        firsts = tuple(accumulate(heads.queries_per_kv[:-1], initial=0))
        return look_up(firsts, self.head), look_up(heads.queries_per_kv, self.head)


def look_up(table: Sequence[int], at: Expr) -> Expr:
    value = index(table[0])
    for position, entry in enumerate(table[1:], start=1):
        value = T.Select(at >= position, index(entry), value)
    return let(value)
