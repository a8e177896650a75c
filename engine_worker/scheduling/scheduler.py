"""Decides which tokens each step computes.

There are no prefill and decode phases. A sequence has known tokens, of which some are already scheduled, and a step
spends its budget on the rest, in the order that `FairShares` chooses. Shards run steps in order, and within a step they
write every key before they read any, so a page can be shared or reused as soon as its step is scheduled.

A step may be scheduled while the one before is being sampled. A token that the host has not seen yet is then pending:
its chunk says which sample it is, and the device puts it in place. `Sequence.tokens` holds only known tokens.
"""

from collections import abc
from dataclasses import dataclass

from engine_worker.constants import MAX_STEP_SEQUENCES, PAGE, PENDING_TOKEN
from engine_worker.scheduling.adapter_slots import AdapterSlots
from engine_worker.scheduling.batch import Batch, Budget, Row
from engine_worker.scheduling.encoder_cache import NO_ENCODER, Crop, EncoderCache, EncoderShape
from engine_worker.scheduling.fairness import TURN, FairShares
from engine_worker.scheduling.pages import PagePool
from engine_worker.scheduling.sequence import Sequence, common_length
from engine_worker.scheduling.side_cache import Admission, SideCache
from engine_worker.scheduling.step import Chunk, Step, pages_for

MOST_ATTENTION_COST = 4  # however long the context, a chunk keeps a quarter of its tokens, or it would be inefficient
GRAMMAR_US = 30_000  # that a step may spend on the grammars of choices that take turns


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
    attention_break_even: int = 4096  # the context at which a token's attention costs as much as its matmuls
    turn: int = TURN
    adapters: AdapterSlots | None = None

    def __post_init__(self) -> None:
        self.pool = PagePool(self.pages)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: set[Sequence] = set()
        self._crops = EncoderCache(self.encoder)
        # More than can decode at once would leave a newcomer no token of any step.
        self._slots = min(self.max_sequences, min(self.step_tokens, MAX_STEP_SEQUENCES) * self.stages)
        self._shares = FairShares(self._slots, self.pages, self.turn)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        if self.adapters:
            self.adapters.add(sequence)
        self._shares.add(sequence, unfilled=len(sequence.tokens) - self._admission(sequence)[1].start)

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._keep_accepted_drafts(sequence)
        if sequence.pages:
            self._release(sequence)
        self.waiting.remove(sequence)
        self._shares.remove(sequence)
        if self.adapters:
            self.adapters.remove(sequence)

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
        preempted: list[Sequence] = []
        load = None
        if self.adapters:
            load = self.adapters.next_load(self.running, lambda each: self._preempt(each, preempted))
        self._allocate_or_preempt(pending, preempted)
        for cache in self.side_caches:
            self._reserve_or_preempt(cache, pending, preempted)
        self._shares.begin_step(bool(self.waiting))
        batch = Batch(Step([], adapter_load=load), preempted, Budget(self.step_tokens))
        is_full = bool(self.waiting) and not self._make_room(preempted)
        decoding = [sequence for sequence in self.running if sequence in pending or sequence.is_decoding]
        ready = [sequence for sequence in decoding if sequence in pending or sequence.scheduled < len(sequence.tokens)]
        # Spread over as many steps as there are stages, the decoding sequences keep every stage busy.
        most = -(-len(decoding) // self.stages)
        for sequence in self._shares.decoders(ready, self.prefill_beside_decoding, self._row_cost)[:most]:
            if sequence in pending:
                self._add_pending(batch, sequence, pending[sequence])
                batch.step.pending_tokens = len(sampling)
            else:
                self._add_chunk(batch, sequence, 1)
        if self.waiting or len(decoding) < len(self.running):
            self._add_prefill(batch, len(decoding), is_full)
        return batch

    def add_draft_token(self, batch: Batch, sequence: Sequence, token: int) -> bool:
        """Adds to a decode chunk of the batch just scheduled, unless the budget is spent or pages are scarce."""
        chunk = batch.chunks[sequence]
        if batch.budget.is_spent:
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
        batch.budget.spend(1, 1)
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

    def _allocate_or_preempt(self, pending: dict[Sequence, int], preempted: list[Sequence]) -> None:
        """Gives each running sequence pages for all its tokens, preempting some if needed."""
        for sequence in [
            each for each in self.running if len(each.pages) * PAGE < len(each.tokens) + (each in pending)
        ]:
            # A running sequence has pages, unless this loop has preempted it.
            while 0 < len(sequence.pages) * PAGE < len(sequence.tokens) + (sequence in pending):
                if self.pool.available > 0:
                    sequence.pages = [*sequence.pages, self.pool.take()]
                else:
                    self._preempt(self._shares.victim(), preempted)

    def _reserve_or_preempt(self, cache: SideCache, pending: dict[Sequence, int], preempted: list[Sequence]) -> None:
        cache.begin_step()
        for sequence in list(self.running):
            while sequence.pages and not cache.reserve(sequence, len(sequence.tokens) + (sequence in pending)):
                self._preempt(self._shares.victim(), preempted)

    def _preempt(self, sequence: Sequence, preempted: list[Sequence]) -> None:
        self._release(sequence)
        preempted.append(sequence)

    def _make_room(self, preempted: list[Sequence]) -> bool:
        """Admits those for whom others must give way. Returns whether the neediest could be admitted as things are.

        This comes before any chunk, since two chunks of a step must not write one page.
        """
        has_room = True
        for sequence in self._shares.next_in_line(self._prefilling(), self._may_start, is_scarce=True):
            has_displaced = False
            while not (fits := self._fits(sequence)) and (victim := self._shares.displaced_by(sequence)):
                self._preempt(victim, preempted)
                has_displaced = True
            if fits and has_displaced:
                self._admit(sequence)  # at once, or the loser could take the room back
            has_room = has_room and fits and not has_displaced
        return has_room

    def _add_prefill(self, batch: Batch, decoding: int, is_scarce: bool) -> None:
        def may_start(sequence: Sequence) -> bool:
            return (longest is None or len(sequence.tokens) <= longest) and self._may_start(sequence)

        prefilling = self._prefilling()
        longest: int | None = None  # of those that may be admitted, once the neediest has not fitted
        # Decodes wait for the whole step, so limit its prefill to a small amount, or to twice the decode rows.
        short = max(self.prefill_beside_decoding, 2 * min(decoding, len(batch.chunks)))
        unserved, spent = list(prefilling), 0
        while not batch.budget.is_spent and spent < (short if decoding else self.step_tokens):
            line = []
            if longest != 0 and self.waiting and (free := self._slots - len(self.running)):
                is_scarce = is_scarce or free == 1
                line = self._shares.next_in_line(prefilling, may_start, is_scarce)[: 1 if is_scarce else None]
            if not (unserved or line):
                return
            sequence = self._shares.first_to_prefill([*unserved, *line], prefilling)
            if sequence.pages:
                unserved.remove(sequence)
            elif self._fits(sequence):
                self._admit(sequence)
                prefilling.append(sequence)
            else:
                if is_scarce:
                    longest = self._shares.longest_to_pass(sequence)
                is_scarce = True
                continue
            cost, limit = self._prefill_terms(sequence, short, bool(decoding), bool(batch.chunks))
            if tokens := self._add_chunk(batch, sequence, -(-(limit - spent) // cost)):
                self._shares.charge(sequence, tokens, prefilling)
            spent += tokens * cost
            if spent >= limit:
                return
            if sequence.scheduled == len(sequence.tokens):
                prefilling.remove(sequence)

    def _prefill_terms(self, sequence: Sequence, short: int, anyone_decodes: bool, is_beside: bool) -> tuple[int, int]:
        """What each of its tokens costs, and what the step's prefill may cost. No one is to wait for a long step."""
        factor = self._shares.cost_factor(sequence)
        is_long = len(sequence.tokens) - (sequence.reused or 0) > self.step_tokens
        has_company = factor > 1 or (is_long and (is_beside or self._shares.has_company(sequence)))
        cost = factor * (self._token_cost(sequence) if is_long else 1)
        return cost, short if anyone_decodes or has_company else self.step_tokens

    def _token_cost(self, sequence: Sequence) -> int:
        return min(1 + sequence.scheduled // self.attention_break_even, MOST_ATTENTION_COST)

    def _row_cost(self, sequence: Sequence) -> int:
        return self._token_cost(sequence) + self.prefill_beside_decoding * sequence.grammar_us // GRAMMAR_US

    def _prefilling(self) -> list[Sequence]:
        return [each for each in self.running if each.scheduled < len(each.tokens) and not each.is_decoding]

    def _may_start(self, sequence: Sequence) -> bool:
        # The encoder takes one crop at a time, and the next sequence may be able to share this one's pages.
        if sequence.crops and any(other.has_crops_ahead for other in self.running):
            return False
        if self.adapters and not self.adapters.admits(sequence):
            return False
        if not self.side_caches:
            return True
        _, admission = self._admission(sequence)
        return not any(cache.is_worth_waiting(admission) for cache in self.side_caches)

    def _fits(self, sequence: Sequence) -> bool:
        if len(self.running) >= self._slots:
            return False
        shared, admission = self._admission(sequence)
        needed = pages_for(len(sequence.tokens)) - sum(map(self.pool.is_in_use, shared))
        # Without a spare page for each running sequence, the newcomer would be preempted almost at once.
        has_pages = needed + len(self.running) <= self.pool.available
        return has_pages and all(cache.can_admit(admission) for cache in self.side_caches)

    def _admit(self, sequence: Sequence) -> None:
        shared, admission = self._admission(sequence)
        for page in shared:
            self.pool.share(page)
        sequence.pages = shared + [self.pool.take() for _ in range(pages_for(len(sequence.tokens)) - len(shared))]
        sequence.scheduled = admission.start
        sequence.prefixes = admission.prefixes
        if self.adapters:
            self.adapters.admit(sequence)
        for cache in self.side_caches:
            cache.admit(admission)
        if sequence.reused is None:
            sequence.reused = sequence.scheduled
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._shares.start(sequence)

    def _admission(self, sequence: Sequence) -> tuple[list[int], Admission]:
        """The cached pages that it would share. Those after the admission's start are written again, the same."""
        pages: list[int] = []
        prefixes: list[int] = []
        for _ in range(sequence.first_wanted // PAGE):  # the cache holds no logits
            if (found := self.pool.find(sequence.content(prefixes))) is None:
                break
            pages.append(found[0])
            prefixes.append(found[1])
        return pages, Admission(sequence, prefixes, self._last_resumable(prefixes))

    def _last_resumable(self, prefixes: list[int]) -> int:
        if not self.side_caches:
            return len(prefixes) * PAGE
        return max(set.intersection(*(cache.resumable(prefixes) for cache in self.side_caches)))

    def _add_chunk(self, batch: Batch, sequence: Sequence, most: int) -> int:
        """Returns how many tokens it has added, which is none if the sequence is waiting for a crop to be encoded."""
        start = sequence.scheduled
        is_decoding = sequence.is_decoding
        budget = batch.budget
        if (allowance := min(most, budget.tokens)) <= 0:
            return 0
        first_logits = max(start, sequence.first_wanted)
        end = min(len(sequence.tokens), start + allowance, first_logits + budget.logit_rows)
        for crop in sequence.crops_between(start, end):
            if not self._crops.provide(crop, sequence.request_id, batch.step, allowance):
                end = crop.positions.start
                break
        if end <= start:
            return 0
        tokens = sequence.tokens_between(start, end, self._table_row)
        pages = sequence.pages[: pages_for(end)]
        chunk = Chunk(sequence.request_id, start, tokens, pages, max(0, end - first_logits), is_decoding)
        chunk.adapter = sequence.adapter
        sequence.scheduled = end
        batch.chunks[sequence] = chunk
        batch.step.chunks.append(chunk)
        budget.spend(len(tokens), chunk.logit_rows)
        self._publish(sequence)
        for cache in self.side_caches:
            cache.add_chunk(sequence, chunk)
        return len(tokens)

    def _add_pending(self, batch: Batch, sequence: Sequence, token: int) -> None:
        start = sequence.scheduled
        chunk = Chunk(sequence.request_id, start, [token], sequence.pages, 1, True, adapter=sequence.adapter)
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
            prefixes.append(self.pool.publish(sequence.pages[number], sequence.content(prefixes)))

    def _release(self, sequence: Sequence) -> None:
        """Moves a running sequence to those that wait."""
        self.running.remove(sequence)
        self.waiting.add(sequence)
        self._shares.stop(sequence)
        self._publish(sequence)
        for cache in self.side_caches:
            cache.release(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.prefixes = []
        sequence.draft_tokens = []
        sequence.scheduled = 0
