"""One version of a model's or an adapter's files, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from uuid import uuid4

from engine_worker.errors import FixableError


@dataclass(frozen=True)
class Snapshot(ABC):
    address: str  # with the version, it names the same files in any process
    version: str | None
    folder: Path  # has the files that have been fetched, each of them whole
    names: Collection[str]  # of its files, fetched or not
    outage: FixableError | None = field(default=None, kw_only=True)  # if it is only the version that was seen last

    def check_current(self) -> None:
        """An earlier download will do for starting up, but not for someone who asks for new files."""
        if self.outage:
            raise self.outage

    def fetch(self, names: Iterable[str]) -> None:
        """Makes no request for a file that is in the folder already."""
        for name in names:
            if name.startswith("/") or ".." in name.split("/"):
                cause = f"{self.address} names a file outside its folder: {name!r}"
                raise FixableError(cause, "remove that file, or correct the index that lists it")
            if not (self.folder / name).exists():
                self._download(name)

    def matching(self, patterns: Collection[str]) -> list[str]:
        return sorted(name for name in self.names if any(fnmatchcase(name, pattern) for pattern in patterns))

    @abstractmethod
    def _download(self, name: str) -> None: ...


@dataclass(frozen=True)
class LocalFolder(Snapshot):
    @classmethod
    def at(cls, folder: Path) -> "LocalFolder":
        return cls(str(folder), None, folder, names_in(folder))

    def fetch(self, names: Iterable[str]) -> None:
        """The user's own index may point anywhere."""
        for name in names:
            if not (self.folder / name).exists():
                self._download(name)

    def _download(self, name: str) -> None:
        raise FileNotFoundError(f"{self.address} has no {name}")


def names_in(folder: Path) -> frozenset[str]:
    """What it and its subfolders hold."""
    return frozenset(str(path.relative_to(folder)) for pattern in ("*", "*/*") for path in folder.glob(pattern))


def remember(path: Path, text: str) -> None:
    """Writes a note whole or not at all. The cache may be read-only, and a note only saves asking again."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".{uuid4().hex}")
        scratch.write_text(text)
        scratch.replace(path)
