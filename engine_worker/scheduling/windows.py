"""Gives the layers with a sliding window their own pages, and frees those that a sequence's window has left behind."""

from dataclasses import dataclass

from engine_worker.constants import BLOCK_PAGES, PAGE
from engine_worker.scheduling.pool import Pool
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.side_cache import Admission, SideCache
from engine_worker.scheduling.step import Chunk, pages_for

# A sequence keeps the window of this many tokens ago, so that it can step back, and ends with that of a page edge.
LAG = 2 * PAGE
UNREAD_PAGE = 0  # what a table names where no kernel looks


def first_page(position: int, window: int) -> int:
    """The first that a token at this position reads. CPU attention reads whole key blocks, and a NaN passes a mask."""
    return max(0, position + 1 - window) // (BLOCK_PAGES * PAGE) * BLOCK_PAGES


def most_pages(window: int, step_tokens: int) -> int:
    """That one sequence holds at a time."""
    return pages_for(LAG + window + step_tokens) + BLOCK_PAGES + 1


@dataclass
class _Window:
    """One running sequence's."""

    pages: list[int]  # from the sequence's start. Replaced and never changed, so that chunks can share it.
    first: int  # it holds those from this one on
    published: int  # those before this one are in the prefix cache
    wanted_later: list[range]  # those from which other sequences are likely to begin


class WindowCache(SideCache):
    name = "window_pages"
    can_step_back = True

    def __init__(self, pages: int, window: int, step_tokens: int) -> None:
        """It needs at least `most_pages`. A model's largest window stands for all of them."""
        self.pool = Pool(pages)
        self._window = window
        self._step_tokens = step_tokens
        self._running: dict[Sequence, _Window] = {}

    def resumable(self, prefixes: list[int]) -> set[int]:
        positions, unbroken_from = {0}, 0
        for pages, prefix in enumerate(prefixes, 1):
            if prefix not in self.pool:
                unbroken_from = pages
            if unbroken_from <= first_page(pages * PAGE, self._window):
                positions.add(pages * PAGE)
        return positions

    def can_admit(self, admission: Admission) -> bool:
        """It asks for as many pages as the prefill will come to hold, and a spare one for each running sequence."""
        read = self._read_at(admission.start)
        peak = min(pages_for(len(admission.sequence.tokens)) - read.start, most_pages(self._window, self._step_tokens))
        held = sum(self.pool.is_in_use(self.pool[admission.prefixes[number]]) for number in read)
        return peak - held + len(self._running) <= self.pool.available

    def admit(self, admission: Admission) -> None:
        sequence, read = admission.sequence, self._read_at(admission.start)
        shared = [self.pool[admission.prefixes[number]] for number in read]
        for page in shared:
            self.pool.share(page)
        wanted = [read, self._read_at(admission.fork), self._read_at(admission.prompt_edge)]
        self._running[sequence] = _Window([UNREAD_PAGE] * read.start + shared, read.start, read.stop, wanted)
        self.reserve(sequence, len(sequence.tokens))

    def begin_step(self) -> None:
        for sequence, own in self._running.items():
            if (first := first_page(sequence.scheduled - LAG, self._window)) > own.first:
                self._publish(sequence, own.first)
                for number in range(own.first, first):
                    is_wanted = any(number in pages for pages in own.wanted_later)
                    self.pool.release([own.pages[number]], evict_first=not is_wanted)
                own.pages, own.first = [UNREAD_PAGE] * first + own.pages[first:], first

    def reserve(self, sequence: Sequence, length: int) -> bool:
        own = self._running[sequence]
        missing = pages_for(min(length, sequence.scheduled + self._step_tokens)) - len(own.pages)
        if missing > self.pool.available:
            return False
        if missing > 0:
            own.pages = own.pages + [self.pool.take() for _ in range(missing)]
        return True

    def add_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        own, count = self._running[sequence], len(chunk.pages)
        missing = count - len(own.pages)
        chunk.window_pages = own.pages[:count] + [UNREAD_PAGE] * missing if missing else own.pages
        if own.published < len(sequence.prefixes):
            self._publish(sequence, own.published)

    def can_draft(self, sequence: Sequence, chunk: Chunk) -> bool:
        return chunk.end < len(self._running[sequence].pages) * PAGE or self.pool.available >= len(self._running)

    def add_draft_token(self, sequence: Sequence, chunk: Chunk) -> None:
        self.reserve(sequence, chunk.end)
        self.add_chunk(sequence, chunk)

    def end_draft(self, sequence: Sequence) -> None:
        """The keys of wrong tokens are overwritten."""

    def release(self, sequence: Sequence) -> None:
        self._publish(sequence, self._running[sequence].first)
        own = self._running.pop(sequence)
        self.pool.release(own.pages[own.first :])

    def _read_at(self, position: int) -> range:
        """The full pages that a sequence needs to go on from this page edge."""
        return range(first_page(position, self._window), position // PAGE)

    def _publish(self, sequence: Sequence, first: int) -> None:
        """Pages are offered again as they are released, since the equal ones that were there may have been evicted."""
        own = self._running[sequence]
        own.published = min(sequence.scheduled // PAGE, len(sequence.prefixes))
        for number in range(max(first, own.first), own.published):
            self.pool.keep(own.pages[number], sequence.prefixes[number])
