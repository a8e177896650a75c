"""Decides which tokens each step computes.

There are no prefill and decode phases. A sequence has known tokens, of which some are already scheduled, and a step
spends its budget on the rest, oldest sequence first. Shards run steps in order, and within a step they write every
key before they read any, so a page can be shared or reused as soon as its step is scheduled.

A step may be scheduled while the one before is being sampled. A token that the host has not seen yet is then pending:
its chunk says which sample it is, and the device puts it in place. `Sequence.tokens` holds only known tokens.
"""

from collections import abc, deque
from dataclasses import dataclass, field

from engine_worker.constants import MAX_STEP_SEQUENCES, PAGE, PENDING_TOKEN
from engine_worker.scheduling.encoder_cache import NO_ENCODER, Crop, EncoderCache, EncoderShape
from engine_worker.scheduling.pages import EMPTY_PREFIX, PagePool
from engine_worker.scheduling.sequence import Sequence, common_length
from engine_worker.scheduling.side_cache import Admission, SideCache
from engine_worker.scheduling.step import Chunk, Step, pages_for

Row = tuple[int, Sequence, int]  # a row of a step's logits, its sequence, and its position there


@dataclass
class _Budget:
    """What is left for the step being scheduled."""

    tokens: int
    prefill: int
    logit_rows: int = MAX_STEP_SEQUENCES

    def allowance(self, is_decoding: bool) -> int:
        return 0 if self.logit_rows == 0 else self.tokens if is_decoding else min(self.tokens, self.prefill)

    def spend(self, tokens: int, logit_rows: int, is_decoding: bool) -> None:
        self.tokens -= tokens
        self.prefill -= 0 if is_decoding else tokens
        self.logit_rows -= logit_rows


@dataclass
class Batch:
    step: Step
    preempted: list[Sequence]
    budget: _Budget
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)  # the step's chunks, by sequence

    @property
    def has_work(self) -> bool:
        return bool(self.chunks or self.step.encoder_work)

    def is_row_valid(self, sequence: Sequence, position: int) -> bool:
        """Whether these are the logits that the sequence needs next, and follow no rejected draft token."""
        if position != sequence.first_wanted:
            return False
        chunk = self.chunks[sequence]
        if position == chunk.start or not chunk.is_decode:
            return True
        return sequence.tokens[chunk.start + 1 :] == chunk.tokens[1 : position + 1 - chunk.start]

    def awaited_rows(self) -> list[Row]:
        """The rows of this step's logits that may still be needed.

        While the step was in flight, a sequence may have ended, or been preempted and got its logits already.
        """
        rows = []
        first_row = 0
        for sequence, chunk in self.chunks.items():
            end = chunk.start + len(chunk.tokens)
            start = end - chunk.logit_rows
            position = len(sequence.tokens) - 1 - sequence.unscored  # `first_wanted`, without the cost of a call
            position = position if position > start else start
            while position < end and not sequence.finished:
                rows.append((first_row + position - start, sequence, position))
                position += 1
            first_row += chunk.logit_rows
        return rows


@dataclass(eq=False)
class Scheduler:
    """Every sequence must fit in the cache by itself."""

    pages: int
    max_sequences: int
    step_tokens: int
    prefill_beside_decoding: int
    share_prefixes: bool
    stages: int
    encoder: EncoderShape = NO_ENCODER
    side_caches: abc.Sequence[SideCache] = ()

    def __post_init__(self) -> None:
        self.pool = PagePool(self.pages)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self._crops = EncoderCache(self.encoder)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._keep_accepted_drafts(sequence)
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self, sampling: abc.Sequence[Row] = ()) -> Batch:
        """The next step, which has no work if nothing can run yet.

        `sampling` has the rows that are being sampled, of a step without draft tokens. Their sequences go on with
        pending tokens, so each must get its token, or finish, before the next call.
        """
        pending = {
            sequence: PENDING_TOKEN + number
            for number, (_, sequence, position) in enumerate(sampling)
            if position + 1 == len(sequence.tokens) == sequence.scheduled < sequence.max_length - 1
            and not sequence.draft_tokens
        }
        for sequence in self.running:
            if sequence.draft_tokens:
                self._keep_accepted_drafts(sequence)
        self._crops.begin_step()
        preempted = self._allocate_or_preempt(pending)
        for cache in self.side_caches:
            preempted += self._reserve_or_preempt(cache, pending)
        decoding = sum([sequence in pending or sequence.is_decoding for sequence in self.running])
        # Decodes wait for the whole step, so limit its prefill to a small amount, or to twice the decode rows.
        prefill = max(self.prefill_beside_decoding, 2 * decoding) if decoding else self.step_tokens
        batch = Batch(Step([]), preempted, budget := _Budget(self.step_tokens, prefill))
        # Spread over as many steps as there are stages, the running sequences keep every stage busy.
        max_chunks = -(-len(self.running) // self.stages)
        for sequence in self.running:
            if len(batch.chunks) == max_chunks or not (budget.tokens and budget.logit_rows):
                break
            if sequence in pending:
                self._add_pending(batch, sequence, pending[sequence])
                batch.step.pending_tokens = len(sampling)
            elif sequence.scheduled < len(sequence.tokens) and budget.allowance(sequence.is_decoding):
                self._add_chunk(batch, sequence)
        while budget.allowance(is_decoding=False) and (admitted := self._admit()):
            self._add_chunk(batch, admitted)
        return batch

    def add_draft_token(self, batch: Batch, sequence: Sequence, token: int) -> bool:
        """Adds to a decode chunk of the batch just scheduled, unless the budget is spent or pages are scarce."""
        chunk = batch.chunks[sequence]
        if not batch.budget.allowance(is_decoding=True):
            return False
        for cache in self.side_caches:
            if not cache.can_draft(sequence, chunk):
                return False
        if chunk.end % PAGE == 0:
            if len(sequence.pages) == len(chunk.pages):
                if self.pool.available < len(self.running):
                    return False
                sequence.pages = [*sequence.pages, self.pool.take()]
            chunk.pages.append(sequence.pages[len(chunk.pages)])
        sequence.draft_tokens.append(token)
        chunk.tokens.append(token)
        chunk.logit_rows += 1
        batch.budget.spend(1, 1, is_decoding=True)
        for cache in self.side_caches:
            cache.add_draft_token(sequence, chunk)
        return True

    def repeat_last_token(self, sequence: Sequence) -> None:
        """Schedules the last token again, because its logits cannot be trusted."""
        self._keep_accepted_drafts(sequence)
        sequence.draft_tokens = []
        if sequence.scheduled < len(sequence.tokens):
            return
        sequence.scheduled = len(sequence.tokens) - 1
        if not all(cache.can_step_back for cache in self.side_caches):
            # This is too rare to keep an earlier state for, so the sequence fills its pages again.
            for cache in self.side_caches:
                cache.release(sequence)
            sequence.scheduled = 0
            for cache in self.side_caches:
                cache.admit(Admission(sequence, [], 0))

    def _keep_accepted_drafts(self, sequence: Sequence) -> None:
        """After verification, counts accepted draft tokens as computed. The KV of rejected ones is overwritten."""
        if sequence.draft_tokens and sequence.scheduled < len(sequence.tokens):
            sequence.scheduled += common_length(sequence.draft_tokens, sequence.tokens[sequence.scheduled : -1])
            sequence.draft_tokens = []
            self._publish(sequence)
            for cache in self.side_caches:
                cache.end_draft(sequence)

    def _allocate_or_preempt(self, pending: dict[Sequence, int]) -> list[Sequence]:
        """Gives each running sequence pages for all its tokens, preempting the youngest ones if needed."""
        preempted = []
        for sequence in [
            each for each in self.running if len(each.pages) * PAGE < len(each.tokens) + (each in pending)
        ]:
            # A running sequence has pages, unless this loop has preempted it.
            while 0 < len(sequence.pages) * PAGE < len(sequence.tokens) + (sequence in pending):
                if self.pool.available > 0:
                    sequence.pages = [*sequence.pages, self.pool.take()]
                else:
                    preempted.append(self._preempt_youngest())
        return preempted

    def _reserve_or_preempt(self, cache: SideCache, pending: dict[Sequence, int]) -> list[Sequence]:
        cache.begin_step()
        preempted = []
        for sequence in list(self.running):
            while sequence.pages and not cache.reserve(sequence, len(sequence.tokens) + (sequence in pending)):
                preempted.append(self._preempt_youngest())
        return preempted

    def _preempt_youngest(self) -> Sequence:
        youngest = self.running.pop()
        self._release(youngest)
        self.waiting.appendleft(youngest)
        return youngest

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_sequences:
            return None
        # The encoder takes one crop at a time, and the next sequence may be able to share this one's pages.
        is_encoding = any(other.has_crops_ahead for other in self.running)
        if (sequence := next((each for each in self.waiting if not (is_encoding and each.crops)), None)) is None:
            return None
        shared, prefixes = self._cached_pages(sequence)
        fresh = pages_for(len(sequence.tokens)) - len(shared)
        revived = sum(not self.pool.is_in_use(page) for page in shared)
        # Without a spare page for each running sequence, the newcomer would be preempted almost at once.
        if fresh + revived + len(self.running) > self.pool.available:
            return None
        # Shared pages after `start` are written again, with the same bits.
        admission = Admission(sequence, prefixes, self._last_resumable(prefixes))
        if not all(cache.can_admit(admission) for cache in self.side_caches):
            return None
        for page in shared:
            self.pool.share(page)
        sequence.pages = shared + [self.pool.take() for _ in range(fresh)]
        sequence.scheduled = admission.start
        sequence.prefixes = prefixes
        for cache in self.side_caches:
            cache.admit(admission)
        if sequence.reused is None:
            sequence.reused = sequence.scheduled
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return sequence

    def _cached_pages(self, sequence: Sequence) -> tuple[list[int], list[int]]:
        pages, prefixes = [], [EMPTY_PREFIX]
        for number in range(sequence.first_wanted // PAGE):  # the cache holds no logits
            if (found := self.pool.find(sequence.content(prefixes[-1], number))) is None:
                break
            pages.append(found[0])
            prefixes.append(found[1])
        return pages, prefixes[1:]

    def _last_resumable(self, prefixes: list[int]) -> int:
        if not self.side_caches:
            return len(prefixes) * PAGE
        return max(set.intersection(*(cache.resumable(prefixes) for cache in self.side_caches)))

    def _add_chunk(self, batch: Batch, sequence: Sequence) -> None:
        """Adds nothing if the sequence is waiting for a crop to be encoded."""
        start = sequence.scheduled
        is_decoding = sequence.is_decoding
        budget = batch.budget
        first_logits = max(start, sequence.first_wanted)
        end = min(len(sequence.tokens), start + budget.allowance(is_decoding), first_logits + budget.logit_rows)
        for crop in sequence.crops_between(start, end):
            if not self._crops.provide(crop, sequence.request_id, batch.step, budget.allowance(is_decoding)):
                end = crop.positions.start
                break
        if end <= start:
            return
        tokens = sequence.tokens_between(start, end, self._table_row)
        pages = sequence.pages[: pages_for(end)]
        chunk = Chunk(sequence.request_id, start, tokens, pages, max(0, end - first_logits), is_decoding)
        sequence.scheduled = end
        batch.chunks[sequence] = chunk
        batch.step.chunks.append(chunk)
        budget.spend(len(tokens), chunk.logit_rows, is_decoding)
        self._publish(sequence)
        for cache in self.side_caches:
            cache.add_chunk(sequence, chunk)

    def _add_pending(self, batch: Batch, sequence: Sequence, token: int) -> None:
        start = sequence.scheduled
        chunk = Chunk(sequence.request_id, start, [token], sequence.pages, 1, True)
        sequence.scheduled = start + 1
        batch.chunks[sequence] = chunk
        batch.step.chunks.append(chunk)
        batch.budget.tokens -= 1
        batch.budget.logit_rows -= 1
        if start % PAGE == 0:
            self._publish(sequence)
        for cache in self.side_caches:
            cache.add_chunk(sequence, chunk)

    def _table_row(self, crop: Crop, row: int) -> int:
        return -1 - (self._crops.first_row(crop) + row)

    def _publish(self, sequence: Sequence) -> None:
        """A page with a pending token has no known content yet, so it is left for a later call."""
        prefixes = sequence.prefixes
        full_pages = min(sequence.scheduled, len(sequence.tokens)) // PAGE
        while self.share_prefixes and (number := len(prefixes)) < full_pages:
            content = sequence.content(prefixes[-1] if prefixes else EMPTY_PREFIX, number)
            prefixes.append(self.pool.publish(sequence.pages[number], content))

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        for cache in self.side_caches if sequence.pages else ():
            cache.release(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.prefixes = []
        sequence.draft_tokens = []
        sequence.scheduled = 0
