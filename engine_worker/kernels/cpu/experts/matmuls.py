"""The two grouped matmuls. A tile of an expert's weights is read once, for all the rows that chose it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from engine_worker.constants import MAX_STEP_TOKENS, TILE
from engine_worker.kernels.activations import clamped, sigmoid_argument
from engine_worker.kernels.cpu.formats import Format
from engine_worker.kernels.cpu.matmul import BAND, Band, Nonlinearity
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import fma, lanes, parallel, scratch, splat, times_sigmoid
from engine_worker.kernels.experts import Item, item_count
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, loop, store

WHOLE = lanes(0, TILE)


def experts_up(
    processor: Processor,
    format: Format,
    nonlinearity: Nonlinearity,
    limit: float | None,
    top_k: int,
    members: Buffer,
    work: Buffer,
    inputs: Buffer,
    matrix: Buffer,
    *rest: Buffer,
) -> None:
    """`rest` is any bias, and then the hidden rows, one for each choice."""
    *bias, hidden = rest
    groups = int(hidden.shape[1])
    with parallel(item_count(work) * groups) as task:
        item, group = Item.at(work, task // groups), let(task % groups)
        tile = let(2 * (item.expert * groups + group))
        products = scratch(2, BAND, TILE)
        with _bands(item, members) as (choice, height):
            band = Band(processor, format, inputs, matrix, lambda n: let(choice(n) // top_k), height)
            with loop(2) as part:
                band.multiply(tile + part, tile + part + 1, products, part)
            with loop(height) as n:
                gate, up = (_plus(products[part, n, WHOLE], bias, tile + part) for part in range(2))
                gate, up = clamped(gate, up, limit)
                value = times_sigmoid(gate, sigmoid_argument(nonlinearity.activation, gate)) * up
                nonlinearity.prepares_for.store_input(value, hidden, choice(n), group)


def experts_down(
    processor: Processor,
    format: Format,
    scale: float,
    has_shared: bool,
    members: Buffer,
    work: Buffer,
    weights: Buffer,
    hidden: Buffer,
    matrix: Buffer,
    *rest: Buffer,
) -> None:
    """`rest` is any shared expert's result, any bias, any residual, and the output.

    A task takes one tile of the output through the experts in order, so their terms are never stored.
    """
    shared, (*addends, out) = rest[:has_shared], rest[has_shared:]
    bias, residual = ([each for each in addends if len(each.shape) == axes] for axes in (1, 2))
    rows, tiles, top_k = out.shape[0], int(out.shape[1]) // TILE, int(weights.shape[1]) - 1
    with parallel(tiles) as tile:
        columns = lanes(tile * TILE, TILE)
        totals, products = scratch(MAX_STEP_TOKENS, TILE), scratch(1, BAND, TILE)
        with loop(rows) as row:
            start = shared[0][row, columns] * splat(weights[row, top_k], TILE) if shared else splat(0.0, TILE)
            store(totals, [row, WHOLE], start)
        with loop(items := item_count(work)) as number:
            item = Item.at(work, number)
            own_tile = let(item.expert * tiles + tile)
            next_tile = let(Item.at(work, (number + 1) % items).expert * tiles + tile + (number + 1) // items)
            with _bands(item, members) as (choice, height):
                Band(processor, format, hidden, matrix, choice, height).multiply(own_tile, next_tile, products, 0)
                with loop(height) as n:
                    own = choice(n)
                    row, term = let(own // top_k), _plus(products[0, n, WHOLE], bias, own_tile)
                    store(totals, [row, WHOLE], fma(term, splat(weights[row, own % top_k], TILE), totals[row, WHOLE]))
        with loop(rows) as row:
            value = let(totals[row, WHOLE] * splat(float(scale), TILE))
            store(out, [row, columns], residual[0][row, columns] + value if residual else value)


@contextmanager
def _bands(item: Item, members: Buffer) -> Iterator[tuple[Callable[[Expr], Expr], Expr]]:
    """Loops over an item's bands. Yields a function for the choice of a band's nth row, and its height."""
    with loop(ceil_div(item.size, BAND)) as band:
        yield lambda n: item.choice(members, band * BAND + n), let(T.min(item.size - band * BAND, index(BAND)))


def _plus(products: Expr, bias: list[Buffer], tile: Expr) -> Expr:
    return let(products + bias[0][lanes(tile * TILE, TILE)] if bias else products)
