"""Decides which tokens each step computes.

There are no phases. A sequence has some tokens that are known and fewer that are scheduled, and a step spends
its budget on that gap, oldest sequence first. Shards run steps in order, and within a step they write every
key before they read any, so a page can be shared or handed on as soon as its step is scheduled.
"""

from collections import deque
from dataclasses import dataclass, field

from engine_worker.scheduling.pages import EMPTY_PREFIX, Content, PagePool
from engine_worker.scheduling.step import MAX_STEP_SEQUENCES, PAGE, Chunk, Step, pages_for


@dataclass(eq=False)
class Sequence:
    """One choice of a request. Its owner appends each sampled token."""

    request_id: str
    choice: int
    tokens: list[int]
    prompt_length: int
    unscored: int = 0  # tokens at the end of the prompt whose logprobs are still wanted. Its owner counts them off.
    reused: int | None = None  # prompt tokens that the prefix cache held when it was first admitted
    scheduled: int = 0
    pages: list[int] = field(default_factory=list)
    prefix: int = EMPTY_PREFIX  # the pool's number for the full pages that are scheduled
    finished: bool = False

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are needed."""
        return len(self.tokens) - 1 - self.unscored

    @property
    def is_decoding(self) -> bool:
        return self.scheduled + 1 >= len(self.tokens) > self.prompt_length

    def content(self, prefix: int, page_number: int) -> Content:
        return prefix, tuple(self.tokens[page_number * PAGE : (page_number + 1) * PAGE])


@dataclass
class Batch:
    step: Step
    sequences: list[Sequence]  # one for each chunk
    preempted: list[Sequence]

    def awaited_rows(self) -> list[tuple[int, Sequence, int]]:
        """Each row of this step's logits that is still needed, with its sequence and its position there.

        While the step was in flight, a sequence may have ended, or been preempted and got its logits already.
        """
        rows = [
            (sequence, position)
            for chunk, sequence in zip(self.step.chunks, self.sequences, strict=True)
            for position in range(chunk.end - chunk.logit_rows, chunk.end)
        ]
        return [
            (row, sequence, position)
            for row, (sequence, position) in enumerate(rows)
            if not sequence.finished and position >= sequence.first_wanted
        ]


@dataclass
class _Budget:
    """What is left for the step being scheduled."""

    tokens: int
    prefill: int
    logit_rows: int = MAX_STEP_SEQUENCES

    def allowance(self, is_decoding: bool) -> int:
        return 0 if self.logit_rows == 0 else self.tokens if is_decoding else min(self.tokens, self.prefill)

    def spend(self, chunk: Chunk) -> None:
        self.tokens -= len(chunk.tokens)
        self.prefill -= 0 if chunk.is_decode else len(chunk.tokens)
        self.logit_rows -= chunk.logit_rows


class Scheduler:
    """Every sequence must fit in the cache by itself."""

    def __init__(
        self,
        pages: int,
        max_sequences: int,
        step_tokens: int,
        prefill_beside_decoding: int,
        share_prefixes: bool,
        stages: int,
    ) -> None:
        self.pool = PagePool(pages)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self._max_sequences, self._step_tokens = max_sequences, step_tokens
        self._prefill_beside_decoding = prefill_beside_decoding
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
        decoding = sum(sequence.is_decoding for sequence in self.running)
        # Streams wait for the whole step, so it takes on little prefill, or little beside their own rows.
        prefill = max(self._prefill_beside_decoding, 2 * decoding) if decoding else self._step_tokens
        budget = _Budget(self._step_tokens, prefill)
        # Spread over as many steps as there are stages, the running sequences keep every stage busy.
        most = -(-len(self.running) // self._stages)
        for sequence in self.running:
            has_work = sequence.scheduled < len(sequence.tokens)
            if has_work and len(batch.sequences) < most and budget.allowance(sequence.is_decoding):
                self._add_chunk(batch, sequence, budget)
        while budget.allowance(is_decoding=False) and (admitted := self._admit()):
            self._add_chunk(batch, admitted, budget)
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
        if sequence.reused is None:
            sequence.reused = sequence.scheduled
        self.running.append(self.waiting.popleft())
        return sequence

    def _cached_pages(self, sequence: Sequence) -> tuple[list[int], int]:
        pages, prefix = [], EMPTY_PREFIX
        for number in range(sequence.first_wanted // PAGE):  # the cache holds no logits
            if (found := self.pool.find(sequence.content(prefix, number))) is None:
                break
            page, prefix = found
            pages.append(page)
        return pages, prefix

    def _add_chunk(self, batch: Batch, sequence: Sequence, budget: _Budget) -> None:
        start, is_decoding = sequence.scheduled, sequence.is_decoding
        first_logits = max(start, sequence.first_wanted)
        end = min(len(sequence.tokens), start + budget.allowance(is_decoding), first_logits + budget.logit_rows)
        tokens, pages = sequence.tokens[start:end], sequence.pages[: pages_for(end)]
        chunk = Chunk(sequence.request_id, start, tokens, pages, max(0, end - first_logits), is_decoding)
        sequence.scheduled = end
        batch.sequences.append(sequence)
        batch.step.chunks.append(chunk)
        budget.spend(chunk)
        if self._share_prefixes:
            for number in range(start // PAGE, end // PAGE):
                sequence.prefix = self.pool.publish(sequence.pages[number], sequence.content(sequence.prefix, number))

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.scheduled, sequence.prefix = [], 0, EMPTY_PREFIX
