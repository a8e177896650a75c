"""The last pass: with the kept tokens' masses laid end to end, the token at the request's random number."""

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu.intrinsics import fetch, publish
from engine_worker.kernels.gpu.sampling import keys
from engine_worker.kernels.gpu.sampling.block import THREADS
from engine_worker.kernels.gpu.sampling.request import ITEMS, for_each_segment
from engine_worker.kernels.gpu.threads import unrolled
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, local, store, when
from engine_worker.sampling.gpu_layout import SEGMENT, Field, Partial, Work


def draw_tokens(vocab_size: int, *buffers: Buffer) -> None:
    *parts, table, processed, tokens, scores, work = buffers
    with (
        for_each_segment(vocab_size, table, work) as request,
        when(request.draws(fetch(request.work(Work.RAW_PEAK)), fetch(request.work(Work.PEAK)))),
    ):
        block, thread, weigh = request.block, request.thread, request.weigher()
        max_lightness = T.Cast("int32", fetch(request.work(Work.MAX_LIGHTNESS)))

        def mass(logit: Expr) -> Expr:
            weight = weigh(logit)
            return T.Select(keys.lightness_of(weight) <= max_lightness, keys.mass_of(weight), index(0))

        def distance(total: Expr) -> Expr:
            return index(request.field(Field.UNIFORM, "float64") * T.Cast("float64", total)) + 1

        logits = request.load(processed, request.token)
        of_segment = block.sum(ITEMS, lambda item: mass(logits[item]))
        with when(thread == 0):
            publish(request.partial(request.segment, Partial.MASS), of_segment)
        with request.in_last_block():
            own_segments = ceil_div(request.segments, THREADS)
            masses = local(max(own_segments, ITEMS), dtype="int64")
            with unrolled(own_segments) as n:
                store(masses, [n], request.fetch_partial(thread * own_segments + n, Partial.MASS, 0))
            segment, rest = block.locate(own_segments, masses, distance)
            adjacent = request.load(processed, lambda n: segment * SEGMENT + thread * ITEMS + n)
            with unrolled(ITEMS) as n:
                store(masses, [n], mass(adjacent[n]))
            offset, _ = block.locate(ITEMS, masses, lambda _: rest)
            with when(thread == 0):
                request.answer(parts, tokens, scores, segment * SEGMENT + offset)
