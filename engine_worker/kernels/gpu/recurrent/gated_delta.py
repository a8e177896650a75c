"""Gated DeltaNet's kernels.

A head's matrix lies as [value, key dimension]. A few adjacent lanes share a value's line, and keep it in registers
for a whole chunk.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, NO_STATE
from engine_worker.kernels.delta_heads import DeltaHeads
from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.floats import FLOAT32, QUAD, Floats
from engine_worker.kernels.gpu.rows import inverse_rms
from engine_worker.kernels.gpu.threads import WARP, fill, fma, launch, own_items, unrolled
from engine_worker.kernels.ir import LOG2_E, Buffer, Expr, ceil_div, in_order, index, let, local, store, when
from engine_worker.kernels.recurrent import UNIT_EPSILON, Channels, Scan, decay

THREADS = 128


def convolve(
    heads: DeltaHeads,
    projected: Buffer,
    weights: Buffer,
    rates: Buffer,
    scans: Buffer,
    row_scans: Buffer,
    states: Buffer,
    mixed: Buffer,
) -> None:
    """A warp takes one query, key or value head of one row."""
    with launch(WARP, mixed.shape[0], 2 * heads.keys + heads.values) as (lane, row, head):
        scan = Scan(scans, index(row_scans[row]))

        def convolved(start: Expr, size: int) -> Buffer:
            own = local(size // WARP)
            with unrolled(size // WARP) as turn:
                channel = let(start + turn * WARP + lane)
                channels, total = _channels(heads, scan, projected, states, channel), T.float32(0)
                for tap in range(heads.taps):
                    inputs = channels.read(let(row - scan.first_row + (tap + 1 - heads.taps)))
                    total = let(fma(inputs, weights[channel * heads.taps + tap], total))
                store(own, [turn], total * _sigmoid(total))
            return own

        with when(head < 2 * heads.keys):
            own = convolved(head * heads.key_size, heads.key_size)
            squares = in_order(own[turn] * own[turn] for turn in range(heads.key_size // WARP))
            length = T.Select(head < heads.keys, T.float32(heads.key_size**-0.5), T.float32(1))
            scale = let(length * inverse_rms(ptx.across_lanes(operator.add, squares, WARP), 1, UNIT_EPSILON))
            with unrolled(heads.key_size // WARP) as turn:
                store(mixed, [row, head * heads.key_size + turn * WARP + lane], own[turn] * scale)
        with when(head >= 2 * heads.keys):
            number = let(head - 2 * heads.keys)
            start = let(heads.values_start + number * heads.value_size)
            own = convolved(start, heads.value_size)
            with unrolled(heads.value_size // WARP) as turn:
                store(mixed, [row, start + turn * WARP + lane], own[turn])
            with when(lane == 0):
                parts = number, heads.padded_values + number
                rate, strength = (projected[row, heads.channels + heads.width + part] for part in parts)
                gates = decay(rate + rates[parts[1]], rates[parts[0]], ptx.exp2), _sigmoid(strength)
                for part, gate in zip(parts, gates, strict=True):
                    store(mixed, [row, heads.channels + part], gate)


def save_history(heads: DeltaHeads, projected: Buffer, scans: Buffer, segments: Buffer, states: Buffer) -> None:
    with launch(THREADS, scans.shape[0], ceil_div(heads.channels, THREADS)) as (thread, number, block):
        scan, channel = Scan(scans, number), let(block * THREADS + thread)
        with when(T.And(scan.segments > 0, channel < heads.channels)):
            _channels(heads, scan, projected, states, channel).save(segments)


def delta_rule(heads: DeltaHeads, mixed: Buffer, scans: Buffer, segments: Buffer, states: Buffer, out: Buffer) -> None:
    size = heads.key_size
    lanes = next(count for count in (8, 4, 2) if size >= 4 * QUAD * count)
    quads = size // lanes // QUAD
    with launch(GROUP * lanes, scans.shape[0], heads.width // GROUP) as (thread, number, block):
        scan, lane = Scan(scans, number), let(thread % lanes)
        column = let(block * GROUP + thread // lanes)
        head = let(block * GROUP // heads.value_size)
        query = let((head + heads.skipped) // heads.group * size)
        line = local(quads, QUAD)
        # A row's inputs are loaded during the row before, since nothing else would hide the wait.
        vectors, next_vectors = local(2, quads, QUAD), local(2, quads, QUAD)
        next_scalars = local(3)

        @contextmanager
        def own_quads() -> Iterator[tuple[Expr, Expr]]:
            with unrolled(quads) as quad:
                yield quad, (quad * lanes + lane) * QUAD

        def load(row: Expr) -> None:
            with own_quads() as (quad, dimension):
                for kind, start in enumerate((0, heads.keys_start)):
                    ptx.move(next_vectors[kind, quad, 0], mixed[row, start + query + dimension], QUAD)
            gates = heads.channels + head
            for n, at in enumerate((heads.values_start + column, gates, gates + heads.padded_values)):
                store(next_scalars, [n], mixed[row, at])

        def dot(kind: int) -> Expr:
            sums = local(QUAD)
            fill(sums, 0)
            with unrolled(quads) as quad, unrolled(QUAD) as n:
                store(sums, [n], fma(line[quad, n], vectors[kind, quad, n], sums[n]))
            return ptx.across_lanes(operator.add, (sums[0] + sums[1]) + (sums[2] + sums[3]), lanes)

        def advance(row: Expr) -> None:
            with unrolled(2) as kind, unrolled(quads) as quad, unrolled(QUAD) as n:
                store(vectors, [kind, quad, n], next_vectors[kind, quad, n])
            value, kept, strength = (let(next_scalars[n]) for n in range(3))
            load(let(T.min(row + 1, mixed.shape[0] - 1)))
            change = let(fma(dot(1), -kept, value) * strength)
            with unrolled(quads) as quad, unrolled(QUAD) as n:
                store(line, [quad, n], fma(vectors[1, quad, n], change, line[quad, n] * kept))
            recalled = dot(0)
            with when(lane == 0):
                store(out, [row, column], recalled)

        def save(slot: Expr) -> None:
            with own_quads() as (quad, dimension):
                ptx.move(states[slot, column * size + dimension], line[quad, 0], QUAD)

        with when(scan.segments > 0):
            fill(line, 0)
            with when(scan.source != NO_STATE), own_quads() as (quad, dimension):
                ptx.move(line[quad, 0], states[scan.source, column * size + dimension], QUAD)
            load(scan.first_row)
            scan.walk(segments, advance, save)


def gate_heads(
    heads: DeltaHeads, epsilon: float, floats: Floats, x: Buffer, projected: Buffer, weight: Buffer, out: Buffer
) -> None:
    size = heads.value_size
    with launch(WARP, x.shape[0], heads.values) as (lane, row, head):
        squares = local(1)
        fill(squares, 0)
        with own_items(size, lane, WARP) as dimension:
            value = let(x[row, head * size + dimension])
            store(squares, [0], fma(value, value, squares[0]))
        scale = inverse_rms(ptx.across_lanes(operator.add, squares[0], WARP), size, epsilon)
        with own_items(size // QUAD, lane, WARP) as quad:
            column = let(head * size + quad * QUAD)
            parts = map(
                FLOAT32.read_quad, [x[row, column], weight[quad * QUAD], projected[row, heads.channels + column]]
            )
            values = [value * scale * own * (gate * _sigmoid(gate)) for value, own, gate in zip(*parts, strict=True)]
            floats.write(out[row, column // floats.per_word], values)


def _channels(heads: DeltaHeads, scan: Scan, projected: Buffer, states: Buffer, channel: Expr) -> Channels:
    return Channels(heads, scan, projected, states, lambda at: at + channel, T.float32(0))


def _sigmoid(x: Expr) -> Expr:
    return let(T.float32(1) / (T.float32(1) + ptx.exp2(x * -LOG2_E)))
