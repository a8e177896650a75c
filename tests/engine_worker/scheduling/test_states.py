"""Where snapshots are taken. test_scheduler.py has the properties."""

import pytest

from engine_worker.constants import PAGE
from tests.support.scheduling import Simulation

WAYS_TO_DECODE = [{}, {"runs_ahead": [True]}, {"draft_tokens": [True, True, False]}, {"draft_tokens": [True] * 15}]


@pytest.mark.parametrize("way", WAYS_TO_DECODE)
def test_the_next_turn_goes_on_from_the_last_page_edge_of_the_answer(way):
    simulation = Simulation(pages=20, states=20, **way)
    first = simulation.complete([0] * 30, 60)
    assert simulation.complete([*first.tokens, 1], 1).reused == 5 * PAGE


def test_the_next_turn_may_rewrite_the_answer_and_the_end_of_the_prompt():
    simulation = Simulation(pages=20, states=4)
    simulation.complete([0] * 62 + [1] * 4, 60)
    assert simulation.complete([0] * 62 + [2] * 30, 1).reused == 3 * PAGE


@pytest.mark.parametrize("stages", [1, 2])
def test_choices_wait_for_the_first_to_compute_their_prompt(stages):
    simulation = Simulation(pages=40, states=8, stages=stages, step_tokens=40)
    simulation.add([1], 20)
    choices = [simulation.add([0] * 110, 3) for _ in range(3)]
    simulation.run_to_the_end()
    assert [choice.reused for choice in choices] == [0, 96, 96]


def test_a_shared_system_prompt_gets_a_snapshot_once_two_prompts_have_parted_there():
    simulation = Simulation(pages=40, states=8)
    sequences = [simulation.complete([0] * 5 * PAGE + [1] * n + [2] * 40, 1) for n in range(4)]
    assert [sequence.reused for sequence in sequences] == [0, 0, 5 * PAGE, 5 * PAGE]


def test_a_long_sequence_holds_two_slots_and_leaves_two_snapshots():
    simulation = Simulation(pages=40, states=20)
    sequence = simulation.add([0] * 200, 200)
    for _ in range(100):
        simulation.step()
    assert simulation.states.pool.in_use == 2
    prefixes = sequence.prefixes
    simulation.run_to_the_end()
    assert simulation.states.resumable(prefixes) == {0, 192, 384}


def test_a_preempted_sequence_loses_less_than_a_page():
    simulation = Simulation(pages=9, states=8)
    simulation.add([0] * 10, 56), simulation.add([1] * 10, 80)
    simulation.run_to_the_end()
    assert any(batch.preempted for batch in simulation.batches)
    assert sum(map(sum, simulation.chunk_sizes())) < 65 + 89 + 2 * PAGE


def test_without_a_prefix_cache_a_sequence_has_one_slot():
    simulation = Simulation(pages=20, states=8, share_prefixes=False)
    simulation.complete([0] * 100, 40)
    assert {slot for batch in simulation.batches for _, slot in batch.step.chunks[0].states.saves} == {0}
