"""Running totals of a request and of an engine, under the names that MLC-LLM gives them. Times are in seconds."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from engine_worker.scheduling.step import Chunk, Step

LARGEST_TIMED_BATCH = 64


@dataclass
class RequestMetrics:
    prompt_tokens: int
    choices: int
    completion_tokens: int = 0  # sampled by this engine, so not those that a resumed request came with
    prefill_tokens: int = 0  # computed: excludes cache hits, and includes recomputation after preemption
    decode_tokens: int = 0  # counted when they arrive, since a GPU computes one more after a stop
    draft_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    added_at: float = field(default_factory=time.monotonic)
    scheduled_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float = 0

    def count_start(self) -> None:
        self.scheduled_at = self.scheduled_at or time.monotonic()

    def count_chunk(self, chunk: Chunk) -> None:
        self.count_start()
        if not chunk.is_decode:
            self.prefill_tokens += len(chunk.tokens)

    def count_draft(self, drafted: int, accepted: int) -> None:
        self.draft_tokens += drafted
        self.accepted_tokens += accepted
        self.decode_tokens += accepted

    def count_token(self, now: float) -> None:
        self.completion_tokens += 1
        self.first_token_at = self.first_token_at or now
        self.last_token_at = now

    def outcome(self) -> dict[str, int]:
        """The counts that a request's trace ends with."""
        drafts = {"drafted": self.draft_tokens, "accepted": self.accepted_tokens} if self.draft_tokens else {}
        return {"completion_tokens": self.completion_tokens} | drafts

    def report(self) -> dict[str, float]:
        report = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "prefill_tokens": self.prefill_tokens,
            "decode_tokens": self.decode_tokens,
            "jump_forward_tokens": 0,  # a grammar's fixed text is decoded like any other
            "draft_tokens": self.draft_tokens,
            "accepted_tokens": self.accepted_tokens,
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


class _TimesBySize:
    def __init__(self) -> None:
        self._counts: dict[int, int] = defaultdict(int)
        self._seconds: dict[int, float] = defaultdict(float)

    def add(self, size: int, seconds: float) -> None:
        if size <= LARGEST_TIMED_BATCH:
            self._seconds[size] += seconds if self._counts[size] else 0  # the first is a warm-up
            self._counts[size] += 1

    def report(self) -> dict[str, float]:
        report: dict[str, float] = {}
        for size, count in sorted(self._counts.items()):
            if count > 1:
                report[f"mean{{batch_size={size}}}"] = self._seconds[size] / (count - 1)
                report[f"count{{batch_size={size}}}"] = count - 1
        return report


class _AcceptanceCounts:
    """Counts by position in a verified chunk. Position 0 precedes the draft tokens, so it is always accepted."""

    def __init__(self) -> None:
        self._drafted: Counter[int] = Counter()
        self._accepted: Counter[int] = Counter()

    def add(self, drafted: int, accepted: int) -> None:
        self._drafted.update(range(drafted + 1))
        self._accepted.update(range(accepted + 1))

    def report(self) -> dict[str, Any]:
        if not self._drafted:
            return {}
        drafted = list(self._drafted.values())
        accepted = [self._accepted[step] for step in range(len(drafted))]
        shares = [kept / tried for kept, tried in zip(accepted, drafted, strict=True)]
        figures = {
            "accept_prob": enumerate(shares),
            "accept_rate": enumerate((later / max(1, earlier) for earlier, later in pairwise(accepted)), start=1),
            "accept_len": enumerate(accumulate(kept / drafted[0] for kept in accepted)),
        }
        named = {name: {f"{name}{{step={step}}}": x for step, x in values} for name, values in figures.items()}
        return {"spec_decode": {"draft_count": drafted, "accept_count": accepted, **named}}


class EngineMetrics:
    def __init__(self) -> None:
        counts = ("prompt_tokens", "completion_tokens", "prefill_tokens", "decode_tokens", "jump_forward_tokens")
        times = ("engine_prefill_time", "engine_decode_time", "engine_jump_forward_time")
        self._sums: dict[str, float] = dict.fromkeys((*counts, "draft_tokens", "accepted_tokens", *times), 0)
        self._finished_requests = self.preemptions = 0
        self._last_finished_request: dict[str, float] = {}
        self._times = {kind: _TimesBySize() for kind in ("decode", "draft", "verify")}
        self._acceptance = _AcceptanceCounts()

    def count_step(self, step: Step, seconds: float) -> None:
        """A mixed step's time is split between prefill and decode by rows. A step that encodes is all prefill."""
        rows = streams = prefilled = 0
        for chunk in step.chunks:
            rows += len(chunk.tokens)
            if chunk.is_decode:
                streams += 1
            else:
                prefilled += len(chunk.tokens)
        decoding_share = 0 if step.encoder_work else 1 - prefilled / rows
        self._sums["prefill_tokens"] += prefilled
        self._sums["engine_prefill_time"] += seconds * (1 - decoding_share)
        self._sums["decode_tokens"] += streams
        self._sums["engine_decode_time"] += seconds * decoding_share
        if decoding_share == 1:
            self._times["decode" if rows == streams else "verify"].add(rows, seconds)

    def count_drafting(self, sequences: int, seconds: float) -> None:
        self._times["draft"].add(sequences, seconds)

    def count_draft(self, drafted: int, accepted: int) -> None:
        self._sums["draft_tokens"] += drafted
        self._sums["accepted_tokens"] += accepted
        self._sums["decode_tokens"] += accepted
        self._acceptance.add(drafted, accepted)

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
        return report | {
            "finished_requests": self._finished_requests,
            "preemptions": self.preemptions,
            "last_finished_request": self._last_finished_request,
            **{f"{kind}_time_by_batch_size": times.report() for kind, times in self._times.items()},
            **self._acceptance.report(),
        }
