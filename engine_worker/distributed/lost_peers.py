"""Ends the collectives of a shard whose group is lost. A GPU would otherwise spin in them for ever."""

import asyncio
import weakref
from typing import NoReturn, Protocol

POLL_S = 0.5


class PeerLostError(RuntimeError):
    pass


class Abortable(Protocol):
    def error(self) -> str | None:
        """What has gone wrong in the work that was queued, if anything."""

    def abort(self) -> None:
        """Must not block. Queued work ends with garbage for results, and later calls raise."""


# This process's communicators that wait on a device. Those that wait on the host end with their process.
communicators: weakref.WeakSet[Abortable] = weakref.WeakSet()


class PeerWatch:
    """Call `watch` and `abort` from one thread, because an abort frees what the other reads."""

    _reason: str | None = None

    async def watch(self) -> NoReturn:
        """Aborts and raises when a communicator reports an error, such as a link that only it uses being cut."""
        while True:
            for communicator in communicators:
                if error := communicator.error():
                    self.abort(error)
            self.check()
            await asyncio.sleep(POLL_S)

    def abort(self, reason: str) -> None:
        self._reason = self._reason or reason  # first, so that `check` raises before any garbage exists
        for communicator in communicators:
            communicator.abort()

    def check(self) -> None:
        """Call it between reading a step's results and passing them on."""
        if self._reason is not None:
            raise PeerLostError(self._reason)
