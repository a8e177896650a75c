"""Lays a step out as the integer arrays that kernels read."""

from dataclasses import dataclass

from engine_worker.scheduling.step import PAGE, Step


@dataclass
class StepInputs:
    tokens: list[int]  # one for each row
    # A run is the rows of one sequence that fall in one page:
    # (first row, row count, position of the first row, where the sequence's pages begin in the page table)
    runs: list[tuple[int, int, int, int]]
    page_table: list[int]
    picks: list[int]  # the rows that need logits


def lay_out(step: Step) -> StepInputs:
    inputs = StepInputs([], [], [], [])
    for chunk in step.chunks:
        position, end = chunk.start, chunk.end
        while position < end:
            rows = min(PAGE - position % PAGE, end - position)
            inputs.runs.append((len(inputs.tokens) + position - chunk.start, rows, position, len(inputs.page_table)))
            position += rows
        inputs.tokens += chunk.tokens
        inputs.page_table += chunk.pages
        if chunk.wants_logits:
            inputs.picks.append(len(inputs.tokens) - 1)
    return inputs
