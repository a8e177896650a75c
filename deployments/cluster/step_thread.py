"""The thread that runs a shard's steps, from when its group connects until the group loses a shard."""

import asyncio
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from engine_worker.distributed.lost_peers import PeerWatch


class StepThread:
    def __init__(self) -> None:
        self.peers = PeerWatch()
        self.is_running = False
        self._stop: Callable[[], None] = lambda: None
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()  # so that a waiter that is cancelled leaves it alone

    def start(self, loop: Callable[[], None], stop: Callable[[], None]) -> None:
        """`stop` must make `loop` return once it is between steps."""

        def run() -> None:
            try:
                loop()
            except Exception as error:
                self.is_running = False
                self._ended.set_exception(error)
            else:
                self._ended.set_result(None)

        self.is_running, self._stop = True, stop
        self._thread = threading.Thread(target=run, name="steps", daemon=True)
        self._thread.start()

    async def watch(self) -> None:
        """Raises when a step fails, or the collectives are aborted."""
        await asyncio.gather(asyncio.wrap_future(self._ended), self.peers.watch())

    def interrupt(self, reason: str) -> None:
        """Ends the loop, even from inside a collective."""
        self.is_running = False
        self.peers.abort(reason)
        self._stop()
        self._stop = lambda: None  # it holds the engine

    async def wait_until_ended(self) -> None:
        await asyncio.to_thread(self._thread.join)
        if error := self._ended.exception():
            traceback.clear_frames(error.__traceback__)  # they hold the engine and the step's tensors
