from collections import deque
from itertools import cycle

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from engine_worker.constants import MAX_STEP_SEQUENCES, PAGE, PENDING_TOKEN
from engine_worker.scheduling.encoder_cache import Crop, EncoderShape
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence

CROP_ROWS, CROP_PARTS, PLACEHOLDER = 5, 4, 2


def next_token(context):
    """Depends on every token, so one wrong page changes the answer."""
    return hash(tuple(context)) % 3


def as_read(sequence):
    """Its tokens, as the model should see them."""
    rows = {at: (crop.digest, row) for crop in sequence.crops for row, at in enumerate(crop.positions)}
    return [rows.get(position, token) for position, token in enumerate(sequence.tokens)]


class FakeShards:
    """Keeps, in each slot of the cache, the whole context that its key was computed from."""

    def __init__(self):
        self.slots, self.table, self.encoding, self.encoded = {}, {}, None, []
        self.samples = []  # of the last sampling, which is all that a device keeps

    def encode(self, work, digest):
        assert work.start == 0 or self.encoding == (digest, work.slot, work.start)
        self.encoding, self.table[work.slot] = (digest, work.slot, work.stop), None
        if work.stop == CROP_PARTS:
            self.table[work.slot] = digest
            self.encoded.append(digest)

    def place_tokens(self, step):
        """Returns the step as the first stage reads it. A failed sample becomes token 0."""

        def placed(token):
            return (
                max(0, self.samples[: step.pending_tokens][token - PENDING_TOKEN]) if token >= PENDING_TOKEN else token
            )

        return replace(step, chunks=[replace(chunk, tokens=[*map(placed, chunk.tokens)]) for chunk in step.chunks])

    def embed(self, token):
        return token if token >= 0 else (self.table[(-1 - token) // CROP_ROWS], (-1 - token) % CROP_ROWS)

    def run(self, step):
        def slot(chunk, position):
            return chunk.pages[position // PAGE], position % PAGE

        for chunk in step.chunks:
            context = self.slots[slot(chunk, chunk.start - 1)] if chunk.start else ()
            for position, token in enumerate(chunk.tokens, chunk.start):
                context = self.slots[slot(chunk, position)] = (*context, self.embed(token))
        sampled = []
        for chunk in step.chunks:
            context = self.slots[slot(chunk, chunk.end - 1)]
            assert all(self.slots[slot(chunk, position)] == context[: position + 1] for position in range(chunk.end))
            sampled += [next_token(context[: end + 1]) for end in range(chunk.end - chunk.logit_rows, chunk.end)]
        assert len(sampled) <= MAX_STEP_SEQUENCES
        return sampled


class Simulation:
    def __init__(
        self,
        pages,
        max_sequences=8,
        step_tokens=64,
        share_prefixes=True,
        stages=1,
        beside_decoding=64,
        draft_tokens=(),
        runs_ahead=(False,),
        endings=(),
    ):
        """`draft_tokens` cycles through whether the next draft token is right or wrong, or None to end a draft.

        `runs_ahead` cycles through whether a step is scheduled before the last one's tokens are known, and `endings`
        through what a sample does to its sequence: "stop", "fail" or nothing.
        """
        encoder = EncoderShape(slots=2, parts=CROP_PARTS, tokens=32)
        self.scheduler = Scheduler(pages, max_sequences, step_tokens, beside_decoding, share_prefixes, stages, encoder)
        self.max_sequences, self.step_tokens, self.stages = max_sequences, step_tokens, stages
        self.shards, self.in_flight, self.goals, self.batches = FakeShards(), deque(), {}, []
        self.draft_tokens, self.digests = cycle([*draft_tokens, None]), {}
        self.runs_ahead, self.endings = cycle(runs_ahead), cycle([*endings, None])

    def add(self, prompt, new_tokens, is_scored=False, images=()):
        """`images` are digests, whose crops follow the prompt's first token."""
        context, name = self.scheduler.pool.size * PAGE, str(len(self.goals))
        prompt = [*prompt[:1], *[PLACEHOLDER] * CROP_ROWS * len(images), *prompt[1:]][: context - 1]
        crops = [Crop(digest, range(1 + n * CROP_ROWS, 1 + (n + 1) * CROP_ROWS)) for n, digest in enumerate(images)]
        crops = [crop for crop in crops if crop.positions.stop <= len(prompt)]
        sequence = Sequence(name, 0, prompt, len(prompt), len(prompt) - 1 if is_scored else 0, crops)
        self.digests |= {(name, crop.positions.start): crop.digest for crop in crops}
        self.goals[sequence] = sequence.max_length = min(context, len(prompt) + new_tokens)
        self.scheduler.add(sequence)
        return sequence

    def add_draft_tokens(self, batch):
        for sequence, chunk in batch.chunks.items():
            context = as_read(sequence)
            while chunk.is_decode and chunk.end < self.goals[sequence] - 1:
                if (is_right := next(self.draft_tokens)) is None:
                    break
                context.append((next_token(context) + (not is_right)) % 3)
                if not self.scheduler.add_draft_token(batch, sequence, context[-1]):
                    break

    def unfinished(self):
        return [sequence for sequence in self.goals if not sequence.finished]

    def submit(self, batch):
        assert sum(len(chunk.tokens) for chunk in batch.step.chunks) <= self.step_tokens
        assert len(batch.chunks) <= self.max_sequences
        assert all(chunk.end < self.goals[sequence] for sequence, chunk in batch.chunks.items())
        self.in_flight.append((batch, self.shards.place_tokens(batch.step)))
        self.batches.append(batch)

    def finish_oldest(self):
        batch, step = self.in_flight.popleft()
        if work := step.encoder_work:
            self.shards.encode(work, self.digests[work.request_id, work.position])
        logits, rows = self.shards.run(step), batch.awaited_rows()
        endings = [next(self.endings) for _ in rows]
        samples = [-1 if ending == "fail" else logits[row] for (row, _, _), ending in zip(rows, endings, strict=True)]
        self.shards.samples = samples
        has_drafts = any(chunk.is_decode and len(chunk.tokens) > 1 for chunk in step.chunks)
        if next(self.runs_ahead) and not has_drafts and (ahead := self.scheduler.schedule(rows)).has_work:
            self.submit(ahead)
        for (_, sequence, position), token, ending in zip(rows, samples, endings, strict=True):
            if sequence.finished:
                continue
            if not batch.is_row_valid(sequence, position):
                assert len(batch.chunks[sequence].tokens) > 1 and batch.chunks[sequence].is_decode
                continue
            assert ending == "fail" or token == next_token(as_read(sequence)[: position + 1])
            if sequence.unscored:
                sequence.unscored -= 1
            elif ending != "fail":
                sequence.tokens.append(token)
            if ending or len(sequence.tokens) == self.goals[sequence]:
                self.scheduler.finish(sequence)

    def step(self):
        while len(self.in_flight) < self.stages and (batch := self.scheduler.schedule()).has_work:
            self.add_draft_tokens(batch)
            self.submit(batch)
        assert self.in_flight or not self.unfinished(), "stalled"
        if self.in_flight:
            self.finish_oldest()
        pool = self.scheduler.pool
        assert pool.in_use == len({page for sequence in self.scheduler.running for page in sequence.pages})
        assert pool.in_use + pool.available == pool.size

    def run_to_the_end(self):
        for _ in range(20_000):
            if not self.unfinished():
                return
            self.step()
        raise AssertionError("a request never ended")

    def chunk_sizes(self):
        return [[len(chunk.tokens) for chunk in batch.step.chunks] for batch in self.batches]


# Few different pages, so that prompts often share a prefix.
prompts = st.builds(
    lambda pages, tail: [token for token in pages for _ in range(PAGE)] + tail,
    st.lists(st.integers(0, 1), max_size=4),
    st.lists(st.integers(0, 2), min_size=1, max_size=20),
)
actions = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(1, 60), st.booleans()),
    st.tuples(st.just("add"), prompts, st.integers(30, 60)),
    st.tuples(st.just("add"), prompts, st.integers(1, 30), st.booleans(), st.lists(st.integers(0, 3), max_size=5)),
    st.tuples(st.just("abort"), st.integers(0, 100)),
    st.tuples(st.just("step"), st.integers(1, 25)),
)


@settings(max_examples=500)
@given(
    st.builds(
        Simulation,
        st.integers(1, 10),
        st.integers(1, 6),
        st.integers(1, 70),
        st.booleans(),
        st.integers(1, 3),
        st.integers(1, 70),
        st.lists(st.sampled_from([True, True, True, False, None]), max_size=20),
        st.sampled_from([[False], [True], [True], [True, False], [True, True, False]]),
        st.lists(st.sampled_from([*[None] * 20, "stop", "fail"]), max_size=60),
    ),
    st.lists(actions, min_size=4, max_size=25),
)
def test_every_request_ends_correctly_and_no_page_leaks(simulation, actions):
    for action, *arguments in actions:
        if action == "add":
            simulation.add(*arguments)
        elif action == "step":
            for _ in range(*arguments):
                simulation.step()
        elif alive := simulation.unfinished():
            simulation.scheduler.finish(alive[arguments[0] % len(alive)])
    simulation.run_to_the_end()
    scheduler = simulation.scheduler
    assert not scheduler.running and not scheduler.waiting
    assert sorted(scheduler.pool.take() for _ in range(scheduler.pool.size)) == list(range(scheduler.pool.size))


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
    assert simulation.chunk_sizes() == [[4, 60], [1, 8], [1, 8], [64], [10]]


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
    assert [sequence for batch in simulation.batches for sequence in batch.preempted] == [young]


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
