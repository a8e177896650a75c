"""What the scheduler asks of a cache that only some kinds of layer have.

The pages of full attention name every prefix, even in a model without such a layer. A side cache files its own parts
under those numbers, and a sequence resumes at the last page edge for which every cache has what it needs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from engine_worker.constants import PAGE
from engine_worker.scheduling.pool import Pool
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Chunk

# A chat template ends a prompt with a few tokens, such as `<think>`, that it leaves out of the next turn's.
PROMPT_TAIL = 8


@dataclass(frozen=True)
class Admission:
    """Where a sequence joins the cache. Both positions are page edges."""

    sequence: Sequence
    prefixes: list[int]  # of the pages that it shares
    start: int  # the first token that it computes

    @property
    def fork(self) -> int:
        """Where it parts from the prompts before it. Later ones are likely to part there too."""
        return len(self.prefixes) * PAGE

    @property
    def prompt_edge(self) -> int:
        """Where its request's other choices, and its conversation's next turn, can go on from."""
        return max(0, self.sequence.prompt_length - PROMPT_TAIL) // PAGE * PAGE


class SideCache(ABC):
    name: ClassVar[str]  # of its parts, in the metrics
    can_step_back: ClassVar[bool]  # whether a sequence can compute its last token again
    pool: Pool[int]  # by prefix number

    @abstractmethod
    def resumable(self, prefixes: list[int]) -> set[int]:
        """The positions within these pages from which a sequence could go on. 0 is always one."""

    def is_worth_waiting(self, admission: Admission) -> bool:
        """Whether a running sequence is about to leave something that this one could begin from."""
        return False

    @abstractmethod
    def can_admit(self, admission: Admission) -> bool: ...

    @abstractmethod
    def admit(self, admission: Admission) -> None: ...

    @abstractmethod
    def begin_step(self) -> None:
        """Frees what only the steps before this one needed."""

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Makes room for the next chunk of a sequence with this many tokens. False asks for a preemption."""
        return True

    @abstractmethod
    def add_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        """Fills in this cache's field of a chunk, which the sequence counts as scheduled already."""

    @abstractmethod
    def can_draft(self, sequence: Sequence, chunk: Chunk) -> bool: ...

    @abstractmethod
    def add_draft_token(self, sequence: Sequence, chunk: Chunk) -> None:
        """The token is at the chunk's end already."""

    @abstractmethod
    def end_draft(self, sequence: Sequence) -> None:
        """The sequence counts its accepted draft tokens as scheduled, and the others are wrong."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Keeps for later sequences only what lies within `sequence.scheduled`."""
