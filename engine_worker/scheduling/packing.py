"""Decides which inputs each step of a pooling model computes.

An input is computed whole in one step, and nothing of it is kept. So all that is shared is the order of inputs,
which `FairShares` chooses as it does for prompts.
"""

from engine_worker.config import EngineConfig
from engine_worker.constants import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, PAGE
from engine_worker.scheduling.batch import Batch, Budget
from engine_worker.scheduling.fairness import FairShares
from engine_worker.scheduling.limits import Limits
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Chunk, Step, pages_for


def packing_limits(config: EngineConfig, usual_length: int, positions: int, step_tokens: int) -> Limits:
    """`usual_length` is the longest input that the model's folder names. The config may ask for more."""
    if config.speculative_mode != "disable" or config.enable_lora:
        raise ValueError("speculative_mode and enable_lora are for a model that generates text")
    most = min(positions, MAX_STEP_TOKENS)
    longest = config.max_single_sequence_length or min(usual_length, most)
    if longest > most:
        raise ValueError(f"max_single_sequence_length is {longest}, but this model's inputs may have {most} tokens")
    sequences, step_tokens = config.max_num_sequence or MAX_STEP_SEQUENCES, config.prefill_chunk_size or step_tokens
    return Limits(sequences, scratch_tokens(step_tokens, longest, sequences), longest, step_tokens)


def scratch_tokens(step_tokens: int, longest: int, sequences: int) -> int:
    """Room for the keys of any step, in which each input begins a page."""
    return PAGE * (pages_for(max(step_tokens, longest)) + min(sequences, step_tokens))


class Packer:
    def __init__(self, max_sequences: int, step_tokens: int) -> None:
        self._max_sequences = max_sequences
        self._step_tokens = step_tokens
        self.running: list[Sequence] = []  # in the steps that are in flight
        self.waiting: set[Sequence] = set()
        self._shares = FairShares(self._max_sequences, pages=1)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        self._shares.add(sequence, unfilled=len(sequence.tokens))

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._shares.stop(sequence)
        self._shares.remove(sequence)

    def schedule(self) -> Batch:
        """Takes inputs until the next does not fit. The first may be longer than the budget."""
        batch = Batch(Step([]), [], Budget(self._step_tokens, self._max_sequences))
        self._shares.begin_step(anyone_waits=False)  # no one holds room
        pages = 0
        while batch.budget.logit_rows and (line := self._shares.next_in_line([], lambda each: True, is_scarce=False)):
            sequence = self._shares.first_to_prefill(line, [])
            length = len(sequence.tokens)
            cost = length * self._shares.cost_factor(sequence)
            if batch.chunks and cost > batch.budget.tokens:
                break
            self._shares.charge(sequence, length, [])
            self._shares.start(sequence)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            own = list(range(pages, pages := pages + pages_for(length)))
            batch.chunks[sequence] = chunk = Chunk(sequence.request_id, 0, sequence.tokens, own, 1, is_decode=False)
            batch.step.chunks.append(chunk)
            batch.budget.spend(cost, 1)
        return batch
