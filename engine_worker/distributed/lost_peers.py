"""Ends the collectives of a shard whose group has lost another. It would otherwise wait in them for ever."""

import asyncio
from typing import NoReturn

from engine_worker.distributed.communicator import Communicator

POLL_S = 0.5


class PeerLostError(RuntimeError):
    pass


class PeerWatch:
    """Call `watch` and `abort` from one thread, because an abort frees what the other reads."""

    communicator: Communicator | None = None  # once the shard has joined others
    _reason: str | None = None

    async def watch(self) -> NoReturn:
        """Aborts and raises when the communicator reports an error, such as a link that only it uses being cut."""
        while True:
            if self.communicator is not None and (error := self.communicator.error()):
                self.abort(error)
            self.check()
            await asyncio.sleep(POLL_S)

    def abort(self, reason: str) -> None:
        self._reason = self._reason or reason  # first, so that `check` raises before any garbage exists
        if self.communicator is not None:
            self.communicator.abort()
            self.communicator = None  # its memory is freed with its last reference

    def check(self) -> None:
        """Call it between reading a step's results and passing them on."""
        if self._reason is not None:
            raise PeerLostError(self._reason)
