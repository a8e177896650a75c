"""Gated DeltaNet's kernels.

A head's matrix lies as [strip of 32 values, key dimension, value]. Each value has its own lane, and a strip stays in
the L1 cache for a whole chunk.
"""

from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, NO_STATE
from engine_worker.kernels.cpu.loops import light_parallel
from engine_worker.kernels.cpu.vectors import Sums, exp2, fma, lanes, parallel, reduce, scratch, splat, times_sigmoid
from engine_worker.kernels.delta_heads import DeltaHeads
from engine_worker.kernels.ir import Buffer, Expr, in_order, index, let, loop, store, when
from engine_worker.kernels.recurrent import UNIT_EPSILON, Channels, Scan, decay

CHAINS = 2  # sums that take turns at the key dimensions, so that one need not wait for the last multiply-add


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
    taps = heads.taps

    def task(row: Expr) -> None:
        scan = Scan(scans, index(row_scans[row]))
        with loop(heads.channels // GROUP) as group:
            channels = _channels(heads, scan, projected, states, group)
            own = let(weights[lanes(group * GROUP * taps, GROUP * taps)])
            total = splat(0.0, GROUP)
            for tap in range(taps):
                inputs = channels.read(let(row - scan.first_row + (tap + 1 - taps)))
                total = let(fma(inputs, T.Shuffle([own], list(range(tap, GROUP * taps, taps))), total))
            store(mixed, [row, channels.at(0)], times_sigmoid(total, total))
        with loop(2 * heads.keys) as head:
            start = let(head * heads.key_size)
            length = T.Select(head < heads.keys, T.float32(heads.key_size**-0.5), T.float32(1))
            scale = let(length / T.sqrt(_squares(mixed, row, start, heads.key_size) + T.float32(UNIT_EPSILON)))
            with loop(heads.key_size // GROUP) as group:
                at = lanes(start + group * GROUP, GROUP)
                store(mixed, [row, at], mixed[row, at] * splat(scale, GROUP))
        with loop(heads.padded_values // GROUP) as group:
            parts = [start + group * GROUP for start in (0, heads.padded_values)]
            rate, strength = (projected[row, lanes(heads.channels + heads.width + part, GROUP)] for part in parts)
            log_scale, bias = (rates[lanes(part, GROUP)] for part in parts)
            gates = decay(rate + bias, log_scale, exp2), times_sigmoid(splat(1.0, GROUP), strength)
            for part, gate in zip(parts, gates, strict=True):
                store(mixed, [row, lanes(heads.channels + part, GROUP)], gate)

    light_parallel(mixed.shape[0], mixed.shape[0], task)


def save_history(heads: DeltaHeads, projected: Buffer, scans: Buffer, segments: Buffer, states: Buffer) -> None:
    def task(number: Expr) -> None:
        scan = Scan(scans, number)
        with loop(heads.channels // GROUP) as group:
            _channels(heads, scan, projected, states, group).save(segments)

    light_parallel(scans.shape[0], scans.shape[0], task)


def delta_rule(heads: DeltaHeads, mixed: Buffer, scans: Buffer, segments: Buffer, states: Buffer, out: Buffer) -> None:
    strips, size = heads.width // GROUP, heads.key_size
    whole = lanes(0, GROUP)
    with parallel(scans.shape[0] * strips) as task:
        scan, strip = Scan(scans, let(task // strips)), let(task % strips)
        head = let(strip * GROUP // heads.value_size)
        query = let((head + heads.skipped) // heads.group * size)
        matrix = scratch(size, GROUP)

        def stored(dimension: Expr) -> Expr:
            return lanes((strip * size + dimension) * GROUP, GROUP)

        def spread(row: Expr, column: Expr) -> Expr:
            return let(splat(mixed[row, column], GROUP))

        def advance(row: Expr) -> None:
            kept, strength = (spread(row, heads.channels + start + head) for start in (0, heads.padded_values))
            sums = Sums([[splat(0.0, GROUP)] * CHAINS] * 2)
            with loop(size // CHAINS) as turn:
                for chain in range(CHAINS):
                    key = spread(row, heads.keys_start + query + turn * CHAINS + chain)
                    sums[0, chain] = fma(matrix[turn * CHAINS + chain, whole], key, sums[0, chain])
            value = mixed[row, lanes(heads.values_start + strip * GROUP, GROUP)]
            change = let(fma(in_order(sums[0, chain] for chain in range(CHAINS)), -kept, value) * strength)
            with loop(size // CHAINS) as turn:
                for chain in range(CHAINS):
                    dimension = turn * CHAINS + chain
                    key = spread(row, heads.keys_start + query + dimension)
                    store(matrix, [dimension, whole], line := let(fma(key, change, matrix[dimension, whole] * kept)))
                    sums[1, chain] = fma(line, spread(row, query + dimension), sums[1, chain])
            store(out, [row, lanes(strip * GROUP, GROUP)], in_order(sums[1, chain] for chain in range(CHAINS)))

        def save(slot: Expr) -> None:
            with loop(size) as dimension:
                store(states, [slot, stored(dimension)], matrix[dimension, whole])

        with when(scan.source == NO_STATE), loop(size) as dimension:
            store(matrix, [dimension, whole], splat(0.0, GROUP))
        with when(scan.source != NO_STATE), loop(size) as dimension:
            store(matrix, [dimension, whole], states[scan.source, stored(dimension)])
        scan.walk(segments, advance, save)


def gate_heads(heads: DeltaHeads, epsilon: float, x: Buffer, projected: Buffer, weight: Buffer, out: Buffer) -> None:
    size = heads.value_size

    def task(row: Expr) -> None:
        with loop(heads.values) as head:
            mean = _squares(x, row, head * size, size) / T.float32(size)
            scale = let(splat(T.float32(1) / T.sqrt(mean + T.float32(epsilon)), GROUP))
            with loop(size // GROUP) as group:
                at = lanes(head * size + group * GROUP, GROUP)
                gate = let(projected[row, lanes(heads.channels + head * size + group * GROUP, GROUP)])
                normed = x[row, at] * scale * weight[lanes(group * GROUP, GROUP)]
                store(out, [row, at], normed * times_sigmoid(gate, gate))

    light_parallel(out.shape[0], out.shape[0], task)


def _channels(heads: DeltaHeads, scan: Scan, projected: Buffer, states: Buffer, group: Expr) -> Channels:
    return Channels(heads, scan, projected, states, lambda at: lanes(at + group * GROUP, GROUP), splat(0.0, GROUP))


def _squares(x: Buffer, row: Expr, start: Expr, count: int) -> Expr:
    sums = Sums([[splat(0.0, GROUP)]])
    with loop(count // GROUP) as group:
        values = let(x[row, lanes(start + group * GROUP, GROUP)])
        sums[0, 0] = fma(values, values, sums[0, 0])
    return reduce("fadd", sums[0, 0])
