"""Decides which LoRA adapters the shards hold. A sequence may start only while its adapter has a slot.

Shards run steps in order, so a slot can be refilled as soon as the last step that reads it is scheduled.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from engine_worker.constants import NO_ADAPTER
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import AdapterLoad

ADAPTER_TURN = 128  # steps for which an adapter keeps its slot, once it runs, while another waits for one


@dataclass
class _Held:
    slot: int
    used_in: int  # the last step in which it had a sequence
    runs_since: int | None = None


class AdapterSlots:
    """An unused adapter is evicted first. If all are in use they take turns, so that none can keep another out."""

    def __init__(self, size: int, turn: int = ADAPTER_TURN) -> None:
        self.size = size
        self.held: dict[str, _Held] = {}  # by digest
        self.loads = 0
        self._turn = turn
        self._users = Counter[str]()
        self._wanted: dict[str, None] = {}  # adapters that have sequences and no slot, first in line first
        self._leaving: str | None = None  # has had its turn, and only finishes its prompts
        self._step = 0

    def add(self, sequence: Sequence) -> None:
        if digest := sequence.owner.adapter:
            self._users[digest] += 1
            if digest not in self.held:
                self._wanted[digest] = None

    def remove(self, sequence: Sequence) -> None:
        if digest := sequence.owner.adapter:
            self._users[digest] -= 1
            if digest in self.held:
                self.held[digest].used_in = self._step
            if not self._users[digest]:
                del self._users[digest]
                self._wanted.pop(digest, None)

    def admits(self, sequence: Sequence) -> bool:
        digest = sequence.owner.adapter
        return not digest or (digest in self.held and digest != self._leaving)

    def admit(self, sequence: Sequence) -> None:
        held = self.held.get(sequence.owner.adapter)
        sequence.adapter = held.slot if held else NO_ADAPTER
        if held and held.runs_since is None:
            held.runs_since = self._step

    def next_load(self, running: list[Sequence], preempt: Callable[[Sequence], None]) -> AdapterLoad | None:
        """Call it once for each step. A step loads at most one adapter, so that streams pause for one copy at most."""
        self._step += 1
        self._leaving = None
        if not self._wanted:
            return None
        slot = len(self.held)
        if slot == self.size:
            if (evicted := self._unused() or self._end_turn(running, preempt)) is None:
                return None
            slot = self.held.pop(evicted).slot
            if evicted in self._users:
                self._wanted[evicted] = None
        digest = next(iter(self._wanted))
        del self._wanted[digest]
        self.held[digest] = _Held(slot, self._step)
        self.loads += 1
        return AdapterLoad(digest, slot)

    def _unused(self) -> str | None:
        unused = (digest for digest in self.held if digest not in self._users)
        return min(unused, key=lambda digest: self.held[digest].used_in, default=None)

    def _end_turn(self, running: list[Sequence], preempt: Callable[[Sequence], None]) -> str | None:
        """Prompts are finished first, or without a prefix cache a long one might never get to its end."""
        began = {digest: held.runs_since for digest, held in self.held.items() if held.runs_since is not None}
        digest = min(began, key=began.__getitem__, default=None)
        if digest is None or self._step < began[digest] + self._turn:
            return None
        own = [sequence for sequence in running if sequence.owner.adapter == digest]
        if not all(sequence.is_decoding for sequence in own):
            self._leaving = digest
            return None
        for sequence in own:
            preempt(sequence)
        return digest
