"""Adds draft tokens to a step, for as long as their expected gain outweighs their cost.

A draft token only ever saves a step: each token is still sampled from the target's logits, as in plain decoding.
So nothing here can change an answer, and decisions may depend on measured times.
"""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from engine_worker.config import MAX_DRAFT_LENGTH
from engine_worker.sampling.state import SamplingState
from engine_worker.scheduling.batch import Batch
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.speculation.costs import StepCosts
from engine_worker.speculation.draft import Acceptance, Draft, Proposer

MARGIN = 1.1  # a draft token must beat the step's tokens a second by this factor, to cover unmeasured costs
MIN_CHANCE = 0.1


@dataclass
class _StepEstimate:
    """A step's expected tokens and duration. Prefill rows count as tokens, since draft tokens delay them too."""

    costs: StepCosts
    rows: int
    tokens: float
    seconds: float

    def is_worth(self, tokens: float, rows: int, seconds: float = 0) -> bool:
        seconds += self.costs.of_step(self.rows + rows) - self.costs.of_step(self.rows)
        return tokens >= MIN_CHANCE * rows and tokens * self.seconds >= MARGIN * seconds * self.tokens

    def add_row(self, chance: float) -> None:
        self.seconds += self.costs.of_another_row(self.rows)
        self.rows = self.rows + 1
        self.tokens = self.tokens + chance


class Speculator:
    def __init__(self, proposer: Proposer, costs: StepCosts, fixed_length: int) -> None:
        """A `fixed_length` of 0 adapts the draft length to acceptance and load."""
        self._proposer = proposer
        self._costs = costs
        self._fixed_length = fixed_length
        self._acceptances: WeakKeyDictionary[Sequence, Acceptance] = WeakKeyDictionary()

    def may_draft(self, rows: int) -> bool:
        """Whether a step of this many rows would gain from a draft token that is sure to be accepted."""
        return rows > 0 and (self._fixed_length > 0 or self._estimate(rows).is_worth(1, 1))

    def extend(self, batch: Batch, scheduler: Scheduler, sampling: Callable[[str], SamplingState]) -> list[Draft]:
        """Adds draft tokens to the batch's decode chunks. Returns the drafts that got a proposal."""
        if not self.may_draft(rows := sum(len(chunk.tokens) for chunk in batch.step.chunks)):
            return []
        estimate = self._estimate(rows)
        drafts = growing = [
            Draft(sampling(chunk.request_id), sequence, self._acceptances.setdefault(sequence, Acceptance()), chunk.end)
            for sequence, chunk in batch.chunks.items()
            if chunk.is_decode
        ]
        for _ in range(self._fixed_length or MAX_DRAFT_LENGTH):
            # Drafting a request's last token would save nothing: it is sampled from the row before it.
            growing = [draft for draft in growing if draft.tokens_left > 1 and not draft.acceptance.is_disabled]
            if not (growing := self._worth_extending(growing, estimate)):
                break
            growing = self._grow(growing, estimate, batch, scheduler)
        for draft in drafts:
            if not draft.proposals:
                draft.acceptance.recover()
        return [draft for draft in drafts if draft.proposals]

    def reset(self) -> None:
        self._proposer.reset()

    def _estimate(self, rows: int) -> _StepEstimate:
        return _StepEstimate(self._costs, rows, rows, self._costs.of_step(rows))

    def _worth_extending(self, drafts: list[Draft], estimate: _StepEstimate) -> list[Draft]:
        """The drafts for which another token is worth the proposer's time. That time is added to the estimate."""
        if self._fixed_length or not self._proposer.seconds(1):
            return drafts
        chances = {draft: draft.chance * draft.acceptance.rate for draft in drafts}
        extras = {draft: self._proposer.extra_seconds(draft) for draft in drafts}
        chosen = [draft for draft in drafts if estimate.is_worth(chances[draft], 1, extras[draft])]
        if not chosen:
            return []
        seconds = self._proposer.seconds(len(chosen)) + sum(extras[draft] for draft in chosen)
        if not estimate.is_worth(sum(chances[draft] for draft in chosen), len(chosen), seconds):
            return []
        estimate.seconds += seconds
        return chosen

    def _grow(self, drafts: list[Draft], estimate: _StepEstimate, batch: Batch, scheduler: Scheduler) -> list[Draft]:
        """Proposes one more token for each draft. Returns the drafts whose token was added to the batch."""
        grown = []
        for draft, proposal in zip(drafts, self._proposer.propose(drafts), strict=True):
            if proposal is None or not draft.allows(proposal.token):
                continue
            draft.proposals.append(proposal)
            chance = draft.chance * draft.acceptance.chance(proposal)
            is_wanted = self._fixed_length or estimate.is_worth(chance, 1)
            if is_wanted and scheduler.add_draft_token(batch, draft.sequence, proposal.token):
                draft.extend(proposal)
                estimate.add_row(chance)
                grown.append(draft)
        return grown
