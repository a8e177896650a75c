"""The engine: schedule a step, run it on every shard, sample, and report."""

import json
import logging
import operator
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import tvm

from engine_worker.config import EngineConfig
from engine_worker.data import (
    Request,
    RequestStreamCallback,
    RequestStreamOutput,
    SingleRequestStreamOutput,
    TextData,
    check_progress,
    check_prompt,
    check_tokens,
)
from engine_worker.devices.choice import open_device
from engine_worker.devices.host import usable_cores
from engine_worker.errors import RequestError, loading
from engine_worker.generation import Generation
from engine_worker.generation_config import GenerationConfig
from engine_worker.metrics import EngineMetrics
from engine_worker.models.layout import Place
from engine_worker.request_trace import RequestTrace
from engine_worker.runtime.executor import Executor
from engine_worker.runtime.runner import ShardRunner
from engine_worker.sampling.grammar import Grammar, GrammarCompiler
from engine_worker.sampling.sampler import Draw
from engine_worker.scheduling.limits import Limits, choose_limits
from engine_worker.scheduling.scheduler import Batch, Scheduler
from engine_worker.scheduling.step import Chunk, Step
from engine_worker.tokenizer import Tokenizer
from engine_worker.trace import EventTraceRecorder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineCreationOutput:
    engine: "Engine"
    engine_config: EngineConfig  # with every limit filled in
    default_generation_config: GenerationConfig


class Engine:
    """Not thread-safe: `EngineLoop` runs one for several threads."""

    @classmethod
    def create(
        cls,
        config_json: str,
        device: str | tvm.runtime.Device,
        request_stream_callback: RequestStreamCallback,
        trace_recorder: EventTraceRecorder | None = None,
        *,
        executor: Executor | None = None,
    ) -> EngineCreationOutput:
        """Loads the model into this process, unless an executor brings shards that have loaded it."""
        config = EngineConfig.model_validate_json(config_json)
        if executor is None:
            if config.shards > 1:
                raise ValueError("several shards need Ray actors; start them with `MLCEngine` or `shardserve serve`")
            only = ShardRunner(config, Place(), open_device(device, config, usable_cores()), trace_recorder)
            only.load()
            executor = Executor(only)
        runner = executor.runner
        tokenizer = Tokenizer(runner.checkpoint.folder)

        with loading("KV cache"):
            model_context = runner.checkpoint.model.max_position_embeddings
            limits = choose_limits(config, model_context, executor.cache_room)
            executor.allocate_cache(limits.pages, limits.max_single_sequence_length)
        logger.info("Mode %s: %s", config.mode, ", ".join(f"{name}={n}" for name, n in asdict(limits).items()))

        with loading("inference"):
            # Twice, with different tokens: a GPU captures the first step, and checks its replay on the second.
            for token in range(2):
                executor.submit(Step([Chunk("warm-up", 0, [token], [0], logit_rows=1, is_decode=False)]))
                draw = Draw("warm-up", 0, temperature=1, top_p=0.5, uniform=0, top_logprobs=1)
                if executor.collect([draw]) == [None]:
                    raise ValueError("the model's logits are not finite; its weights may be damaged")

        config = config.model_copy(update=asdict(limits) | {"quantization": runner.quantization})
        engine = cls(config, limits, executor, tokenizer, request_stream_callback, trace_recorder)
        return EngineCreationOutput(engine, config, runner.checkpoint.default_generation)

    def __init__(
        self,
        config: EngineConfig,
        limits: Limits,
        executor: Executor,
        tokenizer: Tokenizer,
        request_stream_callback: RequestStreamCallback,
        recorder: EventTraceRecorder | None,
    ) -> None:
        self.request_stream_callback = request_stream_callback
        self._config, self._limits, self._executor = config, limits, executor
        self._tokenizer, self._trace = tokenizer, RequestTrace(recorder)
        self._vocab_size = executor.runner.checkpoint.model.vocab_size
        self.shard_fingerprint = executor.runner.fingerprint
        self.grammars = GrammarCompiler(tokenizer, self._vocab_size)
        self._generations: dict[str, Generation] = {}
        self._in_flight: deque[Batch] = deque()
        self.reset()

    def add_request(self, request: Request) -> None:
        """Raises `RequestError`, and changes nothing, if the request cannot be served."""
        self.start(self.prepare(request, self.compile_grammar(request)))

    def compile_grammar(self, request: Request) -> Grammar | None:
        """The slow part of adding a request. Unlike the other methods, this may run on any thread, beside steps."""
        config = request.generation_config
        return None if config.grammar is None else self.grammars.compile(config.grammar, self._stop_tokens(config))

    def prepare(self, request: Request, grammar: Grammar | None) -> Generation:
        if request.id in self._generations:
            raise RequestError(f"A request with the id {request.id!r} is still running.")
        config, prompt = request.generation_config, self._tokenize(request)
        context = self._limits.max_single_sequence_length
        check_prompt(prompt, self._vocab_size, context)
        check_tokens(config.logit_bias, self._vocab_size, "logit_bias")
        check_progress(request, len(prompt), self._vocab_size)
        return Generation(request, prompt, self._stop_tokens(config), context, self._tokenizer, grammar)

    def start(self, generation: Generation) -> None:
        self._generations[generation.request_id] = generation
        for sequence in generation.sequences:
            self._scheduler.add(sequence)
        self._trace.added(generation.request_id, generation.metrics.prompt_tokens)
        if generation.already_ended:
            self.request_stream_callback(self._settle(generation, generation.already_ended))

    def abort_request(self, request_id: str) -> None:
        """Does nothing if the request has ended."""
        if (generation := self._generations.get(request_id)) is None:
            return
        self._trace.aborted(request_id)
        outputs = {s.choice: SingleRequestStreamOutput(finish_reason="abort") for s in generation.unfinished}
        self.request_stream_callback(self._settle(generation, outputs))

    def abort_all_requests(self) -> None:
        for request_id in list(self._generations):
            self.abort_request(request_id)

    def step(self) -> None:
        began = time.monotonic()
        while len(self._in_flight) < self._config.pipeline_parallel_stages and (batch := self._schedule()):
            self._executor.submit(batch.step)
            self._in_flight.append(batch)
        if self._in_flight:
            self._finish_oldest(began)

    def empty(self) -> bool:
        return not self._generations and not self._in_flight

    def reset(self) -> None:
        """Aborts every request, and clears the prefix cache and the metrics."""
        self.abort_all_requests()
        self._drain()
        self._metrics = EngineMetrics()
        self._scheduler = Scheduler(
            self._limits.pages,
            self._limits.max_num_sequence,
            self._limits.prefill_chunk_size,
            self._executor.runner.device.prefill_beside_decoding,
            share_prefixes=self._config.prefix_cache_mode == "radix",
            stages=self._config.pipeline_parallel_stages,
        )

    def json_metrics(self) -> str:
        scheduler = self._scheduler
        state = {
            "running_sequences": len(scheduler.running),
            "waiting_sequences": len(scheduler.waiting),
            "kv_pages_in_use": scheduler.pool.in_use,
            "kv_pages": scheduler.pool.size,
        }
        return json.dumps(self._metrics.report() | state)

    def debug_call_func_on_all_workers(self, name: str, args: Sequence[Any] | None = None) -> list[Any]:
        """Calls a registered TVM global function on every shard. Results come by stage, then by rank."""
        self._drain()  # a function may wait for its device, which may be waiting for the leader
        return self._executor.call_on_all_workers(name, args or ())

    def _stop_tokens(self, config: GenerationConfig) -> frozenset[int]:
        own = self._executor.runner.checkpoint.default_generation.stop_token_ids or ()
        return frozenset(() if config.ignore_eos else own if config.stop_token_ids is None else config.stop_token_ids)

    def _tokenize(self, request: Request) -> list[int]:
        prompt: list[int] = []
        for data in request.inputs:
            if isinstance(data, TextData):
                prompt += self._tokenizer.encode(data.text, add_special_tokens=not prompt)
            else:
                prompt += map(operator.index, data.token_ids)
        return prompt

    def _schedule(self) -> Batch | None:
        batch = self._scheduler.schedule()
        self._trace.scheduled(batch)
        self._metrics.preemptions += len(batch.preempted)
        for sequence in batch.preempted:
            self._generations[sequence.request_id].metrics.preemptions += 1
        for chunk in batch.step.chunks:
            self._generations[chunk.request_id].metrics.count_chunk(chunk)
        return batch if batch.sequences else None

    def _drain(self) -> None:
        while self._in_flight:
            self._finish_oldest(time.monotonic())

    def _finish_oldest(self, began: float) -> None:
        batch = self._in_flight.popleft()
        awaited = batch.awaited_rows()
        samples = self._executor.collect([self._generations[s.request_id].draw(s, row, at) for row, s, at in awaited])
        advanced: dict[str, dict[int, SingleRequestStreamOutput]] = {s.request_id: {} for _, s, _ in awaited}
        for (_, sequence, _), sample in zip(awaited, samples, strict=True):
            output = advanced[sequence.request_id].setdefault(sequence.choice, SingleRequestStreamOutput())
            self._generations[sequence.request_id].advance(sequence, sample, output)
        self._metrics.count_step(batch.step.chunks, time.monotonic() - began)
        told = [output for id_, news in advanced.items() for output in self._settle(self._generations[id_], news)]
        if told:
            self.request_stream_callback(told)

    def _settle(self, generation: Generation, news: dict[int, SingleRequestStreamOutput]) -> list[RequestStreamOutput]:
        """Retires what these outputs, by choice, have finished. Returns all that the caller is to be told."""
        outputs = [news.get(s.choice) or SingleRequestStreamOutput() for s in generation.sequences]
        error = next((output.error for output in outputs if output.error), None)
        for sequence in generation.unfinished:
            output = outputs[sequence.choice]
            if error:
                output.finish_reason, output.error = "error", error
            if output.finish_reason:
                self._scheduler.finish(sequence)
        told = [RequestStreamOutput(generation.request_id, outputs)]
        if not generation.unfinished:
            del self._generations[generation.request_id]
            self._trace.ended(generation.request_id, completion_tokens=generation.metrics.completion_tokens)
            self._metrics.count_request(generation.metrics)
            told.append(RequestStreamOutput(generation.request_id, [generation.usage()]))
        return told
