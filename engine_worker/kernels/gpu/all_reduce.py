"""Sums the ranks' parts in rank order, whatever the row count. NCCL's own order would depend on the size.

Few rows take one exchange: every rank gathers all the parts, and sums them. Many rows take two, which send as many
bytes as a ring does: each rank gets the parts of its share of the rows, and then all gather the shares' sums. Both
ways round the sum to the parts' type, so they give the same bits. `distributed/nccl.py` does the exchanges.
"""

from collections.abc import Callable

from tvm.relax.frontend import nn

from engine_worker.constants import EXCHANGE_PARTS, GATHER_SUMS, GATHERED_ROWS, MAX_STEP_TOKENS
from engine_worker.coord import ShardCoord
from engine_worker.kernels import ir
from engine_worker.kernels.gpu.floats import FLOAT32, Floats
from engine_worker.kernels.gpu.rows import own_quads, threads_for
from engine_worker.kernels.gpu.threads import launch
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, in_order, when


def all_reduce(
    communicator: nn.Object, coord: ShardCoord, floats: Floats, part: nn.Tensor, residual: list[nn.Tensor]
) -> nn.Tensor:
    """The sum of every rank's `part`, plus the residual if there is one, in float32."""
    rows, words = part.shape
    share = ceil_div(rows if isinstance(rows, int) else MAX_STEP_TOKENS, coord.ranks)
    shape = coord.ranks * max(share, GATHERED_ROWS), words
    parts = ir.call_global(EXCHANGE_PARTS, [communicator, part], shape, part.dtype)
    own_sums = ir.call(sum_share, (floats, coord.rank, coord.ranks), [part, parts], (share, words), part.dtype)
    sums = ir.call_global(GATHER_SUMS, [communicator, part, own_sums], shape, part.dtype)
    return ir.call(add_sums, (floats, coord.ranks), [parts, sums, *residual], (rows, words * floats.per_word))


def sum_share(floats: Floats, rank: int, ranks: int, part: Buffer, parts: Buffer, out: Buffer) -> None:
    rows = part.shape[0]
    share = ceil_div(rows, ranks)
    width = int(part.shape[1]) * floats.per_word
    with when(rows > GATHERED_ROWS), launch(threads_for(width), share) as (thread, row):  # noqa: SIM117
        with when(rank * share + row < rows), own_quads(width, thread) as column:
            word = column // floats.per_word
            terms = [(part if other == rank else parts)[other * share + row, word] for other in range(ranks)]
            floats.write(out[row, word], _sums(floats, terms))


def add_sums(floats: Floats, ranks: int, parts: Buffer, sums: Buffer, *rest: Buffer) -> None:
    *addends, out = rest
    rows, width = out.shape

    def add(sums_at: Callable[[Expr, Expr], list[Expr]]) -> None:
        with launch(threads_for(width), rows) as (thread, row), own_quads(width, thread) as column:
            quads = [sums_at(row, column // floats.per_word), *(FLOAT32.read_quad(x[row, column]) for x in addends)]
            FLOAT32.write(out[row, column], [in_order(terms) for terms in zip(*quads, strict=True)])

    def sum_gathered(row: Expr, word: Expr) -> list[Expr]:
        return [*map(floats.rounded, _sums(floats, [parts[rank * rows + row, word] for rank in range(ranks)]))]

    with when(rows <= GATHERED_ROWS):
        add(sum_gathered)
    with when(rows > GATHERED_ROWS):
        add(lambda row, word: floats.read_quad(sums[row, word]))


def _sums(floats: Floats, quads: list[Expr]) -> list[Expr]:
    return [in_order(terms) for terms in zip(*map(floats.read_quad, quads), strict=True)]
