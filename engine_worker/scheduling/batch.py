"""A step as the scheduler and the engine know it: with its sequences, and what is left of its budget."""

from dataclasses import dataclass, field

from engine_worker.constants import MAX_STEP_SEQUENCES
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Chunk, Step

Row = tuple[int, Sequence, int]  # a row of a step's logits, its sequence, and its position there


@dataclass
class Budget:
    """What is left for the step being scheduled."""

    tokens: int
    logit_rows: int = MAX_STEP_SEQUENCES

    @property
    def is_spent(self) -> bool:
        return not (self.tokens and self.logit_rows)

    def spend(self, tokens: int, logit_rows: int) -> None:
        self.tokens -= tokens
        self.logit_rows -= logit_rows


@dataclass
class Batch:
    step: Step
    preempted: list[Sequence]
    budget: Budget
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)  # the step's chunks, by sequence

    @property
    def has_work(self) -> bool:
        return bool(self.chunks or self.step.encoder_work or self.step.adapter_load)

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
