"""The engine's state for one request."""

import time
from dataclasses import replace
from functools import partial

from engine_worker.data import Request
from engine_worker.data.output import ChoiceOutput, FinalUsage
from engine_worker.engine.adapter_store import PackedAdapter
from engine_worker.engine.metrics import RequestMetrics
from engine_worker.engine.prompt import Prompt
from engine_worker.errors import RequestError
from engine_worker.sampling.sampler import Sample
from engine_worker.sampling.state import SamplingState
from engine_worker.scheduling.sequence import Sequence
from engine_worker.text.detokenizer import Detokenizer
from engine_worker.text.tokenizer import Tokenizer

NO_TOKEN_LEFT = "No token is left that allowed_token_ids, bad_words and the answer's format all allow."


class RequestState:
    def __init__(self, request: Request, prompt: Prompt, sampling: SamplingState, tokenizer: Tokenizer) -> None:
        config = request.generation_config
        length = len(prompt.tokens)
        self.request_id = request.id
        self.images = prompt.images
        self.sampling = sampling
        self.adapter: PackedAdapter | None = None  # held so that it can return to a slot without being read again
        crops = prompt.crops(request.owner.cache_scope)
        owner = replace(request.owner, adapter=request.adapter.digest) if request.adapter else request.owner
        sequence = partial(Sequence, crops=crops, max_length=sampling.max_length, owner=owner)
        self.sequences = [sequence(request.id, n, list(prompt.tokens), length) for n in range(config.n)]
        if config.prompt_logprobs and not (request.produced and request.produced[0]):
            self.sequences[0].unscored = length - 1 - request.scored
        self.metrics = RequestMetrics(length, choices=config.n)
        before = prompt.tokens if request.continues_prompt else []
        self._detokenizers = {
            choice: Detokenizer.for_choice(tokenizer, before, config) for choice in range(config.n) if config.stop_strs
        }
        self._cached_tokens: int | None = None
        if (processor := sampling.processors.get(0)) and processor.is_stuck:
            raise RequestError(NO_TOKEN_LEFT)
        self.already_ended = self._replay(request)

    @property
    def unfinished(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if not sequence.finished]

    def empty_outputs(self) -> list[ChoiceOutput]:
        return [ChoiceOutput()] if len(self.sequences) == 1 else [ChoiceOutput() for _ in self.sequences]

    def advance(self, sequence: Sequence, sample: Sample | None, output: ChoiceOutput, now: float) -> None:
        """Applies the sequence's next sample, and adds it to `output`. None means logits that are not finite."""
        if output.error or output.finish_reason:
            return
        if output.position is None:
            output.position = len(sequence.tokens) - sequence.unscored
        if self._cached_tokens is None and sequence.choice == 0:
            self._cached_tokens = output.cached_tokens = min(sequence.reused or 0, sequence.prompt_length)
            output.prefill_s = now - (self.metrics.scheduled_at or self.metrics.added_at)
        if sample is None:
            output.error = f"The model gave logits that are not finite for position {sequence.first_wanted + 1}."
        elif sequence.unscored:
            sequence.unscored -= 1
            output.prompt_logprobs.append(sample)
        elif len(sequence.tokens) == self.sampling.max_length:
            output.finish_reason = "length"
        else:
            self.metrics.count_token(now)
            output.token_ids.append(sample.token_id)
            if self.sampling.config.logprobs:
                output.logprobs.append(sample)
            self._append(sequence, sample.token_id, output)

    def usage(self) -> FinalUsage:
        completion_tokens = sum(len(sequence.tokens) - sequence.prompt_length for sequence in self.sequences)
        cached_tokens = self._cached_tokens or 0
        return FinalUsage(self.metrics.prompt_tokens, completion_tokens, cached_tokens, self.metrics.report())

    def _replay(self, request: Request) -> dict[int, ChoiceOutput]:
        """Applies a resumed request's tokens as if sampled here. Returns outputs for the choices that they finish."""
        endings = {}
        for sequence, tokens in zip(self.sequences, request.produced, strict=False):
            output = ChoiceOutput()
            for token in tokens:
                if output.finish_reason or len(sequence.tokens) == self.sampling.max_length:
                    raise RequestError(f"The tokens of choice {sequence.choice} go on past its end.", "produced")
                self._append(sequence, token, output)
                if output.error:
                    raise RequestError(output.error, "produced")
            if output.finish_reason:
                endings[sequence.choice] = ChoiceOutput(finish_reason=output.finish_reason)
        return endings

    def _append(self, sequence: Sequence, token: int, output: ChoiceOutput) -> None:
        """Appends a token, and records in `output` whether it ends the choice."""
        processor = self.sampling.processors.get(sequence.choice)
        detokenizer = self._detokenizers.get(sequence.choice)
        grammar = processor.grammar if processor else None
        sequence.tokens.append(token)
        if token in self.sampling.stop_tokens and (grammar is None or grammar.may_end):
            output.finish_reason = "stop"
            output.ends_with_stop_token = True
            return
        if processor:
            began = time.perf_counter_ns()
            processor.follow(token)
            sequence.grammar_us = (time.perf_counter_ns() - began) // 1000 if grammar else 0
        if detokenizer:
            detokenizer.add(token)
        if grammar and grammar.fault:
            output.error = f"The grammar cannot be enforced: {grammar.fault}"
            output.grammar_failed = True
        elif (grammar and grammar.has_ended) or (detokenizer and detokenizer.stopped):
            output.finish_reason = "stop"
        elif len(sequence.tokens) == self.sampling.max_length:
            output.finish_reason = "length"
        elif processor and processor.is_stuck:
            if grammar and grammar.may_end:
                output.finish_reason = "stop"
            else:
                output.error, output.grammar_failed = NO_TOKEN_LEFT, True
