"""RoPE, which is applied as keys are stored and as queries are loaded."""

from engine_worker.constants import PAGE
from engine_worker.kernels.cpu.vectors import fma, lanes
from engine_worker.kernels.heads import Heads, Rope
from engine_worker.kernels.ir import Buffer, Expr, index, let, loop
from engine_worker.kernels.rope import fill_pair


def fill_rope_table(rope: Rope, frequencies: Buffer, runs: Buffer, table: Buffer) -> None:
    with loop(runs.shape[0]) as number:
        first_row, rows, position = (let(index(runs[number, n])) for n in range(3))
        with loop(rows) as row, loop(len(rope.frequencies)) as pair:
            fill_pair(rope, frequencies, table, first_row + row, position + row, pair)


def rotated(heads: Heads, qkv: Buffer, rope_table: list[Buffer], row: Expr, head: Expr) -> list[Expr]:
    """One head after RoPE, as vectors of PAGE dimensions."""
    vectors = [let(qkv[row, lanes(head * heads.size + start, PAGE)]) for start in range(0, heads.size, PAGE)]
    half = heads.rotated // 2 // PAGE
    for n in range(half):
        a, b = vectors[n], vectors[half + n]
        cos, sin = (let(rope_table[0][row, lanes((at + n) * PAGE, PAGE)]) for at in (0, half))
        vectors[n], vectors[half + n] = let(fma(a, cos, -(b * sin))), let(fma(b, cos, a * sin))
    return vectors
