"""One request's progress through the engine."""

import json
import time

import msgspec
import numpy as np

from engine_worker.config import GenerationConfig
from engine_worker.data import FinishReason, SingleRequestStreamOutput
from engine_worker.sampling.sampler import NonFiniteLogitsError, logprobs, sample
from engine_worker.scheduling.scheduler import Sequence


class Generation:
    def __init__(
        self, request_id: str, prompt: list[int], config: GenerationConfig, stop_tokens: tuple[int, ...], context: int
    ) -> None:
        self.request_id, self.config, self.prompt_tokens = request_id, config, len(prompt)
        self.sequences = [Sequence(request_id, choice, list(prompt), len(prompt)) for choice in range(config.n)]
        self._stop_tokens = frozenset(() if config.ignore_eos else stop_tokens)
        self._max_length = min(context, len(prompt) + (config.max_tokens or context))
        self._added_at = time.monotonic()
        self._first_token_at: float | None = None

    @property
    def unfinished(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if not sequence.finished]

    @property
    def completion_tokens(self) -> int:
        return sum(len(sequence.tokens) - self.prompt_tokens for sequence in self.sequences)

    def advance(self, sequence: Sequence, logits: np.ndarray) -> SingleRequestStreamOutput:
        """Appends the sequence's next token."""
        try:
            token = sample(logits, self.config, sequence.choice, len(sequence.tokens))
        except NonFiniteLogitsError as error:
            return SingleRequestStreamOutput(finish_reason="error", error=str(error))
        sequence.tokens.append(token)
        self._first_token_at = self._first_token_at or time.monotonic()
        output = SingleRequestStreamOutput([token], finish_reason=self._finish_reason(sequence))
        if self.config.logprobs:
            scores = logprobs(logits, token, self.config.top_logprobs)
            output.delta_logprob_json_strs = [msgspec.json.encode(scores).decode()]
        return output

    def usage(self) -> SingleRequestStreamOutput:
        timings = {"end_to_end_latency_s": time.monotonic() - self._added_at}
        if self._first_token_at is not None:
            timings["ttft_s"] = self._first_token_at - self._added_at
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "extra": timings,
        }
        return SingleRequestStreamOutput(request_final_usage_json_str=json.dumps(usage))

    def _finish_reason(self, sequence: Sequence) -> FinishReason | None:
        if sequence.tokens[-1] in self._stop_tokens:
            return "stop"
        return "length" if len(sequence.tokens) >= self._max_length else None
