"""Notices a group that hangs. Each shard sends one small pulse a second, from a thread of its own.

A stopped process or a cut network ends a shard's pulses. A collective that waits for ever leaves the pulses
going, with no progress in any of them. A long step does neither.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

import msgspec
import zmq

from engine_worker.models.layout import Place
from engine_worker.sockets import Address, connect_pusher, listen

PULSE_S = 1.0
# Limits count pulses rather than time, so that a pause of the watchdog itself blames nobody.
SILENT_PULSES = 5
STARTING_PULSES = 60  # imports and compilers keep Python's lock for long


class Progress(msgspec.Struct, array_like=True):
    """Of a shard that is inside a step."""

    steps: int
    work: int  # grows while the shard computes, if its device can tell
    patience: int  # the pulses for which that device may show nothing new


class Pulse(msgspec.Struct, array_like=True):
    shard: int
    progress: Progress | None


class HungError(RuntimeError):
    pass


class Pulses:
    def __init__(self, watchdog: Address, shard: int, progress: Callable[[], Progress | None]) -> None:
        self.stopped = threading.Event()
        threading.Thread(target=self._send, args=(watchdog, shard, progress), name="pulses", daemon=True).start()

    def _send(self, watchdog: Address, shard: int, progress: Callable[[], Progress | None]) -> None:
        with connect_pusher(*watchdog) as socket:
            while not self.stopped.wait(PULSE_S):
                socket.send(msgspec.msgpack.encode(Pulse(shard, progress())))


class Watchdog:
    def __init__(self, places: Sequence[Place], ip: str | None) -> None:
        """Without an `ip`, only shards on this host can reach it."""
        self._socket: zmq.Socket = zmq.Context.instance().socket(zmq.PULL)
        self.address, self.is_starting = listen(self._socket, ip), True
        self._places, self._leader = places, next(place.index for place in places if place.is_leader)
        self._silences, self._stall = [0] * len(places), 0
        self._progress: list[Progress | None] = [None] * len(places)

    async def watch(self) -> NoReturn:
        """Raises `HungError`, or goes on until it is cancelled."""
        with self._socket:
            while True:
                await asyncio.sleep(PULSE_S)
                pulses = []
                while self._socket.poll(0):
                    pulses.append(msgspec.msgpack.decode(self._socket.recv(), type=Pulse))
                self.check(pulses)

    def check(self, pulses: list[Pulse]) -> None:
        """Takes those that have come in one period."""
        before, least = list(self._progress), STARTING_PULSES if self.is_starting else 0
        self._silences = [silence + 1 for silence in self._silences]
        for pulse in pulses:
            self._silences[pulse.shard], self._progress[pulse.shard] = 0, pulse.progress
        if (silence := max(self._silences)) >= max(SILENT_PULSES, least):
            place = self._places[self._silences.index(silence)]
            raise HungError(f"{place} has been silent for {silence * PULSE_S:g} s")
        # The leader has a part in every step, so whatever is stuck, it soon is too.
        leading = self._progress[self._leader]
        self._stall = self._stall + 1 if leading and self._progress == before else 0
        if leading and self._stall >= max(leading.patience, least):
            stuck = ", ".join(str(place) for place in self._places if self._progress[place.index])
            raise HungError(f"no shard has made progress for {self._stall * PULSE_S:g} s; waiting are {stuck}")
