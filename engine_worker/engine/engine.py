"""The engine: schedule a step, run it on every shard, sample, and report.

A GPU is given the next forward pass before the host waits for this step's samples, so all of the host's work overlaps
that pass. Its sampling is given only after that wait, so penalties and grammars always know every token.
"""

import time
from collections import abc, deque
from dataclasses import dataclass

import tvm_ffi

from engine_worker.config import EngineConfig
from engine_worker.constants import PENDING_TOKEN
from engine_worker.data import Request, RequestStreamCallback
from engine_worker.data.output import ChoiceOutput, RequestOutput
from engine_worker.data.request import check_listed_tokens, check_progress
from engine_worker.data.stream_output import stream_outputs
from engine_worker.engine.base import BaseEngine
from engine_worker.engine.prompt import read_prompt
from engine_worker.engine.request_state import RequestState
from engine_worker.engine.start_up import start_up
from engine_worker.executor.encoder_runner import encoder_shape
from engine_worker.executor.executor import Executor
from engine_worker.executor.local_group import local_executor
from engine_worker.generation_config import GenerationConfig
from engine_worker.sampling.grammar import GrammarCompiler
from engine_worker.sampling.sampler import Sample, SampleRequest
from engine_worker.sampling.state import SamplingState
from engine_worker.sampling.token_rules import TokenRules
from engine_worker.scheduling.adapter_slots import AdapterSlots
from engine_worker.scheduling.batch import Batch, Row
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.speculation.draft import Draft
from engine_worker.text.tokenizer import Tokenizer
from engine_worker.trace import EventTraceRecorder


@dataclass(frozen=True)
class EngineCreationOutput:
    engine: "Engine"
    engine_config: EngineConfig  # with every limit filled in
    default_generation_config: GenerationConfig


class Engine(BaseEngine[RequestState]):
    """For a model that generates text."""

    _scheduler: Scheduler

    @classmethod
    def create(
        cls,
        config_json: str,
        device: str | tvm_ffi.Device,
        request_stream_callback: RequestStreamCallback,
        trace_recorder: EventTraceRecorder | None = None,
        *,
        executor: Executor | None = None,
    ) -> EngineCreationOutput:
        """MLC-LLM's constructor. Loads the model into this process, unless given an executor with loaded shards."""
        config = EngineConfig.model_validate_json(config_json)
        engine = cls(config, executor or local_executor(config, device, trace_recorder), trace_recorder)
        engine.request_stream_callback = request_stream_callback
        return EngineCreationOutput(engine, engine.config, engine._defaults)

    def __init__(self, config: EngineConfig, executor: Executor, recorder: EventTraceRecorder | None = None) -> None:
        runner = executor.runner
        if pooling := runner.checkpoint.model.pooling:
            raise ValueError(f"the model is for {pooling.kind}, so it needs a PoolingEngine")
        self._defaults = runner.checkpoint.default_generation
        self._tokenizer = Tokenizer(runner.checkpoint.folder)
        limits, self._speculator = start_up(config, executor, recorder)
        super().__init__(config, executor, limits, recorder)
        self.request_stream_callback = lambda outputs: None
        self.grammars = GrammarCompiler(self._tokenizer, self._model.vocab_size)
        self._in_flight: deque[tuple[Batch, dict[Sequence, Draft]]] = deque()
        self.reset()

    @property
    def request_stream_callback(self) -> RequestStreamCallback:
        """`on_outputs`, in MLC-LLM's form."""
        return self._stream_callback

    @request_stream_callback.setter
    def request_stream_callback(self, callback: RequestStreamCallback) -> None:
        self._stream_callback = callback
        self.on_outputs = lambda outputs: callback([*stream_outputs(outputs)])

    def prepare(self, request: Request) -> RequestState:
        config = request.generation_config
        context = self._limits.max_single_sequence_length
        prompt = read_prompt(request.inputs, self._tokenizer, self._model, context)
        check_listed_tokens(config, self._model.vocab_size)
        check_progress(request, len(prompt.tokens), self._model.vocab_size)
        stops, grammar = self._stop_tokens(config), None
        if config.grammar is not None:
            grammar = self.grammars.compile(config.grammar, stops, request.owner.request, request.has_slow_grammar)
        rules = TokenRules.of(config, stops, self._model.vocab_size)
        sampling = SamplingState(config, prompt.tokens, context, stops, grammar, rules)
        state = RequestState(request, prompt, sampling, self._tokenizer)
        state.adapter = self.adapters.get(request.adapter) if request.adapter else None
        return state

    def prepare_to_serve(self) -> None:
        _ = self.grammars.vocabulary

    def start(self, state: RequestState) -> None:
        super().start(state)
        if state.already_ended:
            choices = [state.already_ended.get(each.choice) or ChoiceOutput() for each in state.sequences]
            self.on_outputs([self._retire(state, choices)])

    def step(self) -> None:
        began = time.monotonic()
        while len(self._in_flight) < self.config.pipeline_parallel_stages and (batch := self._schedule()).has_work:
            drafts = self._speculate(batch)
            self._executor.submit(batch.step)
            self._in_flight.append((batch, drafts))
        if self._in_flight:
            self._finish_oldest(began, self._executor.runner.device.is_asynchronous)

    def _abort(self, state: RequestState) -> RequestOutput:
        choices = [ChoiceOutput(finish_reason=None if each.finished else "abort") for each in state.sequences]
        return self._retire(state, choices)

    def _reset_scheduling(self) -> None:
        share_prefixes = self.config.prefix_cache_mode == "radix"
        self._scheduler = Scheduler(
            self._limits.pages,
            self._limits.max_num_sequence,
            self._limits.prefill_chunk_size,
            self._executor.runner.device.prefill_beside_decoding,
            share_prefixes=share_prefixes,
            stages=self.config.pipeline_parallel_stages,
            encoder=encoder_shape(self._model),
            side_caches=self._limits.side_caches(self._executor.runner.largest_window, share_prefixes),
            # Measured on CPUs, where attention is in float32. A tiny model's steps are short anyway.
            attention_break_even=max(1024, 2 * self._model.hidden_size),
            adapters=AdapterSlots(self.config.max_loras) if self.config.enable_lora else None,
        )
        if self._speculator:
            self._speculator.reset()

    def _cache_levels(self) -> dict[str, int]:
        scheduler = self._scheduler
        state = {"kv_pages_in_use": scheduler.pool.in_use, "kv_pages": scheduler.pool.size}
        for cache in scheduler.side_caches:
            state |= {f"{cache.name}_in_use": cache.pool.in_use, cache.name: cache.pool.size}
        if slots := scheduler.adapters:
            state |= {"lora_slots_filled": len(slots.held), "lora_loads": slots.loads}
        return state

    def _sampling(self, request_id: str) -> SamplingState:
        return self._requests[request_id].sampling

    def _stop_tokens(self, config: GenerationConfig) -> frozenset[int]:
        if config.ignore_eos:
            return frozenset()
        tokens = self._defaults.stop_token_ids if config.stop_token_ids is None else config.stop_token_ids
        return frozenset(tokens or ())

    def _schedule(self, sampling: abc.Sequence[Row] = ()) -> Batch:
        batch = self._scheduler.schedule(sampling)
        self._trace.scheduled(batch)
        self._metrics.preemptions += len(batch.preempted)
        for sequence in batch.preempted:
            self._requests[sequence.request_id].metrics.preemptions += 1
        for chunk in batch.step.chunks:
            if chunk.tokens[0] < PENDING_TOKEN:
                self._requests[chunk.request_id].metrics.count_chunk(chunk)
        if load := batch.step.adapter_load:
            packed = self.adapters.find(load.digest)
            assert packed is not None, "a waiting request holds it"
            load.weights = packed.by_shard
        if (work := batch.step.encoder_work) and work.start == 0:
            state = self._requests[work.request_id]
            state.metrics.count_start()
            work.pixels = state.images[work.position].pixels.tobytes()
        return batch

    def _speculate(self, batch: Batch) -> dict[Sequence, Draft]:
        if self._speculator is None:
            return {}
        began = time.monotonic()
        if drafts := self._speculator.extend(batch, self._scheduler, self._sampling):
            self._metrics.count_drafting(len(drafts), time.monotonic() - began)
        return {draft.sequence: draft for draft in drafts}

    def _finish_step(self) -> None:
        self._finish_oldest(time.monotonic(), may_run_ahead=False)

    def _finish_oldest(self, began: float, may_run_ahead: bool) -> None:
        batch, drafts = self._in_flight.popleft()
        rows = batch.awaited_rows()
        self._executor.start_sampling(self._sample_requests(rows, drafts))
        # Drafting and verifying both need the sampled tokens on the host.
        if may_run_ahead and not drafts and not (self._speculator and self._speculator.may_draft(len(rows))):
            ahead = self._schedule(rows)
            self._executor.run_ahead(ahead.step if ahead.has_work else None)
            if ahead.has_work:
                self._in_flight.append((ahead, {}))
        advanced = self._apply(batch, drafts, rows, self._executor.collect())
        self._metrics.count_step(batch.step, time.monotonic() - began)
        if advanced:
            self.on_outputs([self._make_output(state, choices) for state, choices in advanced.items()])

    def _sample_requests(self, rows: list[Row], drafts: dict[Sequence, Draft]) -> list[SampleRequest]:
        return [
            drafts[sequence].sample_request(row, position)
            if sequence in drafts
            else self._requests[sequence.request_id].sampling.sample_request(sequence, row, position)
            for row, sequence, position in rows
        ]

    def _apply(
        self, batch: Batch, drafts: dict[Sequence, Draft], rows: list[Row], samples: list[Sample | None]
    ) -> dict[RequestState, list[ChoiceOutput]]:
        """Returns an output for each choice of the requests that have advanced."""
        advanced: dict[RequestState, list[ChoiceOutput]] = {}
        now = time.monotonic()
        for (_, sequence, position), sample in zip(rows, samples, strict=True):
            chunk = batch.chunks[sequence]
            is_decode = position == chunk.start and chunk.is_decode  # and so follows no draft token
            if not (position == len(sequence.tokens) - 1 if is_decode else batch.is_row_valid(sequence, position)):
                continue
            if sample is None and sequence in drafts and drafts[sequence].tokens:
                # A wrong draft token may be the cause: masked rows get a weight of 0, but 0 times NaN is still NaN.
                drafts[sequence].acceptance.is_disabled = True
                self._scheduler.repeat_last_token(sequence)
                continue
            state = self._requests[sequence.request_id]
            if (choices := advanced.get(state)) is None:
                choices = advanced[state] = state.empty_outputs()
            state.metrics.decode_tokens += is_decode
            state.advance(sequence, sample, choices[sequence.choice], now)
        for draft in drafts.values():
            self._count_draft(draft)
        return advanced

    def _count_draft(self, draft: Draft) -> None:
        accepted = draft.count_accepted()
        if draft.tokens and not draft.sequence.finished:
            self._requests[draft.sequence.request_id].metrics.count_draft(len(draft.tokens), accepted)
            self._metrics.count_draft(len(draft.tokens), accepted)
            self._trace.verified(draft.sequence.request_id, len(draft.tokens), accepted)

    def _make_output(self, state: RequestState, choices: list[ChoiceOutput]) -> RequestOutput:
        """Joins the outputs of a request's choices, and retires whatever they finish."""
        for choice in choices:
            if choice.finish_reason or choice.error:
                return self._retire(state, choices)
        return RequestOutput(state.request_id, choices)

    def _retire(self, state: RequestState, choices: list[ChoiceOutput]) -> RequestOutput:
        error = next((choice.error for choice in choices if choice.error), None)
        for sequence in state.unfinished:
            choice = choices[sequence.choice]
            if error:
                choice.finish_reason, choice.error = "error", error
            if choice.finish_reason:
                self._scheduler.finish(sequence)
        if state.unfinished:
            return RequestOutput(state.request_id, choices)
        return RequestOutput(state.request_id, choices, self._let_go(state))
