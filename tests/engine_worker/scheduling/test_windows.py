"""Which pages a sliding window keeps. test_scheduler.py has the properties."""

import pytest

from engine_worker.constants import PAGE
from engine_worker.scheduling.windows import most_pages
from tests.support.scheduling import Simulation

WINDOW = 40
LEAST = most_pages(WINDOW, 64)


def test_a_sequence_may_be_much_longer_than_the_pool():
    simulation = Simulation(pages=50, window=WINDOW, window_pages=LEAST)
    assert len(simulation.complete([0] * 600, 150).tokens) == 750 > 2 * LEAST * PAGE
    assert not any(batch.preempted for batch in simulation.batches)


@pytest.mark.parametrize("new_tokens", [25, 30, 45])  # its window leaves a key block as it ends
def test_the_next_turn_finds_the_last_window(new_tokens):
    simulation = Simulation(pages=50, window=WINDOW, window_pages=LEAST)
    first = simulation.complete([0] * 400, new_tokens)
    assert simulation.complete([*first.tokens, 1], 1).reused == (len(first.tokens) - 1) // PAGE * PAGE


def test_a_long_answer_does_not_evict_the_window_at_the_end_of_its_prompt():
    simulation = Simulation(pages=60, window=WINDOW, window_pages=LEAST + 8)
    simulation.complete([0] * 200, 560)
    assert simulation.complete([0] * 200 + [2] * 30, 1).reused == 192


def test_a_prefix_whose_window_is_gone_is_computed_again_and_then_kept():
    simulation = Simulation(pages=120, window=WINDOW, window_pages=LEAST + 8)
    sequences = [simulation.complete([0] * 320 + [1] * n + [2] * 400, 1) for n in range(3)]
    assert sequences[1].reused < 320 == sequences[2].reused


def test_the_youngest_is_preempted_when_window_pages_run_out():
    simulation = Simulation(pages=60, window=WINDOW, window_pages=LEAST)
    _, young = simulation.add([0] * 10, 200), simulation.add([1] * 10, 200)
    simulation.run_to_the_end()
    assert {sequence for batch in simulation.batches for sequence in batch.preempted} == {young}
