"""One request's progress through the engine."""

import json
import time

import msgspec

from engine_worker.data import FinishReason, SingleRequestStreamOutput
from engine_worker.generation_config import GenerationConfig
from engine_worker.sampling.sampler import Draw, Sample, uniform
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

    def draw(self, sequence: Sequence, row: int) -> Draw:
        config = self.config
        number = uniform(config.seed, sequence.choice, len(sequence.tokens))
        top_logprobs = config.top_logprobs if config.logprobs else None
        return Draw(self.request_id, row, config.temperature, config.top_p, number, top_logprobs)

    def advance(self, sequence: Sequence, sample: Sample | None) -> SingleRequestStreamOutput:
        """Appends the sequence's next token."""
        if sample is None:
            error = f"The model gave logits that are not finite for position {len(sequence.tokens)}."
            return SingleRequestStreamOutput(finish_reason="error", error=error)
        sequence.tokens.append(sample.token_id)
        self._first_token_at = self._first_token_at or time.monotonic()
        logprobs = [msgspec.json.encode(sample).decode()] if self.config.logprobs else None
        return SingleRequestStreamOutput([sample.token_id], logprobs, self._finish_reason(sequence))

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
