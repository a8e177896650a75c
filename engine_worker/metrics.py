"""Running totals of a request and of an engine, under the names that MLC-LLM gives them. Times are in seconds."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from engine_worker.scheduling.step import Chunk

LARGEST_TIMED_BATCH = 64


@dataclass
class RequestMetrics:
    prompt_tokens: int
    choices: int
    completion_tokens: int = 0  # drawn by this engine, so without those that a request came with
    prefill_tokens: int = 0  # computed, so without cache hits and with what preemption repeats
    decode_tokens: int = 0
    preemptions: int = 0
    added_at: float = field(default_factory=time.monotonic)
    scheduled_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float = 0

    def count_chunk(self, chunk: Chunk) -> None:
        self.scheduled_at = self.scheduled_at or time.monotonic()
        if chunk.is_decode:
            self.decode_tokens += len(chunk.tokens)
        else:
            self.prefill_tokens += len(chunk.tokens)

    def count_token(self, now: float) -> None:
        self.completion_tokens += 1
        self.first_token_at, self.last_token_at = self.first_token_at or now, now

    def report(self) -> dict[str, float]:
        report = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "prefill_tokens": self.prefill_tokens,
            "decode_tokens": self.decode_tokens,
            "jump_forward_tokens": 0,  # a grammar's fixed text is decoded like any other
            "preemptions": self.preemptions,
            "end_to_end_latency_s": time.monotonic() - self.added_at,
        }
        if self.first_token_at is not None:
            waiting, decoding = self.first_token_at - self.added_at, self.last_token_at - self.first_token_at
            report |= {"ttft_s": waiting, "prefill_tokens_per_s": self.prefill_tokens / waiting}
            if self.decode_tokens and decoding:
                report["decode_tokens_per_s"] = self.decode_tokens / decoding
                report["inter_token_latency_s"] = decoding * self.choices / self.decode_tokens
        return report


class EngineMetrics:
    def __init__(self) -> None:
        counts = ("prompt_tokens", "completion_tokens", "prefill_tokens", "decode_tokens", "jump_forward_tokens")
        times = ("engine_prefill_time", "engine_decode_time", "engine_jump_forward_time")
        self._sums: dict[str, float] = dict.fromkeys(counts + times, 0)
        self._finished_requests = self.preemptions = 0
        self._last_finished_request: dict[str, float] = {}
        self._steps_by_size: dict[int, int] = defaultdict(int)
        self._time_by_size: dict[int, float] = defaultdict(float)

    def count_step(self, chunks: list[Chunk], seconds: float) -> None:
        """A step that does both kinds of work shares its time out by tokens."""
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        decoded = sum(len(chunk.tokens) for chunk in chunks if chunk.is_decode)
        for kind, count in (("prefill", tokens - decoded), ("decode", decoded)):
            self._sums[f"{kind}_tokens"] += count
            self._sums[f"engine_{kind}_time"] += seconds * count / tokens
        if decoded == tokens <= LARGEST_TIMED_BATCH:
            self._time_by_size[tokens] += seconds if self._steps_by_size[tokens] else 0  # the first is a warm-up
            self._steps_by_size[tokens] += 1

    def count_request(self, request: RequestMetrics) -> None:
        self._finished_requests += 1
        self._sums["prompt_tokens"] += request.prompt_tokens
        self._sums["completion_tokens"] += request.completion_tokens
        self._last_finished_request = request.report()

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {f"{name}_sum": total for name, total in self._sums.items()}
        for kind in ("prefill", "decode"):
            if seconds := self._sums[f"engine_{kind}_time"]:
                report[f"{kind}_tokens_per_s"] = self._sums[f"{kind}_tokens"] / seconds
        by_size: dict[str, float] = {}
        for size, steps in sorted(self._steps_by_size.items()):
            if steps > 1:
                by_size[f"mean{{batch_size={size}}}"] = self._time_by_size[size] / (steps - 1)
                by_size[f"count{{batch_size={size}}}"] = steps - 1
        return report | {
            "finished_requests": self._finished_requests,
            "preemptions": self.preemptions,
            "last_finished_request": self._last_finished_request,
            "decode_time_by_batch_size": by_size,
            "draft_time_by_batch_size": {},
            "verify_time_by_batch_size": {},
        }


def added_up(reports: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Several engines' reports as one. What cannot be added stays under `replicas`."""
    first, *others = reports.values()
    if not others:
        return first
    counts = [name for name, value in first.items() if not (isinstance(value, dict) or name.endswith("_per_s"))]
    return {name: sum(report[name] for report in reports.values()) for name in counts} | {"replicas": reports}
