"""Records what an engine does with each request between steps. Without a recorder, it does nothing."""

from engine_worker.scheduling.batch import Batch
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.recorder import record


class RequestTrace:
    def __init__(self, recorder: EventTraceRecorder | None) -> None:
        self._recorder = recorder
        self._queued: dict[str, int | None] = {}  # the choice that was preempted, or None for a new request

    def added(self, request_id: str, prompt_tokens: int) -> None:
        record(self._recorder, request_id, "request added to engine", prompt_tokens=prompt_tokens)
        self._enqueue(request_id, None)

    def scheduled(self, batch: Batch) -> None:
        for sequence in batch.preempted:
            record(self._recorder, sequence.request_id, "preempt", choice=sequence.choice)
            self._enqueue(sequence.request_id, sequence.choice)
        if self._queued:
            for sequence, chunk in batch.chunks.items():
                if self._queued.get(chunk.request_id, -1) in (None, sequence.choice):
                    label = "tokens" if self._queued[chunk.request_id] is None else "tokens_after_preemption"
                    self._dequeue(chunk.request_id)
                    if chunk.start:
                        record(self._recorder, chunk.request_id, "cache hit", **{label: chunk.start})

    def verified(self, request_id: str, drafted: int, accepted: int) -> None:
        record(self._recorder, request_id, "draft verification", drafted=drafted, accepted=accepted)

    def aborted(self, request_id: str) -> None:
        record(self._recorder, request_id, "abort")

    def ended(self, request_id: str, **counts: int) -> None:
        if request_id in self._queued:
            self._dequeue(request_id)
        record(self._recorder, request_id, "request left engine", **counts)

    def _enqueue(self, request_id: str, choice: int | None) -> None:
        if self._recorder is not None and request_id not in self._queued:
            self._queued[request_id] = choice
            record(self._recorder, request_id, "start queue", after_preemption=choice is not None)

    def _dequeue(self, request_id: str) -> None:
        del self._queued[request_id]
        record(self._recorder, request_id, "finish queue")
