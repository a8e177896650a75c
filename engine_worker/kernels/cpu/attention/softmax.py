"""Attention's one recurrence. Each key block gives a query a partial result, and those are merged in order.

A partial result is a row of floats: the weighted sums of the values, the lanes of the weights' total, and the peak
in every lane. The sums and the total are relative to 2^peak. It depends on no other block, so any task can make it.
"""

from collections.abc import Callable

from tvm.tirx.script import builder as T

from engine_worker.constants import PAGE
from engine_worker.kernels.cpu.attention.products import BLOCK_KEYS, KeyBlock, Products
from engine_worker.kernels.cpu.vectors import Sums, exp2, fma, fold, lanes, scratch, splat
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import LOG2_E, MASKED, Expr, let, loop, store, when

WHOLE = lanes(0, PAGE)


def partial_size(heads: Heads) -> int:
    return heads.value_size + 2 * PAGE


class BlockSoftmax:
    """Takes tiles of a task's queries through key blocks."""

    def __init__(self, products: Products) -> None:
        self._products = products
        self._heads = products.heads
        self._positions = scratch(products.most_queries, dtype="int32")
        self._scores = scratch(products.processor.attention_height, BLOCK_KEYS)
        self.partials = scratch(products.processor.attention_height, partial_size(self._heads))  # of the last tile

    def set_query(self, query: Expr, vectors: list[Expr], position: Expr) -> None:
        self._products.set_query(query, vectors)
        store(self._positions, [query], T.Cast("int32", position))

    def run_tile(self, block: KeyBlock, first: Expr, count: int) -> None:
        self._products.score(block, first, count, self._scores)
        self._mask(block, first, count)
        self._weigh(block, count)
        self._products.sum_values(block, count, self.partials)

    def _mask(self, block: KeyBlock, first: Expr, count: int) -> None:
        """A window may mask a whole key block for a query. What it sums there counts for exactly 0 beside the next."""

        def mask(q: Expr, page: Expr, is_masked: Callable[[Expr], Expr]) -> None:
            at = (q, lanes(page * PAGE, PAGE))
            first_age = self._positions[first + q] - T.Cast("int32", (block.first_page + page) * PAGE)
            ages = splat(first_age, PAGE) - T.ramp(0, 1, PAGE)
            store(self._scores, at, T.Select(is_masked(ages), splat(MASKED, PAGE), self._scores[at]))

        run = block.run
        with when(block.first_page + block.pages > run.last_page), loop(count) as q:
            mask(q, block.pages - 1, lambda ages: ages < splat(0, PAGE))
        if window := self._heads.window:
            is_cut = block.first_page * PAGE + window < run.position + run.rows
            with when(is_cut), loop(count) as q, loop(block.pages) as page:
                mask(q, page, lambda ages: ages >= splat(window, PAGE))

    def _weigh(self, block: KeyBlock, count: int) -> None:
        totals, peaks = (lanes(self._heads.value_size + n * PAGE, PAGE) for n in range(2))
        highest = Sums([[splat(MASKED, PAGE)] * count])
        with loop(block.pages) as page:
            for q in range(count):
                highest[0, q] = T.max(highest[0, q], self._scores[q, lanes(page * PAGE, PAGE)])
        for q in range(count):
            store(self.partials, [q, peaks], splat(fold(T.max, highest[0, q]), PAGE))
        with loop(count) as q:
            peak, total = let(self.partials[q, peaks]), Sums([[splat(0.0, PAGE)]])
            with loop(block.pages) as page:
                weights, units = self._products.weigh(q, page, self._scores[q, lanes(page * PAGE, PAGE)] - peak)
                total[0, 0] = fma(weights, units, total[0, 0])
            store(self.partials, [q, totals], total[0, 0])
            store(self.partials, [q, peaks], peak - splat(float(self._products.weight_bits), PAGE))


class RunningSoftmax:
    """The merged partial results of some queries, for `width` of the values' dimensions."""

    def __init__(self, heads: Heads, queries: int, width: int, first_dimension: Expr = 0) -> None:
        self._width = width
        self._first_dimension = first_dimension
        self._value_size = heads.value_size
        self._sums = scratch(queries, width)
        self._totals = scratch(queries, PAGE)
        self._peaks = scratch(queries, PAGE)

    def begin(self, query: Expr, sink: Expr | None) -> None:
        store(self._sums, [query, lanes(0, self._width)], splat(0.0, self._width))
        store(self._totals, [query, WHOLE], splat(0.0, PAGE))
        store(self._peaks, [query, WHOLE], splat(MASKED if sink is None else sink * T.float32(LOG2_E), PAGE))
        if sink is not None:
            store(self._totals, [query, 0], T.float32(1))

    def merge(self, query: Expr, partial: Callable[[Expr], Expr]) -> None:
        """`partial` reads the PAGE floats from an offset."""
        own, other = let(self._peaks[query, WHOLE]), let(partial(self._value_size + PAGE))
        is_higher, lesser = other > own, let(exp2(-T.abs(other - own)))
        decay = let(T.Select(is_higher, lesser, splat(1.0, PAGE)))
        share = let(T.Select(is_higher, splat(1.0, PAGE), lesser))
        store(self._peaks, [query, WHOLE], T.Select(is_higher, other, own))
        store(self._totals, [query, WHOLE], fma(partial(self._value_size), share, self._totals[query, WHOLE] * decay))
        with loop(self._width // PAGE) as part:
            at = query, lanes(part * PAGE, PAGE)
            store(self._sums, at, fma(partial(self._first_dimension + part * PAGE), share, self._sums[at] * decay))

    def finish(self, query: Expr, write: Callable[[Expr, Expr], None]) -> None:
        """Calls `write(first dimension, vector)` for the result."""
        total = let(splat(fold(lambda a, b: a + b, self._totals[query, WHOLE]), PAGE))
        with loop(self._width // PAGE) as part:
            write(self._first_dimension + part * PAGE, let(self._sums[query, lanes(part * PAGE, PAGE)] / total))
