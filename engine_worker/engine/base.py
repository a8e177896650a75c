"""What an engine does whatever its model gives: it keeps requests, counts and traces them, and lets them go."""

import json
from abc import ABC, abstractmethod
from collections import abc
from typing import Any, Generic, Protocol, TypeVar

from engine_worker.config import EngineConfig
from engine_worker.data import Request
from engine_worker.data.occupancy import Occupancy
from engine_worker.data.output import FinalUsage, OutputCallback, RequestOutput
from engine_worker.engine.adapter_store import AdapterStore
from engine_worker.engine.metrics import EngineMetrics, RequestMetrics
from engine_worker.engine.request_trace import RequestTrace
from engine_worker.errors import RequestError, StepError
from engine_worker.executor.executor import Executor
from engine_worker.scheduling.limits import Limits
from engine_worker.scheduling.sequence import Sequence
from engine_worker.trace import EventTraceRecorder


class Prepared(Protocol):
    """An engine's state for one request."""

    request_id: str
    sequences: list[Sequence]
    metrics: RequestMetrics

    def usage(self) -> FinalUsage: ...


class Queue(Protocol):
    """A scheduler's sequences."""

    running: list[Sequence]
    waiting: set[Sequence]

    def add(self, sequence: Sequence) -> None: ...


State = TypeVar("State", bound=Prepared)


class BaseEngine(ABC, Generic[State]):
    """Not thread-safe: `EngineLoop` runs one for several threads."""

    _scheduler: Queue
    _in_flight: abc.Sized

    def __init__(
        self, config: EngineConfig, executor: Executor, limits: Limits, recorder: EventTraceRecorder | None
    ) -> None:
        runner = executor.runner
        self.on_outputs: OutputCallback = lambda outputs: None
        self.config = config.model_copy(update=limits.settings | {"quantization": runner.quantization})
        self.shard_fingerprint = runner.fingerprint
        self._executor = executor
        self._model = runner.checkpoint.model
        self._limits = limits
        self.adapters = AdapterStore(self.config, executor.runner.shards)
        self._trace = RequestTrace(recorder)
        self._requests: dict[str, State] = {}

    def add_request(self, request: Request) -> None:
        """Raises `RequestError`, and changes nothing, if the request cannot be served."""
        self.check_id(request.id)
        self.start(self.prepare(request))

    def check_id(self, request_id: str) -> None:
        if request_id in self._requests:
            raise RequestError(f"A request with the id {request_id!r} is still running.")

    @abstractmethod
    def prepare(self, request: Request) -> State:
        """The slow part of adding a request. Unlike the other methods, it may run on any thread, even mid-step."""

    def prepare_to_serve(self) -> None:
        """Builds now what a request would otherwise build while others wait."""

    def start(self, state: State) -> None:
        self._requests[state.request_id] = state
        for sequence in state.sequences:
            self._scheduler.add(sequence)
        self._trace.added(state.request_id, state.metrics.prompt_tokens)

    def abort_request(self, request_id: str) -> None:
        """Does nothing if the request has ended."""
        if (state := self._requests.get(request_id)) is None:
            return
        self._trace.aborted(request_id)
        self.on_outputs([self._abort(state)])

    def abort_all_requests(self) -> None:
        for request_id in list(self._requests):
            self.abort_request(request_id)

    @abstractmethod
    def step(self) -> None: ...

    def empty(self) -> bool:
        return not self._requests and not self._in_flight

    def reset(self) -> None:
        """Aborts every request, and clears the prefix cache and the metrics."""
        self.clear()
        self._metrics = EngineMetrics()

    def clear(self) -> None:
        """Aborts every request, and forgets all that the weights have computed: pages, states and encoded crops."""
        self.abort_all_requests()
        self._drain()
        self._reset_scheduling()

    def json_metrics(self) -> str:
        return json.dumps(self.metrics())

    def metrics(self) -> dict[str, Any]:
        return self._metrics.report() | self._levels()

    def occupancy(self) -> Occupancy:
        """It may run on any thread, even mid-step, and so it reads copies."""
        running = {sequence.request_id for sequence in self._scheduler.running.copy()}
        preempted = {id_ for id_, state in self._requests.copy().items() if state.metrics.preemptions}
        return Occupancy(self._levels(), running, preempted - running)

    def debug_call_func_on_all_workers(self, name: str, args: abc.Sequence[Any] | None = None) -> list[Any]:
        """Calls a registered TVM global function on every shard. Results come by stage, then by rank."""
        self._drain()  # a function may wait for its device, which may be waiting for the leader
        return self._executor.call_on_all_workers(name, args or ())

    def _levels(self) -> dict[str, int]:
        running, waiting = len(self._scheduler.running), len(self._scheduler.waiting)
        return {"running_sequences": running, "waiting_sequences": waiting, **self._cache_levels()}

    def _drain(self) -> None:
        try:
            while self._in_flight:
                self._finish_step()
        except Exception as error:
            raise StepError(f"A step failed: {error!r}") from error

    def _let_go(self, state: State) -> FinalUsage:
        """Of a request whose sequences have all left the scheduler."""
        del self._requests[state.request_id]
        self._trace.ended(state.request_id, **state.metrics.outcome())
        self._metrics.count_request(state.metrics)
        return state.usage()

    @abstractmethod
    def _abort(self, state: State) -> RequestOutput:
        """Lets the request go, and returns its last output."""

    @abstractmethod
    def _finish_step(self) -> None:
        """Finishes the oldest step in flight, and begins no other."""

    @abstractmethod
    def _reset_scheduling(self) -> None: ...

    @abstractmethod
    def _cache_levels(self) -> dict[str, int]: ...
