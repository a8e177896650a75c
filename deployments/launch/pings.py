"""Finds the Serve actors that have stopped answering, and kills them, so that Ray or Serve starts others.

Nothing in Serve watches its controller, or a replica that is starting, and a hung replica first gets its grace period.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass

import psutil
import ray
from ray.actor import ActorHandle

from deployments.cluster.ray_compat import CONTROLLER, find_serve_actor, local_pid, ping

logger = logging.getLogger(__name__)

CHECK_S = 2
# Limits count checks rather than time, so that a pause of this process blames nobody.
SILENT_CHECKS = 15
STARTING_CHECKS = 60  # imports block an actor for long on a busy host


@dataclass
class _Pinged:
    actor: ActorHandle
    answer: ray.ObjectRef
    has_answered: bool = False
    silence: int = 0


class Pings:
    def __init__(self) -> None:
        self._pinged: dict[str, _Pinged] = {}

    def check(self, names: list[str], is_starting: bool) -> None:
        """Call it every `CHECK_S`, with the actors to watch and whether the whole server is still starting."""
        for name in self._pinged.keys() - names:
            _end_if_stopped(self._pinged.pop(name).actor)
        for name in names:
            with suppress(ValueError):  # it has just died
                self._check(name, is_starting)

    @property
    def is_controller_silent(self) -> bool:
        return (pinged := self._pinged.get(CONTROLLER)) is not None and not pinged.has_answered

    def _check(self, name: str, is_starting: bool) -> None:
        if (pinged := self._pinged.get(name)) is None or ray.wait([pinged.answer], timeout=0)[0]:
            actor = find_serve_actor(name)  # anew, since a new proxy has the old one's name
            if pinged is not None and actor != pinged.actor:
                _end_if_stopped(pinged.actor)
            self._pinged[name] = _Pinged(actor, ping(actor), pinged is not None and actor == pinged.actor)
            return
        pinged.silence += 1
        if pinged.silence >= (SILENT_CHECKS if pinged.has_answered and not is_starting else STARTING_CHECKS):
            logger.error("%s has not answered for %d s, and is killed", name, pinged.silence * CHECK_S)
            if not _end_if_stopped(pinged.actor):
                ray.kill(pinged.actor, no_restart=False)
            pinged.silence, pinged.has_answered = 0, False


def _end_if_stopped(actor: ActorHandle) -> bool:
    """Ray's own kill can leave a stopped process alive, with its memory and the ports that its successor needs."""
    with suppress(psutil.Error):
        if (pid := local_pid(actor)) is not None:
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_STOPPED and process.name().startswith("ray::"):
                process.kill()
                return True
    return False
