"""Writes a request, and its explanation, as spans. They hold ids and counts, and no text of prompts or answers."""

from dataclasses import asdict
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context

from deployments.observability.metrics.request_log import RequestRecord
from deployments.observability.traces.explanation import Explanation
from deployments.observability.traces.intervals import Interval, time_by_name
from deployments.observability.traces.loads import ms

MAX_STRETCHES = 32
MAX_SHARDS = 32

# Fields of the request's log line that have a name in vLLM's spans or in OpenTelemetry's conventions.
KNOWN_NAMES = {
    "id": ("gen_ai.response.id", "gen_ai.request.id"),
    "model": ("gen_ai.request.model", "gen_ai.response.model"),
    "prompt_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    "completion_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    "queue_s": ("gen_ai.latency.time_in_queue",),
    "first_token_s": ("gen_ai.latency.time_to_first_token",),
    "duration_s": ("gen_ai.latency.e2e",),
    "cause": ("error.type",),
    "began_at": (),
}
# Parts that come with every step. They are counted in the span around them, or each token would make several.
WITHIN_STEPS = ("between steps", "sampling", "embedding", "proposal decode", "others'")


class RequestSpan:
    """The span of a request that has ended. It is sent by `end`, and until then can be given its explanation."""

    def __init__(self, tracer: Tracer, caller: Context, record: RequestRecord) -> None:
        self.id = record.id
        self._tracer = tracer
        self.began_at = int(record.began_at * 1e9)
        self._ended_at = self.began_at + int((record.duration_s or 0) * 1e9)
        fields = {name: value for name, value in record.summary().items() if value is not None}
        attributes = {key: fields[name] for name in fields for key in KNOWN_NAMES.get(name, [f"shardserve.{name}"])}
        self._span = tracer.start_span("llm_request", caller, SpanKind.SERVER, attributes, start_time=self.began_at)
        # As for any HTTP server's span, a client's mistake or its hanging up is no error.
        if record.cause in ("fault", "unavailable"):
            self._span.set_status(StatusCode.ERROR, record.reason)

    @property
    def is_sampled(self) -> bool:
        return self._span.is_recording()

    def add(self, explanation: Explanation) -> None:
        parent, lead = set_span_in_context(self._span), explanation.recording.wall_clock_offset

        def child(name: str, start: int, end: int, attributes: dict[str, Any]) -> None:
            start, end = (min(max(at + lead, self.began_at), self._ended_at) for at in (start, end))
            self._tracer.start_span(name, parent, attributes=attributes, start_time=start).end(end)

        self._span.set_attributes(_times(explanation.parts))
        found = {"waited_for": explanation.waited_for, "notes": explanation.notes, "missing": explanation.missing}
        self._span.set_attributes({f"shardserve.{name}": value for name, value in found.items() if value})
        for name, parts in _stretches(explanation.parts):
            child(name, parts[0].start, parts[-1].end, _times(parts))
        shards = {process.name: process for process in explanation.recording.processes}
        for load in sorted(explanation.loads, key=lambda load: -load.held_up_ms)[:MAX_SHARDS]:
            steps, offset = shards[load.name].steps.values(), shards[load.name].offset
            start, end = min(step.began_at for step in steps) - offset, max(step.at for step in steps) - offset
            attributes = {f"shardserve.{key}": value for key, value in asdict(load).items() if key != "name"}
            child(f"stage {load.stage} rank {load.rank}", start, end, attributes)

    def end(self) -> None:
        self._span.end(self._ended_at)


def _stretches(parts: list[Interval]) -> list[tuple[str, list[Interval]]]:
    """Runs of parts, each under one name. If there are too many, the last has all the rest."""
    runs: list[tuple[str, list[Interval]]] = []
    for part in parts:
        if part.name == "ingress":  # it is the time of the request's own span
            continue
        name = "decode" if part.name.startswith(("decode", "verify")) else part.name
        last = runs[-1][0] if runs else None
        if name == last or (last in ("prefill", "decode") and name.startswith(WITHIN_STEPS)):
            runs[-1][1].append(part)
        else:
            runs.append((name, [part]))
    if len(runs) > MAX_STRETCHES:
        runs[MAX_STRETCHES - 1 :] = [("the rest", [part for _, run in runs[MAX_STRETCHES - 1 :] for part in run])]
    return runs


def _times(parts: list[Interval]) -> dict[str, float]:
    times = time_by_name(parts).items()
    return {"shardserve.ms." + name.replace("'", "").replace(" ", "_"): ms(time) for name, time in times}
