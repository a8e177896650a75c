"""Slots for the states of a draft model that has recurrent layers."""

from engine_worker.constants import NO_STATE
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import StateAccess

MOST_SEQUENCES = 16  # that draft at once. States are large, and drafting does not pay in a larger crowd.


class DraftStates:
    """A sequence has two: one after its own tokens, and one after the draft tokens that follow them.

    The first is never wrong, so after a rejected token the model goes on from there.
    """

    def __init__(self, max_sequences: int) -> None:
        self.slots = 2 * min(max_sequences, MOST_SEQUENCES)
        self._owners: list[Sequence | None] = [None] * (self.slots // 2)

    def claim(self, sequence: Sequence) -> bool:
        """Whether the sequence has slots, which it may take from one that is not running."""
        if sequence not in self._owners:
            unused = [number for number, owner in enumerate(self._owners) if owner is None or not owner.pages]
            if not unused:
                return False
            self._owners[unused[0]] = sequence
        return True

    def access(self, sequence: Sequence, was_known: int, start: int, known: int, end: int) -> StateAccess:
        """For a chunk from `start` to `end`, whose tokens from `known` on are draft tokens."""
        sure = 2 * self._owners.index(sequence)
        drafted = sure + 1
        source = NO_STATE if start == 0 else sure if start == was_known else drafted
        return StateAccess(source, [(known, sure)] * (known > start) + [(end, drafted)] * (end > known))
