"""The pages of the KV cache, which sequences with a common prefix share."""

from itertools import count

from engine_worker.scheduling.pool import Pool

# A full page is identified by its tokens and by the prefix before it. Prefixes are numbered, and no number is used
# twice, so a match is exact. Before a first page stands its owner's cache scope.
Content = tuple[int | tuple[str, ...], tuple[int, ...]]


class PagePool(Pool[Content]):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._prefix_of: dict[int, int] = {}  # by page: the prefix that ends with it
        self._prefix_numbers = count(1)

    def find(self, content: Content) -> tuple[int, int] | None:
        """The page with this content, and the prefix that ends with it."""
        page = self._holder_of.get(content)
        return None if page is None else (page, self._prefix_of[page])

    def publish(self, page: int, content: Content) -> int:
        """Adds a full page to the prefix cache, unless an equal one is there. Returns the prefix that ends with it."""
        if found := self.find(content):
            return found[1]
        self.keep(page, content)
        self._prefix_of[page] = prefix = next(self._prefix_numbers)
        return prefix
