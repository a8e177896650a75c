"""Runs one prompt to its end, and resumes it on another engine whenever its engine is lost."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from deployments.client.engine_client import (
    Attempt,
    EngineBusyError,
    EngineClient,
    EngineCrashedError,
    EngineLostError,
    EngineProfile,
    EngineRestartingError,
    GenerationError,
)
from deployments.client.produced import ProducedTokens
from deployments.client.versions import CurrentVersion
from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.data import Request
from engine_worker.data.output import FinalUsage, RequestOutput
from engine_worker.errors import PreparationError, RequestError
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.recorder import record

logger = logging.getLogger(__name__)

# A crash counts against every request on the engine, since any may have caused it. After a few, such requests are
# quarantined: they run one at a time, so only the culprit goes on crashing and is given up.
QUARANTINE_CRASHES, MAX_CRASHES = 2, 4
CLEARING_STEPS = 8  # this many steps on one engine reset a request's crash count
RETRY_PAUSE_S = 0.2
LAST_OUTPUT_TIMEOUT_S = 5  # outputs travel separately from the generate call, which may return first


class _Ending(Enum):
    FINISHED = auto()
    LOST = auto()
    BUSY = auto()
    RESTARTING = auto()
    SET_ASIDE = auto()  # paused here, for a slow reader or to leave quarantine; resumes once the reader catches up


class OutputSink(Protocol):
    version: WeightVersion | None

    @property
    def is_full(self) -> bool: ...

    async def wait_until_read(self) -> None: ...

    def put(self, request_id: str, output: RequestOutput, attempt: Attempt) -> None: ...

    def count_crash(self) -> None: ...

    def fail(self, error: Exception) -> None: ...


@dataclass
class Dispatcher:
    """Hands each engine output to its request, and holds the state that one model's requests share."""

    engine: EngineClient
    wait_s: float  # how long a request waits for an engine before it is given up
    recorder: EventTraceRecorder | None
    versions: CurrentVersion = field(default_factory=CurrentVersion)
    on_usage: Callable[[str, FinalUsage], None] = lambda attempt_id, usage: None  # abandoned attempts call it too
    receivers: dict[str, Callable[[RequestOutput], None]] = field(default_factory=dict)  # by attempt id
    calls: set[asyncio.Task[None]] = field(default_factory=set)
    quarantine: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_served: float = 0  # when an engine was last known to take requests

    def deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if receive := self.receivers.get(output.request_id):
                receive(output)
            if output.usage:
                self.on_usage(output.request_id, output.usage)


class ResumableRequest:
    """Gives the sink each token once, or an exception if it has to give up."""

    def __init__(self, produced: ProducedTokens, sink: OutputSink, dispatcher: Dispatcher) -> None:
        self._produced = produced
        self._sink = sink
        self._dispatcher = dispatcher
        self._begun_on: EngineProfile | None = None
        self._lost: tuple[str, ...] = ()
        self._crashes = 0
        self._steps = 0  # in the current attempt
        self._has_crashed = False  # whether the current attempt's replica has said so
        self._last_served = time.monotonic()

    async def run(self) -> None:
        try:
            for number in itertools.count():
                is_quarantined = self._crashes >= QUARANTINE_CRASHES
                async with self._dispatcher.quarantine if is_quarantined else nullcontext():
                    if is_quarantined:  # time spent waiting for the lock does not count against the timeout
                        self._last_served = max(self._last_served, self._dispatcher.last_served)
                    attempt = Attempt(self._wait_left(), self._begun_on, self._lost, is_quarantined, self._sink.version)
                    if (ending := await self._attempt(self._produced.remainder(number), attempt)) is _Ending.FINISHED:
                        return
                    await self._prepare_retry(attempt, ending)
                if ending is _Ending.SET_ASIDE:
                    await self._sink.wait_until_read()
                    self._last_served = time.monotonic()
        except Exception as error:
            self._sink.fail(error)

    async def _attempt(self, request: Request, attempt: Attempt) -> _Ending:
        dispatcher = self._dispatcher
        record(dispatcher.recorder, request.id, "start attempt")
        ending: asyncio.Future[_Ending] = asyncio.get_running_loop().create_future()

        def receive(output: RequestOutput) -> None:
            try:
                if not ending.done() and (reason := self._receive(output, attempt)):
                    ending.set_result(reason)
            except Exception as error:  # must not affect the other requests in this batch of outputs
                logger.exception("Request %s could not take its output", request.id)
                ending.set_exception(GenerationError(f"The server could not read an output: {error!r}"))

        self._steps, self._has_crashed = 0, False
        dispatcher.receivers[request.id] = receive
        dispatcher.calls.add(call := asyncio.create_task(self._call(request, attempt, ending)))
        call.add_done_callback(dispatcher.calls.discard)
        reason = None
        try:
            return (reason := await ending)
        finally:
            del dispatcher.receivers[request.id]
            attempt.is_over = True
            if reason is not _Ending.FINISHED:
                call.cancel()
            how = reason.name.lower() if reason else "abandoned"
            replica = attempt.replica if attempt.is_accepted and reason is not _Ending.RESTARTING else None
            record(dispatcher.recorder, request.id, "finish attempt", ending=how, replica=replica, steps=self._steps)

    async def _call(self, request: Request, attempt: Attempt, ending: asyncio.Future[_Ending]) -> None:
        reason = _Ending.LOST
        try:
            await self._dispatcher.engine.generate(request, attempt)
            if not ending.done():
                await asyncio.wait([ending], timeout=LAST_OUTPUT_TIMEOUT_S)
        except (RequestError, PreparationError) as error:
            if not ending.done():
                ending.set_exception(error if isinstance(error, RequestError) else GenerationError(str(error)))
        except EngineBusyError:
            reason = _Ending.BUSY
        except EngineRestartingError:
            reason = _Ending.RESTARTING
        except Exception as error:
            self._has_crashed = isinstance(error, EngineCrashedError)
            logger.warning("Request %s has no engine: %s", request.id, str(error) or type(error).__name__)
        finally:
            if not ending.done():
                ending.set_result(reason)

    def _receive(self, output: RequestOutput, attempt: Attempt) -> _Ending | None:
        if not self._produced.append(output):
            return _Ending.LOST
        if self._steps == 0 and attempt.engine:
            self._dispatcher.last_served = time.monotonic()
            self._begun_on = self._begun_on or attempt.engine
        self._steps += 1
        self._sink.put(self._produced.request.id, output, attempt)
        if output.is_last:
            return _Ending.FINISHED
        if self._steps == CLEARING_STEPS:
            self._crashes = 0
        is_cleared = attempt.is_quarantined and self._crashes == 0
        return _Ending.SET_ASIDE if is_cleared or self._sink.is_full else None

    async def _prepare_retry(self, attempt: Attempt, ending: _Ending) -> None:
        """Counts a crash, or pauses if no engine ran the attempt. Raises if the request is to be given up."""
        # A replica goes on accepting requests for a moment after it has died, which is not a second crash.
        is_news = self._has_crashed or self._steps > 0 or attempt.replica not in self._lost
        is_crash = ending is _Ending.LOST and attempt.is_accepted and is_news
        if is_crash or self._steps or ending is _Ending.BUSY:
            self._last_served = self._dispatcher.last_served = time.monotonic()
        if is_crash or ending is _Ending.RESTARTING:
            self._lost = (*(each for each in self._lost if each != attempt.replica), str(attempt.replica))
        if is_crash:
            self._crashes += 1
            self._sink.count_crash()
        if self._crashes >= MAX_CRASHES:
            raise GenerationError(f"This request was given up: {MAX_CRASHES} engines in a row died while running it.")
        if ending is not _Ending.SET_ASIDE and not is_crash:
            if self._wait_left() <= RETRY_PAUSE_S:
                wait_s = self._dispatcher.wait_s
                cause = f"No engine could take this request for {wait_s:g} s." if wait_s else "The engine has stopped."
                raise EngineLostError(cause)
            if ending is not _Ending.RESTARTING:  # the next attempt goes elsewhere, or is held by that replica
                await asyncio.sleep(RETRY_PAUSE_S)

    def _wait_left(self) -> float:
        return self._last_served + self._dispatcher.wait_s - time.monotonic()
