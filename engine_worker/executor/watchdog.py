"""Notices a group that dies or hangs. Each shard sends one small heartbeat a second, from a thread of its own.

A process that dies closes its connection. A stopped one, or a network failure, ends the heartbeats. A collective that
waits for ever leaves the heartbeats going, with no progress in any of them. A long step does none of these.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NoReturn, cast

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from engine_worker.coord import ShardCoord
from engine_worker.distributed.sockets import Address, connect_pusher, listen

HEARTBEAT_S = 1.0
# Limits count heartbeats rather than time, so that a pause of the watchdog itself blames nobody.
SILENT_HEARTBEATS = 5
STARTING_HEARTBEATS = 60  # imports and compilers hold the GIL for long
BETWEEN_STEPS_HEARTBEATS = 60  # a resumed request's grammar is replayed there, and debug functions run


class StepProgress(msgspec.Struct, array_like=True):
    """Reported by a shard that is inside a step, or by a leader that is busy between steps."""

    steps: int
    work: int  # grows while the shard computes, if its device can tell
    patience: int  # for how many heartbeats that device may show no progress


class Heartbeat(msgspec.Struct, array_like=True):
    shard: int
    progress: StepProgress | None


class HungError(RuntimeError):
    def __init__(self, message: str, lost: ShardCoord | None = None) -> None:
        super().__init__(message)
        self.lost = lost  # the shard at fault, if that is known


class LoopProgress:
    """The leader's progress. Its thread can also hang between steps, so each heartbeat pings the engine loop."""

    def __init__(self, in_step: Callable[[], StepProgress | None], ping: Callable[[], Future[None]]) -> None:
        self._in_step = in_step
        self._ping = ping
        self._pings = 0
        self._reply = ping()

    def __call__(self) -> StepProgress | None:
        if not self._reply.done():
            return self._in_step() or StepProgress(self._pings, 0, BETWEEN_STEPS_HEARTBEATS)
        self._pings = self._pings + 1
        self._reply = self._ping()
        return self._in_step()


class HeartbeatSender:
    def __init__(self, watchdog: Address, shard: int, progress: Callable[[], StepProgress | None]) -> None:
        self.stopped = threading.Event()
        threading.Thread(target=self._send, args=(watchdog, shard, progress), name="heartbeats", daemon=True).start()

    def _send(self, watchdog: Address, shard: int, progress: Callable[[], StepProgress | None]) -> None:
        with connect_pusher(*watchdog) as socket:
            while not self.stopped.wait(HEARTBEAT_S):
                socket.send(msgspec.msgpack.encode(Heartbeat(shard, progress())))


class Watchdog:
    def __init__(self, coords: Sequence[ShardCoord], ip: str | None) -> None:
        """Without an `ip`, only shards on this host can reach it."""
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PULL)
        self._disconnects = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._connections: dict[int, ShardCoord] = {}  # by file descriptor; only those that sent a heartbeat
        self.address = listen(self._socket, ip)
        self.is_starting = True
        self._coords = coords
        self._leader = next(coord.index for coord in coords if coord.is_leader)
        self._silences = [0] * len(coords)
        self._stall = 0
        self._progress: list[StepProgress | None] = [None] * len(coords)

    async def watch(self) -> NoReturn:
        """Raises `HungError`, or goes on until it is cancelled."""
        with self._socket, self._disconnects:
            try:
                while True:
                    await self._watch_disconnects(HEARTBEAT_S)
                    self.check(await self._heartbeats())
            finally:
                self._socket.disable_monitor()

    def check(self, heartbeats: list[Heartbeat]) -> None:
        """Takes the heartbeats of one period. Raises `HungError` if a shard is silent or the group is stuck."""
        before = list(self._progress)
        min_limit = STARTING_HEARTBEATS if self.is_starting else 0
        self._silences = [silence + 1 for silence in self._silences]
        for heartbeat in heartbeats:
            self._silences[heartbeat.shard] = 0
            self._progress[heartbeat.shard] = heartbeat.progress
        if (silence := max(self._silences)) >= max(SILENT_HEARTBEATS, min_limit):
            coord = self._coords[self._silences.index(silence)]
            raise HungError(f"{coord} has been silent for {silence * HEARTBEAT_S:g} s", coord)
        # The leader takes part in every step, so if any shard is stuck, the leader soon is too.
        leader = self._progress[self._leader]
        self._stall = self._stall + 1 if leader and self._progress == before else 0
        if leader and self._stall >= max(leader.patience, min_limit):
            stuck = ", ".join(str(coord) for coord in self._coords if self._progress[coord.index])
            raise HungError(f"no shard has made progress for {self._stall * HEARTBEAT_S:g} s; waiting are {stuck}")

    async def _heartbeats(self) -> list[Heartbeat]:
        heartbeats = []
        while await self._socket.poll(0):
            frame = await self._socket.recv(copy=False)
            heartbeats.append(heartbeat := msgspec.msgpack.decode(frame.buffer, type=Heartbeat))
            self._connections[cast(int, frame.get(zmq.SRCFD))] = self._coords[heartbeat.shard]
        return heartbeats

    async def _watch_disconnects(self, period_s: float) -> None:
        """Faster than Ray, which waits a second or two for a cause when a shard dies with its node."""
        with suppress(TimeoutError):
            async with asyncio.timeout(period_s):
                while True:
                    await self._disconnects.poll()  # a timeout during `recv` could lose the event it had just read
                    closed = parse_monitor_message(await self._disconnects.recv_multipart())["value"]
                    # At start-up no stream is waiting, so wait for Ray's report, which may say that memory ran out.
                    if (coord := self._connections.pop(closed, None)) and not self.is_starting:
                        raise HungError(f"{coord} has died, or its connection has been cut", coord)
