"""Allocates numbered parts of a cache, such as pages, and keeps unused ones that a later sequence may want."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Pool(Generic[Key]):
    """A part is free, in use, or idle: unused, but kept under its key until it is evicted."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._freed: list[int] = []
        self._touched = 0  # parts from here up have never been written, so they take no memory yet
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._key_of: dict[int, Key] = {}
        self._holder_of: dict[Key, int] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return len(self._freed) + self.size - self._touched + len(self._idle)

    def is_in_use(self, part: int) -> bool:
        return part in self._users

    def take(self) -> int:
        if self._freed:
            part = self._freed.pop()
        elif self._touched < self.size:
            part = self._touched
            self._touched += 1
        else:
            part, _ = self._idle.popitem(last=False)
            del self._holder_of[self._key_of.pop(part)]
        self._users[part] = 1
        return part

    def share(self, part: int) -> None:
        self._idle.pop(part, None)
        self._users[part] = self._users.get(part, 0) + 1

    def release(self, parts: list[int], evict_first: bool = False) -> None:
        # Last first: a page is worthless once the one before it has been evicted.
        for part in reversed(parts):
            self._users[part] -= 1
            if self._users[part] == 0:
                del self._users[part]
                if part in self._key_of:
                    self._idle[part] = None
                    if evict_first:
                        self._idle.move_to_end(part, last=False)
                else:
                    self._freed.append(part)

    def __contains__(self, key: Key) -> bool:
        return key in self._holder_of

    def __getitem__(self, key: Key) -> int:
        return self._holder_of[key]

    def keep(self, part: int, key: Key) -> None:
        """Files a part that will not change again under a key, unless another is there."""
        if key not in self._holder_of:
            self._holder_of[key] = part
            self._key_of[part] = key
