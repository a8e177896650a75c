"""The engine for embedding models and rerankers: pack inputs into a step, run it, and give each request its vectors."""

import logging
import time
from collections import deque

import numpy as np

from engine_worker.config import EngineConfig
from engine_worker.constants import MAX_STEP_TOKENS
from engine_worker.data import Request
from engine_worker.data.output import ChoiceOutput, RequestOutput
from engine_worker.engine.base import BaseEngine
from engine_worker.engine.pooling_state import PoolingState
from engine_worker.errors import loading
from engine_worker.executor.executor import Executor
from engine_worker.scheduling.batch import Batch
from engine_worker.scheduling.packing import Packer, packing_limits
from engine_worker.scheduling.step import Chunk, Step
from engine_worker.trace import EventTraceRecorder

logger = logging.getLogger(__name__)


class PoolingEngine(BaseEngine[PoolingState]):
    """A request has one output, so an attempt that is lost leaves nothing to resume."""

    _scheduler: Packer

    def __init__(self, config: EngineConfig, executor: Executor, recorder: EventTraceRecorder | None = None) -> None:
        runner = executor.runner
        pooling = runner.checkpoint.model.pooling
        assert pooling is not None
        self._width = pooling.width
        with loading("inference"):
            sizes = pooling.max_length, runner.checkpoint.model.positions, runner.device.step_tokens
            limits = executor.restart.limits if executor.restart else packing_limits(config, *sizes)
            executor.allocate_cache(limits, graph_rows=0)
            executor.submit(Step([Chunk("warm-up", 0, [0], [0], logit_rows=1, is_decode=False)]))
            if not np.isfinite(executor.pool()).all():
                raise ValueError("the model's values are not finite; its weights may be damaged")
        logger.info(
            "Serving a model for %s, with inputs of up to %d tokens", pooling.kind, limits.max_single_sequence_length
        )
        if limits.max_single_sequence_length == MAX_STEP_TOKENS < pooling.max_length:
            logger.warning("The folder allows %d tokens, but an input must fit in one step", pooling.max_length)
        super().__init__(config, executor, limits, recorder)
        self._in_flight: deque[Batch] = deque()
        self.reset()

    def prepare(self, request: Request) -> PoolingState:
        return PoolingState(request, self._model, self._width, self._limits.max_single_sequence_length)

    def step(self) -> None:
        while len(self._in_flight) < self.config.pipeline_parallel_stages and self._scheduler.waiting:
            batch = self._scheduler.schedule()
            self._trace.scheduled(batch)
            for chunk in batch.step.chunks:
                self._requests[chunk.request_id].metrics.count_chunk(chunk)
            self._executor.submit(batch.step)
            self._in_flight.append(batch)
        if self._in_flight:
            self._finish_step()

    def _finish_step(self) -> None:
        began, batch = time.monotonic(), self._in_flight.popleft()
        outputs = []
        for sequence, row in zip(batch.chunks, self._executor.pool(), strict=True):
            if sequence.finished:  # its request was aborted while the step was in flight
                continue
            self._scheduler.finish(sequence)
            state = self._requests[sequence.request_id]
            state.vectors[sequence.choice] = row[: self._width]
            state.unfinished -= 1
            if not state.unfinished:
                vectors = state.vectors.tobytes()
                outputs.append(RequestOutput(state.request_id, [state.outcome()], self._let_go(state), vectors))
        self._metrics.count_step(batch.step, time.monotonic() - began)
        if outputs:
            self.on_outputs(outputs)

    def _abort(self, state: PoolingState) -> RequestOutput:
        for sequence in state.sequences:
            if not sequence.finished:
                self._scheduler.finish(sequence)
        return RequestOutput(state.request_id, [ChoiceOutput(finish_reason="abort")], self._let_go(state))

    def _reset_scheduling(self) -> None:
        self._scheduler = Packer(self._limits.max_num_sequence, self._limits.prefill_chunk_size)

    def _cache_levels(self) -> dict[str, int]:
        return {}
