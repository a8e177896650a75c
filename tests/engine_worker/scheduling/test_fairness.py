"""Who gets the slots, the pages and the step's tokens. Waits are counted in steps."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_worker.constants import PAGE
from engine_worker.scheduling.fairness import MOST_PASSED, PLAIN_STEPS
from tests.support.scheduling import Simulation


def produced(sequence):
    return len(sequence.tokens) - sequence.prompt_length


def wait_for(simulation, prompt=(1, 1), **owner):
    """The steps to a new request's first token."""
    sequence = simulation.add([*prompt], 1, **owner)
    return simulation.steps_until(lambda: sequence.finished)


def add_batch(simulation, choices, new_tokens=200, request="batch", **owner):
    return [simulation.add([0], new_tokens, request=request, **owner) for _ in range(choices)]


def run(simulation, steps):
    for _ in range(steps):
        simulation.step()


@pytest.mark.parametrize("limits", [{"pages": 200, "max_sequences": 4}, {"pages": 8}, {"pages": 200, "step_tokens": 4}])
def test_a_batch_that_has_every_slot_page_or_token_gives_way_at_once(limits):
    simulation = Simulation(**limits)
    add_batch(simulation, 12, 100)
    run(simulation, 20)
    assert max(wait_for(simulation) for _ in range(10)) <= 2
    simulation.run_to_the_end()


def test_two_batches_come_to_equal_shares_and_then_preempt_no_more():
    simulation = Simulation(pages=200)
    add_batch(simulation, 20, request="first")
    run(simulation, 5)
    add_batch(simulation, 20, request="second")
    run(simulation, 150)
    assert Counter(each.owner.request for each in simulation.scheduler.running) == {"first": 4, "second": 4}
    assert len(simulation.preempted()) == 4


def test_a_queue_of_single_requests_goes_in_order_without_preemption():
    simulation = Simulation(pages=200, max_sequences=2)
    sequences = [simulation.add([0] * 5, 10) for _ in range(9)]
    simulation.run_to_the_end()
    assert list(dict.fromkeys(each for batch in simulation.batches for each in batch.chunks)) == sequences
    assert not simulation.preempted()


@settings(max_examples=12)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3, 7]))
def test_busy_tenants_get_tokens_by_their_weights(prompt_length, new_tokens, weight):
    simulation = Simulation(pages=200, share_prefixes=False, step_tokens=32)
    for _ in range(400):
        unfinished = Counter(each.owner.tenant for each in simulation.unfinished())
        for tenant, own_weight in (("light", 1), ("heavy", weight)):
            for _ in range(16 - unfinished[tenant]):
                simulation.add([0] * prompt_length, new_tokens, tenant=tenant, weight=own_weight)
        simulation.step()
    tokens = Counter()
    for batch in simulation.batches:
        tokens.update(each.owner.tenant for each, chunk in batch.chunks.items() for _ in chunk.tokens)
    assert tokens["heavy"] / tokens["light"] == pytest.approx(weight, rel=0.1)


def test_a_tenant_alone_has_everything_and_gives_back_only_the_others_share():
    simulation = Simulation(pages=200)
    for _ in range(10):
        simulation.add([0], 100, tenant="first")
    run(simulation, 2)
    assert len(simulation.scheduler.running) == 8
    for _ in range(10):
        simulation.add([1], 100, tenant="second", weight=3)
    run(simulation, 20)
    assert Counter(each.owner.tenant for each in simulation.scheduler.running) == {"first": 2, "second": 6}


@pytest.mark.parametrize("tenant", ["", "other"])
def test_short_prompts_pass_long_ones_which_then_take_short_steps(tenant):
    simulation = Simulation(pages=400, beside_decoding=8)
    for token in range(3):
        simulation.add([token] * 1000, 1)
    run(simulation, 2)
    assert [wait_for(simulation, tenant=tenant) for _ in range(5)] == [1] * 5
    run(simulation, 3)
    assert [sum(sizes) for sizes in simulation.chunk_sizes()] == [64, 64, *[8] * 8]


@pytest.mark.parametrize("tenant", ["streaming", "large", "third"])
def test_chats_pass_a_prompt_that_waits_for_pages_and_do_not_starve_it(tenant):
    simulation = Simulation(pages=40, share_prefixes=False)
    stream = simulation.add([0] * 100, 60, tenant="streaming")
    run(simulation, 3)
    large = simulation.add([1] * 600, 1, tenant="large")
    run(simulation, 3)
    assert max(wait_for(simulation, tenant=tenant) for _ in range(5)) == 1 and not large.pages

    def flood():
        if len(simulation.unfinished()) < 6:
            simulation.add([2] * 40, 10, tenant=tenant)
        return large.finished

    simulation.steps_until(lambda: flood() or stream.finished)
    assert simulation.steps_until(flood) <= 40 * (MOST_PASSED if tenant == "large" else 1)


def test_long_prompts_with_priority_have_most_steps_but_not_all():
    simulation = Simulation(pages=400)
    long = [simulation.add([token] * 1000, 1, priority=-1) for token in range(3)]
    assert [wait_for(simulation) for _ in range(3)] == [PLAIN_STEPS] * 3
    assert not any(each.finished for each in long)


def test_a_cached_conversation_counts_as_a_short_prompt():
    simulation = Simulation(pages=400)
    first_turn = simulation.complete([0] * 900, 1)
    simulation.add([1] * 500, 1)
    simulation.step()
    assert wait_for(simulation, [*first_turn.tokens, 1]) == 1


@pytest.mark.parametrize("priority", [0, -1])
def test_a_flood_of_short_prompts_does_not_starve_a_long_one(priority):
    simulation = Simulation(pages=400, step_tokens=16, share_prefixes=False)
    long = simulation.add([0] * 200, 1)

    def flood():
        while len(simulation.unfinished()) < 4:
            simulation.add([1] * 16, 1, priority=priority)
        return long.finished

    assert simulation.steps_until(flood) <= 13 * (MOST_PASSED + 1 if priority else 5)


def test_late_chunks_of_a_long_prompt_are_smaller_since_attention_costs_more():
    simulation = Simulation(pages=40, attention_break_even=128)
    simulation.complete([0] * 400, 1)
    assert [size for (size,) in simulation.chunk_sizes()] == [64, 64, 32, 32, 32, 32, *[22] * 6, 12]


def test_beside_another_request_a_batchs_choices_take_turns():
    simulation = Simulation(pages=200, max_sequences=16, beside_decoding=3)
    choices = add_batch(simulation, 12)
    run(simulation, 2)
    assert simulation.chunk_sizes()[-1] == [1] * 12
    other = simulation.add([1], 100)
    run(simulation, 30)
    assert simulation.chunk_sizes()[-1] == [1] * 5 and produced(other) == 30
    assert {produced(each) for each in choices} == {12}


def test_choices_with_slow_grammars_take_fewer_turns():
    simulation = Simulation(pages=200, max_sequences=16)
    simulation.add([1], 100)
    for choice in add_batch(simulation, 12):
        choice.grammar_us = 15_000
    run(simulation, 3)
    assert simulation.chunk_sizes()[-1] == [1] * 4


def test_priority_orders_the_queue_and_chooses_who_is_preempted():
    simulation = Simulation(pages=200, max_sequences=1)
    for priority in (5, -2, 0, 9, -7):
        simulation.add([0], 2, priority=priority)
    simulation.run_to_the_end()
    assert [each.owner.priority for batch in simulation.batches[::2] for each in batch.chunks] == [-7, -2, 0, 5, 9]
    simulation = Simulation(pages=4)
    old, _ = simulation.add([0] * 10, 40, priority=1), simulation.add([1] * 10, 40)
    simulation.run_to_the_end()
    assert simulation.preempted() == [old]


def test_priority_gives_a_batch_no_more_room_and_a_tenant_nothing_over_another():
    simulation = Simulation(pages=200, max_sequences=4)
    add_batch(simulation, 12, priority=-100)
    run(simulation, 2)
    assert wait_for(simulation, priority=100) == 1
    for _ in range(12):
        simulation.add([0] * 100, 100, priority=-100)
    assert wait_for(simulation, tenant="other", priority=100) <= 2


def test_flex_work_has_only_what_is_left():
    simulation = Simulation(pages=200, max_sequences=4)
    flex = [simulation.add([0], 30, is_flex=True) for _ in range(4)]
    simulation.step()
    others = [simulation.add([1], 20) for _ in range(6)]
    simulation.steps_until(lambda: all(map(produced, others)))
    assert len(simulation.preempted()) == 4 and max(map(produced, flex)) <= 4
    simulation.run_to_the_end()


def test_endless_requests_take_turns_at_too_few_slots():
    simulation = Simulation(pages=400, max_sequences=2, turn=20)
    endless = [simulation.add([token], 2000) for token in range(3)]
    run(simulation, 300)
    assert min(map(produced, endless)) > 150 and len(simulation.preempted()) <= 300 / 20 * 2
    assert wait_for(simulation) <= 2 * 30


@pytest.mark.parametrize("states", [0, 8])
def test_only_one_tenant_and_salt_share_a_prefix(states):
    simulation = Simulation(pages=40, states=states)
    owners = [{}, {"tenant": "a"}, {"cache_salt": "a"}, {"tenant": "a", "cache_salt": "b"}]
    for reused in (0, 2 * PAGE):
        assert [simulation.complete([0] * 45, 1, **owner).reused for owner in owners] == [reused] * 4
