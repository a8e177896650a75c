"""Gives each sequence a slot for the state of its recurrent layers, and keeps snapshots for the prefix cache.

A state cannot be cut back to an earlier token, and is as large as thousands of tokens' keys. So a snapshot is taken
only where another sequence is likely to begin: at a fork, at the end of a prompt, and at a sequence's last page edge.

A step reads and writes slots in no fixed order, so one that it touches serves no other sequence until the next step.
"""

from dataclasses import dataclass, field

from engine_worker.constants import NO_STATE, PAGE
from engine_worker.scheduling.pool import Pool
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.side_cache import Admission, SideCache
from engine_worker.scheduling.step import Chunk, StateAccess

FORK_GAIN = 4 * PAGE  # the fewest tokens that a snapshot at a fork must save


@dataclass
class _Slots:
    """One running sequence's."""

    own: int  # updated in place
    source: int  # has the state after the scheduled tokens
    borrowed: list[int]  # the snapshot that it begins from, until it has read it
    planned: list[int]  # positions at which it has yet to take a snapshot
    edge: int | None = None  # has the state at `edge_position`. It becomes a snapshot when the sequence leaves.
    edge_position: int = 0  # 0 if a snapshot has a later state
    drafts: dict[int, int] = field(default_factory=dict)  # the state after each draft token, by position


class StateCache(SideCache):
    name = "states"
    can_step_back = False

    def __init__(self, slots: int, share_prefixes: bool) -> None:
        """It needs two slots or more. A snapshot for which there is no slot is left out."""
        self.pool = Pool(slots)
        self._share_prefixes = share_prefixes
        self._running: dict[Sequence, _Slots] = {}
        self._read: list[int] = []  # snapshots that the step being scheduled reads
        self._written: list[int] = []

    def resumable(self, prefixes: list[int]) -> set[int]:
        return {0} | {pages * PAGE for pages, prefix in enumerate(prefixes, 1) if prefix in self.pool}

    def is_worth_waiting(self, admission: Admission) -> bool:
        sequence = admission.sequence
        return self._snapshot(admission) in self._written or any(
            admission.start < position <= sequence.first_wanted
            and other.owner.cache_scope == sequence.owner.cache_scope
            and other.tokens[:position] == sequence.tokens[:position]
            for other, slots in self._running.items()
            for position in slots.planned
        )

    def can_admit(self, admission: Admission) -> bool:
        snapshot = self._snapshot(admission)
        return self.pool.available > (snapshot != NO_STATE and not self.pool.is_in_use(snapshot))

    def admit(self, admission: Admission) -> None:
        if (snapshot := self._snapshot(admission)) != NO_STATE:
            self.pool.share(snapshot)
        planned = {admission.prompt_edge} if self._share_prefixes and admission.prompt_edge > admission.start else set()
        if admission.fork >= admission.start + FORK_GAIN:
            planned.add(admission.fork)
        borrowed = [] if snapshot == NO_STATE else [snapshot]
        self._running[admission.sequence] = _Slots(self.pool.take(), snapshot, borrowed, sorted(planned))

    def begin_step(self) -> None:
        self.pool.release(self._written + self._read)
        self._read, self._written = [], []

    def add_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        slots, end = self._running[sequence], chunk.end
        saves = self._take_snapshots(sequence, slots, end) if slots.planned else []
        edge = end - end % PAGE
        if saves and saves[-1][0] == edge:
            slots.edge_position = 0
        elif edge > chunk.start and self._share_prefixes:
            if slots.edge is None and self.pool.available:
                slots.edge = self.pool.take()
            if slots.edge is not None:
                slots.edge_position = edge
                saves.append((edge, slots.edge))
        chunk.states = StateAccess(slots.source, [*saves, (end, slots.own)])
        slots.source = slots.own
        if slots.borrowed:
            self._read.append(slots.borrowed.pop())

    def can_draft(self, sequence: Sequence, chunk: Chunk) -> bool:
        return self.pool.available > 0

    def add_draft_token(self, sequence: Sequence, chunk: Chunk) -> None:
        assert chunk.states is not None
        self._running[sequence].drafts[chunk.end] = slot = self.pool.take()
        chunk.states.saves.append((chunk.end, slot))

    def end_draft(self, sequence: Sequence) -> None:
        slots = self._running[sequence]
        for position, slot in slots.drafts.items():
            unused: int | None = slot
            if position <= sequence.scheduled:
                slots.source = slot
                if position % PAGE == 0 and self._share_prefixes:
                    unused, slots.edge, slots.edge_position = slots.edge, slot, position
                else:
                    unused, slots.own = slots.own, slot
            if unused is not None:
                self.pool.release([unused])
        slots.drafts = {}

    def release(self, sequence: Sequence) -> None:
        slots = self._running.pop(sequence)
        self.pool.release([slots.own, *slots.borrowed, *slots.drafts.values()])
        if slots.edge is not None:
            if 0 < slots.edge_position <= min(sequence.scheduled, len(sequence.prefixes) * PAGE):
                self.pool.keep(slots.edge, sequence.prefixes[slots.edge_position // PAGE - 1])
            self.pool.release([slots.edge])

    def _snapshot(self, admission: Admission) -> int:
        return self.pool[admission.prefixes[admission.start // PAGE - 1]] if admission.start else NO_STATE

    def _take_snapshots(self, sequence: Sequence, slots: _Slots, end: int) -> list[tuple[int, int]]:
        saves = []
        while slots.planned and slots.planned[0] <= end:
            position = slots.planned.pop(0)
            if (prefix := sequence.prefixes[position // PAGE - 1]) not in self.pool and self.pool.available:
                self._written.append(slot := self.pool.take())
                self.pool.keep(slot, prefix)
                saves.append((position, slot))
        return saves
