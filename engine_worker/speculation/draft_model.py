"""Proposes draft tokens with a small model, which runs unsharded on the leader.

Its KV cache uses the target's page numbers, so it needs no scheduler. It fills them only for sequences that draft.
"""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from engine_worker.config import EngineConfig
from engine_worker.constants import PAGE
from engine_worker.coord import ShardCoord
from engine_worker.errors import loading
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.sampling.sampler import Sample, SampleRequest
from engine_worker.scheduling.limits import Limits
from engine_worker.scheduling.sequence import Sequence, common_length
from engine_worker.scheduling.step import Chunk, Step, pages_for
from engine_worker.speculation.costs import StepCosts
from engine_worker.speculation.draft import Draft, DraftToken, Proposer
from engine_worker.speculation.draft_states import DraftStates
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.recorder import span

CATCH_UP_TOKENS = 128  # the most to prefill in one step, so that a long prompt causes no long pause
PAYBACK_STEPS = 64  # the cost of catching up is spread over this many steps
MAX_PROBABILITY = 0.999


@dataclass
class _Computed:
    """The part of a sequence that the draft model's cache holds."""

    prefixes: list[int]  # the sequence's own list, which a preemption replaces
    known: int  # tokens of the sequence
    drafted: list[int]  # and then these, which may turn out to be wrong


class DraftModelProposer(Proposer):
    def __init__(
        self, config: EngineConfig, target: ModelRunner, max_sequences: int, recorder: EventTraceRecorder | None
    ) -> None:
        self.runner = ModelRunner(config, ShardCoord(), target.device)
        self.runner.load()
        self._recorder = recorder
        self._target_vocab_size = target.checkpoint.model.vocab_size
        self._context = self.runner.checkpoint.model.max_position_embeddings
        self._computed: WeakKeyDictionary[Sequence, _Computed] = WeakKeyDictionary()
        self._page_prefixes: dict[int, int | None] = {}  # by page: the number of the prefix that ends with it
        self._states = DraftStates(max_sequences) if self.runner.model.cache_cost.state else None
        self.states = self._states.slots if self._states else 0

    def allocate_cache(self, limits: Limits) -> None:
        self._context = min(self._context, limits.max_single_sequence_length)
        # After a draft that was all accepted, a sequence has two tokens that this model has not seen.
        self.runner.allocate_cache(limits.pages, self._context, 2 * limits.max_num_sequence, states=self.states)
        with loading("inference"):
            self._costs = StepCosts.measure(self.runner.run, self._context, "draft model")

    def reset(self) -> None:
        self._page_prefixes.clear()

    def seconds(self, count: int) -> float:
        return self._costs.of_step(count)

    def extra_seconds(self, draft: Draft) -> float:
        """One step's share of the time to prefill the tokens that the draft model has not seen yet."""
        if not self._can_draft(draft):
            return math.inf
        behind = draft.end - self._cached_length(draft) - 1
        return behind * self._costs.of_another_row(CATCH_UP_TOKENS) / min(draft.tokens_left, PAYBACK_STEPS)

    def propose(self, drafts: list[Draft]) -> list[DraftToken | None]:
        chunks: list[Chunk] = []
        requests: dict[Draft, SampleRequest] = {}
        spare = CATCH_UP_TOKENS
        for draft in drafts:
            if self._can_draft(draft):
                chunks.append(chunk := self._next_chunk(draft, 1 + spare))
                spare -= len(chunk.tokens) - 1
                if chunk.logit_rows:
                    requests[draft] = self._sample_request(draft, len(requests))
        if not chunks:
            return [None] * len(drafts)
        with span(self._recorder, list({chunk.request_id: None for chunk in chunks}), "proposal decode"):
            samples = dict(zip(requests, self.runner.run(Step(chunks), list(requests.values())), strict=True))
        return [self._as_draft_token(samples.get(draft)) for draft in drafts]

    def _can_draft(self, draft: Draft) -> bool:
        return draft.end <= self._context and (self._states is None or self._states.claim(draft.sequence))

    def _cached_length(self, draft: Draft) -> int:
        """How many tokens of the sequence and its draft are cached. The last never counts: its logits are needed."""
        sequence = draft.sequence
        computed = self._computed.get(sequence)
        if computed is None or computed.prefixes is not sequence.prefixes:
            filled = [self._page_prefixes.get(page) for page in sequence.pages[: (draft.start - 1) // PAGE]]
            known = 0 if self._states else PAGE * common_length(filled, sequence.prefixes)
            computed = self._computed[sequence] = _Computed(sequence.prefixes, known, [])
        following = sequence.tokens[computed.known : computed.known + len(computed.drafted)] + draft.tokens
        length = min(computed.known + common_length(computed.drafted, following), draft.end - 1)
        if self._states:
            return max(kept for kept in (0, computed.known, computed.known + len(computed.drafted)) if kept <= length)
        return length

    def _next_chunk(self, draft: Draft, max_tokens: int) -> Chunk:
        sequence = draft.sequence
        start = self._cached_length(draft)
        end = min(draft.end, start + max_tokens)
        drafted = draft.tokens[: max(0, end - draft.start)]
        known = end - len(drafted)
        was_known = self._computed[sequence].known
        for number in range(was_known // PAGE, pages_for(end)):
            is_full = number < min(known // PAGE, len(sequence.prefixes))
            self._page_prefixes[sequence.pages[number]] = sequence.prefixes[number] if is_full else None
        self._computed[sequence] = _Computed(sequence.prefixes, known, drafted)
        tokens = sequence.tokens[start:known] + drafted[max(0, start - known) :]
        pages = sequence.pages[: pages_for(end)]
        states = self._states.access(sequence, was_known, start, known, end) if self._states else None
        return Chunk(sequence.request_id, start, tokens, pages, int(end == draft.end), True, states=states)

    def _sample_request(self, draft: Draft, row: int) -> SampleRequest:
        """Uses the target's random number, so that two similar distributions give the same token."""
        request = draft.sample_request(row, draft.end - 1)
        # Models of one family may pad their vocabularies differently, and the logits processor fits the target's.
        same_vocab = self.runner.checkpoint.model.vocab_size == self._target_vocab_size
        return replace(request, top_logprobs=0, process_logits=request.process_logits if same_vocab else None)

    def _as_draft_token(self, sample: Sample | None) -> DraftToken | None:
        if sample is None or sample.logprob is None or sample.token_id >= self._target_vocab_size:
            return None
        logprob = min(sample.logprob, math.log(MAX_PROBABILITY))
        return DraftToken(sample.token_id, logprob - math.log1p(-math.exp(logprob)))
