"""Adapters take slots, give them up and take turns, and every chunk finds its own."""

from hypothesis import given, settings
from hypothesis import strategies as st

from engine_worker.constants import NO_ADAPTER
from engine_worker.scheduling.adapter_slots import AdapterSlots
from tests.support.scheduling import Simulation

PROMPT = [0, 1] * 20


def loads(simulation):
    return [batch.step.adapter_load.digest for batch in simulation.batches if batch.step.adapter_load]


@settings(max_examples=60)
@given(
    requests=st.lists(st.tuples(st.sampled_from(["", *"abcd"]), st.integers(1, 40), st.integers(1, 20)), max_size=10),
    slots=st.integers(1, 3),
    turn=st.integers(1, 8),
    stages=st.integers(1, 3),
    pages=st.integers(4, 20),
    share_prefixes=st.booleans(),
    runs_ahead=st.booleans(),
)
def test_every_request_ends_and_reads_only_its_own_adapter(requests, slots, turn, runs_ahead, **options):
    simulation = Simulation(step_tokens=8, runs_ahead=[runs_ahead], adapters=AdapterSlots(slots, turn), **options)
    for adapter, length, new_tokens in requests:
        simulation.add(PROMPT[:length], new_tokens, adapter=adapter)
        simulation.step()
    simulation.run_to_the_end()
    held, written_by = {NO_ADAPTER: ""}, {}
    for batch in simulation.batches:
        if load := batch.step.adapter_load:
            assert 0 <= load.slot < slots
            held[load.slot] = load.digest
        for sequence, chunk in batch.chunks.items():
            assert held[chunk.adapter] == sequence.owner.adapter
            written_by |= dict.fromkeys(chunk.pages[chunk.start // 16 :], sequence.owner.adapter)
        for sequence, chunk in batch.chunks.items():
            assert {written_by[page] for page in chunk.pages} == {sequence.owner.adapter}


def test_the_adapter_that_has_been_unused_longest_is_evicted():
    simulation = Simulation(20, adapters=AdapterSlots(2))
    reused = [simulation.complete(PROMPT, 2, adapter=adapter).reused for adapter in "abacab"]
    assert loads(simulation) == [*"abcb"]
    assert reused == [0, 0, 32, 0, 32, 32]  # its pages outlast its slot


def test_a_busy_adapter_keeps_another_out_for_one_turn_only():
    simulation = Simulation(200, adapters=AdapterSlots(1, turn=10))
    for _ in range(20):
        simulation.add([0, 1], 200, adapter="busy")
    simulation.step()
    other = simulation.add([1], 2, adapter="other")
    assert 8 < simulation.steps_until(lambda: other.finished) < 16


def test_an_adapter_whose_request_has_left_is_not_loaded():
    simulation = Simulation(20, adapters=AdapterSlots(1))
    simulation.add(PROMPT, 5, adapter="a")
    simulation.scheduler.finish(simulation.add(PROMPT, 5, adapter="b"))
    simulation.run_to_the_end()
    assert loads(simulation) == ["a"]
