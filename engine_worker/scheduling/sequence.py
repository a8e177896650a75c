"""One choice of a request, as the scheduler sees it."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from engine_worker.constants import NO_ADAPTER, PAGE
from engine_worker.scheduling.encoder_cache import Crop
from engine_worker.scheduling.owner import Owner
from engine_worker.scheduling.pages import Content


@dataclass(eq=False)
class Sequence:
    """The engine appends each sampled token to `tokens`."""

    request_id: str
    choice: int
    tokens: list[int]
    prompt_length: int
    unscored: int = 0  # tokens at the end of the prompt whose logprobs are still wanted. The engine counts it down.
    crops: list[Crop] = field(default_factory=list)  # in order. Their positions hold a placeholder token.
    max_length: int = sys.maxsize
    owner: Owner = field(default_factory=Owner)
    grammar_us: int = 0  # how long the engine took to follow its last token through a grammar
    reused: int | None = None  # prompt tokens that the prefix cache held when it was first admitted
    scheduled: int = 0  # tokens whose KV is cached, or will be by a scheduled step. The last may be pending.
    draft_tokens: list[int] = field(default_factory=list)  # scheduled after those, and not yet verified
    pages: list[int] = field(default_factory=list)  # replaced and never changed, so that chunks can share it
    prefixes: list[int] = field(default_factory=list)  # the pool's prefix number for each full page
    adapter: int = NO_ADAPTER  # its adapter's slot, while it runs
    finished: bool = False

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are needed."""
        return len(self.tokens) - 1 - self.unscored

    @property
    def is_decoding(self) -> bool:
        return self.scheduled + 1 >= len(self.tokens) > self.prompt_length

    @property
    def has_crops_ahead(self) -> bool:
        return bool(self.crops) and self.scheduled < self.crops[-1].positions.stop

    def crops_between(self, start: int, end: int) -> list[Crop]:
        return [crop for crop in self.crops if start < crop.positions.stop and crop.positions.start < end]

    def tokens_between(self, start: int, end: int, for_crop: Callable[[Crop, int], int]) -> list[int]:
        """The tokens, with `for_crop(crop, row)` in place of each image placeholder."""
        tokens = self.tokens[start:end]
        for crop in self.crops_between(start, end):
            for position in range(max(start, crop.positions.start), min(end, crop.positions.stop)):
                tokens[position - start] = for_crop(crop, position - crop.positions.start)
        return tokens

    def content(self, prefixes: list[int]) -> Content:
        """Of the page after those that have these prefixes."""
        start = len(prefixes) * PAGE
        prefix = prefixes[-1] if prefixes else self.owner.cache_scope
        return prefix, tuple(self.tokens_between(start, start + PAGE, lambda crop, row: -1 - crop.digest))


def common_length(a: Iterable[object], b: Iterable[object]) -> int:
    """The length of the longest common prefix."""
    length = 0
    for x, y in zip(a, b, strict=False):
        if x != y:
            break
        length += 1
    return length
