from hypothesis import given, settings
from hypothesis import strategies as st

from engine_worker.constants import MAX_STEP_SEQUENCES, PAGE, PENDING_TOKEN
from engine_worker.scheduling.windows import most_pages
from tests.support.scheduling import CROP_ROWS, Simulation


def actions(prompt_pages):
    # Few different pages, so that prompts often share a prefix.
    prompts = st.builds(
        lambda pages, tail: [token for token in pages for _ in range(PAGE)] + tail,
        prompt_pages,
        st.lists(st.integers(0, 2), min_size=1, max_size=20),
    )
    images = st.lists(st.integers(0, 3), max_size=5)
    owners = st.fixed_dictionaries(
        {
            "tenant": st.sampled_from("ab"),
            "weight": st.sampled_from([1, 3]),
            "request": st.sampled_from([None, "batch"]),
            "priority": st.integers(0, 1),
            "is_flex": st.sampled_from([False, False, True]),
        }
    )
    action = st.one_of(
        st.tuples(st.just("add several"), prompts, st.integers(1, 60), st.integers(1, 5), owners),
        st.tuples(st.just("add"), prompts, st.integers(1, 60), st.booleans()),
        st.tuples(st.just("add"), prompts, st.integers(30, 60)),
        st.tuples(st.just("add"), prompts, st.integers(1, 30), st.booleans(), images),
        st.tuples(st.just("next turn"), st.integers(0, 100), st.integers(1, 30)),
        st.tuples(st.just("abort"), st.integers(0, 100)),
        st.tuples(st.just("step"), st.integers(1, 25)),
    )
    return st.lists(action, min_size=4, max_size=25)


def simulations(pages, step_tokens, **caches):
    return st.builds(
        Simulation,
        pages,
        st.integers(1, 6),
        step_tokens,
        st.sampled_from([True, True, False]),
        st.integers(1, 3),
        st.integers(1, 70),
        st.lists(st.sampled_from([True, True, True, False, None]), max_size=20),
        st.sampled_from([[False], [True], [True], [True, False], [True, True, False]]),
        st.lists(st.sampled_from([*[None] * 20, "stop", "fail", "spoil"]), max_size=60),
        turn=st.sampled_from([3, 1024]),
        attention_break_even=st.sampled_from([20, 4096]),
        **caches,
    )


def play(simulation, actions):
    for action, *arguments in actions:
        if action == "add":
            simulation.add(*arguments)
        elif action == "add several":
            prompt, new_tokens, count, owner = arguments
            for _ in range(count):
                simulation.add(prompt, new_tokens, **owner)
        elif action == "step":
            for _ in range(*arguments):
                simulation.step()
        elif action == "next turn":
            if earlier := [sequence for sequence in simulation.goals if not sequence.crops]:
                simulation.add([*earlier[arguments[0] % len(earlier)].tokens, 1], arguments[1])
        elif alive := simulation.unfinished():
            simulation.scheduler.finish(alive[arguments[0] % len(alive)])
    simulation.run_to_the_end()
    scheduler = simulation.scheduler
    assert not scheduler.running and not scheduler.waiting and not scheduler.schedule().has_work
    for pool in (scheduler.pool, *(cache.pool for cache in scheduler.side_caches)):
        assert sorted(pool.take() for _ in range(pool.size)) == list(range(pool.size))


@settings(max_examples=500)
@given(simulations(st.integers(1, 10), st.integers(1, 70)), actions(st.lists(st.integers(0, 1), max_size=4)))
def test_every_request_ends_correctly_and_no_page_leaks(simulation, actions):
    play(simulation, actions)


@settings(max_examples=250)
@given(
    simulations(st.integers(1, 24), st.integers(1, 70), states=st.integers(2, 12)),
    actions(st.lists(st.sampled_from([0, 0, 0, 1]), max_size=7)),
)
def test_every_chunk_finds_the_state_of_its_own_tokens_and_no_slot_leaks(simulation, actions):
    play(simulation, actions)


@settings(max_examples=100)
@given(
    simulations(
        st.integers(20, 70),
        st.integers(24, 48),
        window=st.sampled_from([1, 20, 40]),
        window_pages=st.integers(0, 12).map(lambda spare: most_pages(40, 48) + spare),
        states=st.sampled_from([0, 0, 6]),
    ),
    actions(st.builds(lambda shared, own: [0] * shared + [1] * own, st.integers(0, 12), st.integers(0, 10))),
)
def test_every_window_holds_its_own_keys_and_no_page_leaks(simulation, actions):
    play(simulation, actions)


def test_decoding_goes_on_while_a_long_prompt_is_prefilled():
    simulation = Simulation(pages=20, step_tokens=32)
    simulation.add([0] * 4, 4)
    simulation.add([1] * 70, 1)
    simulation.run_to_the_end()
    assert simulation.chunk_sizes() == [[4, 28], [1, 31], [1, 11], [1]]


def test_a_step_takes_little_prefill_while_anyone_decodes():
    simulation = Simulation(pages=20, step_tokens=64, beside_decoding=8)
    simulation.add([0] * 4, 3)
    simulation.add([1] * 150, 1)
    simulation.run_to_the_end()
    assert simulation.chunk_sizes() == [[4, 4], [1, 8], [1, 8], [64], [64], [2]]


def test_a_scored_prompt_is_computed_though_it_is_cached_in_steps_that_fit_the_logits():
    simulation = Simulation(pages=60, step_tokens=512)
    for is_scored in (False, True):
        simulation.add([0] * 300, 1, is_scored)
        simulation.run_to_the_end()
    assert simulation.chunk_sizes() == [[300], [MAX_STEP_SEQUENCES], [300 - MAX_STEP_SEQUENCES]]


def test_running_requests_share_pages_and_outlive_the_first():
    simulation = Simulation(pages=20)
    sequences = [simulation.add([0] * 2 * PAGE + [n], 2 + 3 * n) for n in range(3)]
    simulation.step()
    assert simulation.chunk_sizes() == [[33, 1, 1]]
    assert simulation.scheduler.pool.in_use == 2 + 3
    simulation.run_to_the_end()
    assert [len(sequence.tokens) for sequence in sequences] == [35, 38, 41]
    assert [sequence.reused for sequence in sequences] == [0, 32, 32]


def test_the_youngest_is_preempted():
    simulation = Simulation(pages=4)
    _, young = simulation.add([0] * 10, 40), simulation.add([1] * 10, 40)
    simulation.run_to_the_end()
    assert simulation.preempted() == [young]


def test_the_least_recently_used_prefix_is_evicted_first():
    simulation = Simulation(pages=3)
    for token in (0, 1, 0, 2, 0, 1):
        simulation.add([token] * (PAGE + 1), 1)
        simulation.run_to_the_end()
    assert simulation.chunk_sizes() == [[17], [17], [1], [17], [1], [17]]


def test_decoding_is_spread_over_the_stages():
    simulation = Simulation(pages=20, stages=2)
    for token in range(4):
        simulation.add([token], 3)
    simulation.run_to_the_end()
    assert simulation.chunk_sizes() == [[1] * 4, *[[1] * 2] * 4]


def test_accepted_draft_tokens_save_steps_and_their_pages_are_shared():
    simulation = Simulation(pages=20, draft_tokens=[True] * 7)
    first = simulation.add([0] * 4, 33)
    simulation.run_to_the_end()
    simulation.add(first.tokens, 1)
    simulation.run_to_the_end()
    assert simulation.chunk_sizes() == [[4], [8], [8], [8], [8], [37 - 2 * PAGE]]


def test_steps_that_run_ahead_are_the_same_steps_and_share_the_same_pages():
    plain, ahead = simulations = [Simulation(pages=20, runs_ahead=[runs_ahead]) for runs_ahead in (False, True)]
    for simulation in simulations:
        first, _ = simulation.add([0] * 4, 2 * PAGE - 3), simulation.add([1] * 70, 9)
        simulation.run_to_the_end()
        second = simulation.add(first.tokens, 1)
        simulation.run_to_the_end()
        assert second.reused == 2 * PAGE
    assert ahead.chunk_sizes() == plain.chunk_sizes()
    decodes = [chunk for batch in ahead.batches for chunk in batch.step.chunks if chunk.is_decode]
    assert decodes and all(chunk.tokens[0] >= PENDING_TOKEN for chunk in decodes)


def test_a_page_that_ends_with_a_failed_sample_is_not_shared():
    simulation = Simulation(pages=20, runs_ahead=[True], endings=["fail"])
    simulation.add([0] * (PAGE - 1), 5)
    simulation.step()
    later = simulation.add([0] * (PAGE + 1), 1)
    simulation.run_to_the_end()
    assert simulation.chunk_sizes() == [[PAGE - 1], [1], [PAGE + 1]] and later.reused == 0


def test_a_crop_is_encoded_in_small_parts_while_anyone_decodes():
    simulation = Simulation(pages=20, beside_decoding=8)
    simulation.add([0], 9)
    simulation.step()
    simulation.add([1, 1], 1, images=[7])
    simulation.run_to_the_end()
    parts = [(work.start, work.stop) for batch in simulation.batches if (work := batch.step.encoder_work)]
    assert parts == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert simulation.chunk_sizes()[1:5] == [[1, 1], [1], [1], [1, CROP_ROWS + 1]]


def test_a_repeated_crop_is_encoded_once_until_it_is_the_least_recently_used():
    simulation = Simulation(pages=20, share_prefixes=False)
    for images in ([1, 1], [2, 1], [3], [1, 2]):
        simulation.add([0, 0], 1, images=images)
        simulation.run_to_the_end()
    assert simulation.shards.encoded == [1, 2, 3, 2]


def test_prompts_share_pages_only_if_their_images_are_the_same():
    simulation = Simulation(pages=20)
    sequences = [simulation.add([0] * 20, 1, images=[digest]) for digest in (1, 2, 1)]
    simulation.run_to_the_end()
    assert [sequence.reused for sequence in sequences] == [0, 0, PAGE]


def test_text_passes_an_image_that_waits_for_the_encoder():
    simulation = Simulation(pages=20, step_tokens=8)
    first, second = (simulation.add([0, 0], 1, images=[digest]) for digest in (1, 2))
    text = simulation.add([1], 1)
    simulation.step()
    assert (first.finished, second.finished, text.finished) == (False, False, True)
