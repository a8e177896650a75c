"""One ingress's log of one model's requests. It lives outside the engines, so it survives their restarts."""

import json
import logging
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal

from deployments.client.engine_client import EngineLostError, GenerationError
from deployments.frontend.output_processor import OutputProcessor
from deployments.observability.metrics.totals import Totals
from engine_worker.data.output import FinalUsage, RequestOutput
from engine_worker.errors import RequestError
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.recorder import record as trace
from engine_worker.trace.snapshot import reply_id

logger = logging.getLogger(__name__)

MAX_CLIENT_ID = 128  # characters
REMEMBERED = 1024  # ended requests, kept because the final usage of a cancelled one arrives after its end
SHOWN = 50  # how many open requests the console lists, and how many ended ones
ENGINE_COUNTS = ("preemptions", "draft_tokens", "accepted_tokens")  # only the final usage has these

REASONS = {
    None: "Its client hung up.",
    "queue_full": "The queue was full.",
    "rate_limited": "Its key was at a limit.",
    "invalid": "The request could not be served as it was written. Its reply says why.",
    "unavailable": "The server could not take it just then.",
    "fault": "The server failed; its log has the cause.",
}

State = Literal["waiting", "running", "interrupted", "finished", "cancelled", "failed", "refused"]


@dataclass(eq=False)
class RequestRecord:
    """One HTTP request, with all its prompts and choices. Implements `StreamObserver`."""

    id: str
    client_id: str | None
    log: "RequestLog"
    model: str | None  # None if several are served, and the request was refused before one was chosen
    tenant: str = ""
    state: State = "waiting"
    cause: str | None = None  # of a refusal or a failure
    reason: str | None = None  # why it did not finish, in a sentence with no text of the user's
    replica: str | None = None  # the latest
    interruptions: int = 0  # times that an engine died under a prompt
    resumes: int = 0  # times that such a prompt gave output again
    queue_s: float | None = None
    first_token_s: float | None = None
    duration_s: float | None = None
    began_at: float = field(default_factory=time.time)
    _received_at: float = field(default_factory=time.monotonic)
    _sent_at: float | None = None
    _prompt_tokens: int = 0
    _attempts: dict[OutputProcessor, str] = field(default_factory=dict)  # the id in each prompt's latest output
    _unresumed: int = 0  # prompts
    # For each prompt that has had output, the time of each choice's latest token.
    _last_token_at: dict[OutputProcessor, list[float]] = field(default_factory=dict)
    _final_counts: Counter[str] = field(default_factory=Counter)  # set when it ends

    def on_send(self, processors: list[OutputProcessor]) -> None:
        self._sent_at = time.monotonic()
        self._attempts = {prompt: prompt.request.id for prompt in processors}
        self._prompt_tokens = sum(prompt.usage["prompt_tokens"] for prompt in processors)

    def on_crash(self) -> None:
        if self.duration_s is None:
            self.state = "interrupted"
            self.interruptions += 1
            self._unresumed = min(self._unresumed + 1, len(self._attempts))

    def on_finish(self) -> None:
        self.end("finished")

    def on_output(self, prompt: OutputProcessor, output: RequestOutput, replica: str | None) -> None:
        """Runs for every token."""
        if self.duration_s is not None:
            return
        self.replica, self.state = replica, "running"
        if self._attempts[prompt] != output.request_id:
            self._attempts[prompt] = output.request_id
            if self._unresumed:  # a prompt also gets a new attempt after a pause for a slow reader
                self._unresumed -= 1
                self.resumes += 1
        now = time.monotonic()
        last = self._last_token_at.get(prompt) or self._begin(prompt, output, now)
        for choice, choice_output in enumerate(output.choices):
            if choice_output.token_ids:
                if last[choice]:
                    self.log.totals.between_tokens.add(now - last[choice], len(choice_output.token_ids))
                elif self.first_token_s is None:
                    self.first_token_s = now - self._received_at
                    self.log.totals.first_token.add(self.first_token_s)
                last[choice] = now

    def end(self, state: State, error: Exception | None = None) -> None:
        """Only the first call counts."""
        if self.duration_s is None:
            self._final_counts = self.counts()
            self.state, self.cause = state, None if error is None else _cause(error)
            self.duration_s = time.monotonic() - self._received_at
            if state != "finished":
                self.reason = _own_words(error) if isinstance(error, GenerationError) else REASONS[self.cause]
            self.log.close(self)
            self._last_token_at, self._attempts = {}, {}  # frees the prompts

    def on_error(self, error: Exception) -> None:
        self.end("refused" if self._sent_at is None else "failed", error)

    def counts(self) -> Counter[str]:
        if self.duration_s is not None:
            return self._final_counts
        names = "prompt_tokens", "cached_tokens", "completion_tokens"
        tokens = {name: sum(prompt.usage[name] for prompt in self._last_token_at) for name in names}
        return Counter(**tokens, resumes=self.resumes, interruptions=self.interruptions)

    def summary(self) -> dict[str, Any]:
        """Contains no text from the user, except the client's request id."""
        return {
            "began_at": self.began_at,
            "id": self.id,
            "client_id": self.client_id,
            "model": self.model,
            "tenant": self.tenant or None,
            "state": self.state,
            "cause": self.cause,
            "queue_s": self.queue_s,
            "first_token_s": self.first_token_s,
            "duration_s": self.duration_s or time.monotonic() - self._received_at,
            "replica": self.replica,
            **self.counts(),
            "prompt_tokens": self._prompt_tokens,  # the totals count a prompt only once it has been computed
        }

    def _begin(self, prompt: OutputProcessor, output: RequestOutput, now: float) -> list[float]:
        if self._sent_at and self.queue_s is None:
            # Measured here, it includes routing and the wait for a step to end, and needs no clock synchronization.
            self.queue_s = max(0, now - self._sent_at - (output.choices[0].prefill_s or 0))
            self.log.totals.queue.add(self.queue_s)
        return self._last_token_at.setdefault(prompt, [0] * prompt.request.generation_config.n)


class RequestLog:
    """Not thread-safe: use it from one event loop."""

    def __init__(self, model: str, recorder: EventTraceRecorder | None = None) -> None:
        self.model = model
        self.on_close: Callable[[RequestRecord], None] = lambda record: None
        self._recorder = recorder
        self.totals = Totals()
        self._open: dict[str, RequestRecord] = {}
        self._closed: OrderedDict[str, RequestRecord] = OrderedDict()

    def open(self, request_id: str, client_id: str | None, tenant: str = "") -> RequestRecord:
        client_id = client_id[:MAX_CLIENT_ID] if client_id else None
        record = self._open[request_id] = RequestRecord(request_id, client_id, self, self.model, tenant)
        return record

    def close(self, record: RequestRecord) -> None:
        del self._open[record.id]
        outcome = str(record.cause) if record.state == "refused" else record.state
        self.totals.count(record.tenant, {**record.counts(), outcome: 1})
        if record.state == "finished" and record.duration_s:
            self.totals.duration.add(record.duration_s)
        # Ordinary refusals are not kept: in an overload they would evict the requests that explain it.
        if record.state != "refused" or record.cause == "fault":
            self._closed[record.id] = record
            if len(self._closed) > REMEMBERED:
                self._closed.popitem(last=False)
        if record.reason and record.cause not in ("queue_full", "rate_limited"):  # nor must an overload flood the trace
            trace(self._recorder, record.id, "request ended early", state=record.state, reason=record.reason)
        logger.info("%s", _log_line(record.summary()))
        self.on_close(record)

    def count_usage(self, attempt_id: str, usage: FinalUsage) -> None:
        """Counts an attempt's final usage, unless the attempt belongs to another model's log."""
        request_id = reply_id(attempt_id)
        if request_id in self._open or request_id in self._closed:
            self.totals.counts.update({name: usage.metrics.get(name, 0) for name in ENGINE_COUNTS})

    def totals_so_far(self) -> Totals:
        """A copy, with the tokens of requests that still run."""
        running = Totals()
        for record in self._open.values():
            running.count(record.tenant, record.counts())
        return self.totals + running

    def open_states(self) -> dict[str, str]:
        return {id_: record.state for id_, record in self._open.items()}

    def recent(self) -> list[dict[str, Any]]:
        """Summaries of the oldest open requests, and of the most recently ended."""
        entries = [*islice(self._open.values(), SHOWN), *islice(reversed(self._closed.values()), SHOWN)]
        return [record.summary() for record in entries]


def _cause(error: Exception) -> str:
    """A fixed word and not the error's message, which may quote the request."""
    status = 503 if isinstance(error, EngineLostError) else getattr(error, "status_code", 500)
    if status == 429:
        return getattr(error, "cause", "queue_full")
    return "invalid" if status < 500 or isinstance(error, RequestError) else "unavailable" if status == 503 else "fault"


def _own_words(error: GenerationError) -> str:
    """The message without what follows a colon, which is a library's error and may quote the request."""
    return str(error).partition(": ")[0].removesuffix(".") + "."


def _log_line(summary: dict[str, Any]) -> str:
    began = datetime.fromtimestamp(summary.pop("began_at"), UTC).isoformat(timespec="milliseconds")
    fields = (f"{name}={_log_value(value)}" for name, value in summary.items() if value is not None)
    return f"{began} request {' '.join(fields)}"


def _log_value(value: Any) -> str:
    """Quoted unless it is a plain word, so that a client's id cannot forge another field or log line."""
    if isinstance(value, float):
        return f"{value:.3f}"
    return str(value) if re.fullmatch(r"[\w./:-]+", str(value), re.ASCII) else json.dumps(value)
