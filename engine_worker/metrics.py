"""Running totals of an engine."""

from dataclasses import dataclass

from engine_worker.generation import Generation
from engine_worker.scheduling.scheduler import Batch


@dataclass
class EngineMetrics:
    finished_requests: int = 0
    prompt_tokens_sum: int = 0
    completion_tokens_sum: int = 0
    prefill_tokens_sum: int = 0  # computed, so without cache hits and with what preemption repeats
    decode_tokens_sum: int = 0
    preemptions: int = 0
    engine_step_time_sum: float = 0.0

    def count_batch(self, batch: Batch) -> None:
        self.preemptions += len(batch.preempted)
        for chunk in batch.step.chunks:
            if chunk.is_decode:
                self.decode_tokens_sum += len(chunk.tokens)
            else:
                self.prefill_tokens_sum += len(chunk.tokens)

    def count_request(self, generation: Generation) -> None:
        self.finished_requests += 1
        self.prompt_tokens_sum += generation.prompt_tokens
        self.completion_tokens_sum += generation.completion_tokens
