"""Decides which tokens each step computes.

There are no phases. A sequence has some tokens that are known and fewer that are scheduled, and a step spends
its budget on that gap, oldest sequence first. Shards run steps in order, and within a step they write every
key before they read any, so a page can be shared or handed on as soon as its step is scheduled.
"""

from collections import deque
from dataclasses import dataclass, field

from engine_worker.scheduling.pages import EMPTY_PREFIX, Content, PagePool
from engine_worker.scheduling.step import PAGE, Chunk, Step, pages_for


@dataclass(eq=False)
class Sequence:
    """One choice of a request. Its owner appends each sampled token."""

    request_id: str
    choice: int
    tokens: list[int]
    prompt_length: int
    scheduled: int = 0
    pages: list[int] = field(default_factory=list)
    prefix: int = EMPTY_PREFIX  # the pool's number for the full pages that are scheduled
    finished: bool = False

    def content(self, prefix: int, page_number: int) -> Content:
        return prefix, tuple(self.tokens[page_number * PAGE : (page_number + 1) * PAGE])


@dataclass
class Batch:
    step: Step
    sequences: list[Sequence]  # one for each chunk
    preempted: list[Sequence]

    def awaiting_tokens(self) -> list[tuple[int, Sequence]]:
        """Each sequence that this step's logits advance, with its row of them.

        While the step was in flight, a sequence may have ended, or been preempted and got its token already.
        """
        wanting = [pair for pair in zip(self.step.chunks, self.sequences, strict=True) if pair[0].wants_logits]
        return [
            (row, sequence)
            for row, (chunk, sequence) in enumerate(wanting)
            if not sequence.finished and len(sequence.tokens) == chunk.end
        ]


class Scheduler:
    """Every sequence must fit in the cache by itself."""

    def __init__(self, pages: int, max_sequences: int, step_tokens: int, share_prefixes: bool, stages: int) -> None:
        self.pool = PagePool(pages)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self._max_sequences, self._step_tokens = max_sequences, step_tokens
        self._share_prefixes, self._stages = share_prefixes, stages

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> Batch:
        """The next step, which has no chunks if nothing can run yet."""
        batch = Batch(Step([]), [], self._make_room())
        budget = self._step_tokens
        # Spread over as many steps as there are stages, the running sequences keep every stage busy.
        most = -(-len(self.running) // self._stages)
        for sequence in self.running:
            if budget > 0 and len(batch.sequences) < most and sequence.scheduled < len(sequence.tokens):
                budget -= self._add_chunk(batch, sequence, budget)
        while budget > 0 and (admitted := self._admit()):
            budget -= self._add_chunk(batch, admitted, budget)
        return batch

    def _make_room(self) -> list[Sequence]:
        """Gives each running sequence pages for all its tokens, at the cost of the youngest ones."""
        preempted, served = [], 0
        while served < len(self.running):
            sequence = self.running[served]
            if len(sequence.pages) * PAGE >= len(sequence.tokens):
                served += 1
            elif self.pool.available > 0:
                sequence.pages.append(self.pool.take())
            else:
                youngest = self.running.pop()
                self._release(youngest)
                self.waiting.appendleft(youngest)
                preempted.append(youngest)
        return preempted

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_sequences:
            return None
        sequence = self.waiting[0]
        shared, prefix = self._cached_pages(sequence)
        fresh = pages_for(len(sequence.tokens)) - len(shared)
        revived = sum(not self.pool.is_in_use(page) for page in shared)
        # Without a spare page for each running sequence, the newcomer would be preempted almost at once.
        if fresh + revived + len(self.running) > self.pool.available:
            return None
        for page in shared:
            self.pool.share(page)
        sequence.pages = shared + [self.pool.take() for _ in range(fresh)]
        sequence.scheduled, sequence.prefix = len(shared) * PAGE, prefix
        self.running.append(self.waiting.popleft())
        return sequence

    def _cached_pages(self, sequence: Sequence) -> tuple[list[int], int]:
        pages, prefix = [], EMPTY_PREFIX
        # The last token is always computed, for its logits.
        for number in range((len(sequence.tokens) - 1) // PAGE):
            if (found := self.pool.find(sequence.content(prefix, number))) is None:
                break
            page, prefix = found
            pages.append(page)
        return pages, prefix

    def _add_chunk(self, batch: Batch, sequence: Sequence, budget: int) -> int:
        start, known = sequence.scheduled, len(sequence.tokens)
        sequence.scheduled = end = min(known, start + budget)
        batch.sequences.append(sequence)
        batch.step.chunks.append(
            Chunk(
                request_id=sequence.request_id,
                start=start,
                tokens=sequence.tokens[start:end],
                pages=sequence.pages[: pages_for(end)],
                wants_logits=end == known,
                is_decode=start == known - 1 and known > sequence.prompt_length,
            )
        )
        if self._share_prefixes:
            for number in range(start // PAGE, end // PAGE):
                sequence.prefix = self.pool.publish(sequence.pages[number], sequence.content(sequence.prefix, number))
        return end - start

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.scheduled, sequence.prefix = [], 0, EMPTY_PREFIX
