"""Drives the scheduler as the engine does, over shards that check what every step reads."""

from collections import deque
from itertools import cycle

from msgspec.structs import replace

from engine_worker.constants import BLOCK_PAGES, MAX_STEP_SEQUENCES, NO_STATE, PAGE, PENDING_TOKEN
from engine_worker.scheduling.encoder_cache import Crop, EncoderShape
from engine_worker.scheduling.owner import Owner
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.states import StateCache
from engine_worker.scheduling.windows import WindowCache

CROP_ROWS, CROP_PARTS, PLACEHOLDER = 5, 4, 2


def next_token(context):
    """Depends on every token, so one wrong page changes the answer."""
    return hash(tuple(context)) % 3


def as_read(sequence):
    """Its tokens, as the model should see them."""
    rows = {at: (crop.digest, row) for crop in sequence.crops for row, at in enumerate(crop.positions)}
    return [rows.get(position, token) for position, token in enumerate(sequence.tokens)]


class FakeShards:
    """Keeps, in place of each key and each state, the whole context that it was computed from."""

    def __init__(self, window, has_states):
        self.window, self.has_states, self.window_slots, self.states = window, has_states, {}, {NO_STATE: ()}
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
        contexts = [(chunk, self.slots[slot(chunk, chunk.end - 1)]) for chunk in step.chunks]
        if self.window:
            self.attend_in_windows(contexts)
        if self.has_states:
            self.recur(contexts)
        return sampled

    def attend_in_windows(self, contexts):
        def slot(chunk, position):
            return chunk.window_pages[position // PAGE], position % PAGE

        for chunk, context in contexts:
            assert len(chunk.window_pages) == len(chunk.pages)
            self.window_slots |= {slot(chunk, at): context[: at + 1] for at in range(chunk.start, chunk.end)}
        for chunk, context in contexts:
            oldest = max(0, chunk.start + 1 - self.window)
            read = range(oldest - oldest % (BLOCK_PAGES * PAGE), chunk.end)
            assert all(self.window_slots[slot(chunk, at)] == context[: at + 1] for at in read)

    def recur(self, contexts):
        """Chunks run in any order, so a slot that one writes is no other's."""
        written = [slot for chunk, _ in contexts for _, slot in chunk.states.saves]
        assert len(set(written)) == len(written)
        for chunk, context in contexts:
            source, (positions, slots) = chunk.states.source, zip(*chunk.states.saves, strict=True)
            assert self.states[source] == context[: chunk.start] and (source in slots or source not in written)
            assert [*positions] == sorted(positions) and chunk.start < positions[0] and positions[-1] == chunk.end
            self.states |= {slot: context[:position] for position, slot in chunk.states.saves}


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
        states=0,
        window=None,
        window_pages=0,
        **policy,
    ):
        """`draft_tokens` cycles through whether the next draft token is right or wrong, or None to end a draft.

        `runs_ahead` cycles through whether a step is scheduled before the last one's tokens are known, and `endings`
        through what a sample does to its sequence: "stop", "fail", "spoil" or nothing. A sample that a draft token
        spoils is taken again.
        """
        encoder = EncoderShape(slots=2, parts=CROP_PARTS, tokens=32)
        self.states, self.windows = StateCache(states, share_prefixes), WindowCache(window_pages, window, step_tokens)
        caches = [self.states] * bool(states) + [self.windows] * bool(window)
        limits = pages, max_sequences, step_tokens, beside_decoding
        self.scheduler = Scheduler(*limits, share_prefixes, stages, encoder, caches, **policy)
        self.max_sequences, self.step_tokens, self.stages = max_sequences, step_tokens, stages
        self.shards, self.in_flight, self.goals, self.batches = FakeShards(window, states > 0), deque(), {}, []
        self.draft_tokens, self.digests, self.spoiled = cycle([*draft_tokens, None]), {}, set()
        self.runs_ahead, self.endings = cycle(runs_ahead), cycle([*endings, None])

    def add(self, prompt, new_tokens, is_scored=False, images=(), **owner):
        """`images` are digests, whose crops follow the prompt's first token."""
        context, name = self.scheduler.pool.size * PAGE, str(len(self.goals))
        prompt = [*prompt[:1], *[PLACEHOLDER] * CROP_ROWS * len(images), *prompt[1:]][: context - 1]
        crops = [Crop(digest, range(1 + n * CROP_ROWS, 1 + (n + 1) * CROP_ROWS)) for n, digest in enumerate(images)]
        crops = [crop for crop in crops if crop.positions.stop <= len(prompt)]
        sequence = Sequence(name, 0, prompt, len(prompt), len(prompt) - 1 if is_scored else 0, crops)
        sequence.owner = Owner(**owner)
        self.digests |= {(name, crop.positions.start): crop.digest for crop in crops}
        self.goals[sequence] = sequence.max_length = min(context, len(prompt) + new_tokens)
        self.scheduler.add(sequence)
        return sequence

    def add_draft_tokens(self, batch):
        for sequence, chunk in batch.chunks.items():
            context = as_read(sequence)
            while sequence not in self.spoiled and chunk.is_decode and chunk.end < self.goals[sequence] - 1:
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
            if ending == "spoil" and batch.chunks[sequence].is_decode and len(batch.chunks[sequence].tokens) > 1:
                self.scheduler.repeat_last_token(sequence)
                self.spoiled.add(sequence)
                continue
            assert ending == "fail" or token == next_token(as_read(sequence)[: position + 1])
            if sequence.unscored:
                sequence.unscored -= 1
            elif ending != "fail":
                sequence.tokens.append(token)
            if ending in ("stop", "fail") or len(sequence.tokens) == self.goals[sequence]:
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

    def steps_until(self, condition, most=5000):
        for steps in range(most):
            if condition():
                return steps
            self.step()
        raise AssertionError(f"not within {most} steps")

    def preempted(self):
        return [sequence for batch in self.batches for sequence in batch.preempted]

    def complete(self, prompt, new_tokens, **owner):
        sequence = self.add(prompt, new_tokens, **owner)
        self.run_to_the_end()
        return sequence

    def chunk_sizes(self):
        return [[len(chunk.tokens) for chunk in batch.step.chunks] for batch in self.batches]
